//! Training with a loss that needs the whole batch, and still a parallel backward pass.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Gradients, Tensor};

use super::DataParallel;
use crate::comm::collective::Sums;
use crate::comm::group::MAIN;
use crate::compat::{Probes, Watermark};
use crate::device::report::{Content, Stage};
use crate::device::transport::Transport;
use crate::engine::batch::{Cut, Gather, Scatter, Tracking};
use crate::engine::weights::Leaves;
use crate::engine::{PerReplica, Step, check_single, unconnected};
use crate::error::Error;
use crate::params::{Values, collect_gradients, take_gradients};
use crate::util::tensor::{Flat, cast};

/// A replica between its forward and its backward pass.
struct Paused<M> {
    net: M,
    /// Each of the replica's outputs that autodiff tracks, and the gradient of the loss with respect to it.
    seeds: Vec<(Flat, Flat)>,
    /// The parameter gradients that the loss's own backward pass has already produced. They come through outputs inside
    /// `Rows`, which stay attached to this replica's autodiff graph.
    direct: Values,
    /// The whole-batch statistics of the replica's last `SyncBatchNorm`. The backward pass must reach them even if no
    /// output is tracked, because the other replicas wait there to sum their gradients.
    last_result: Option<Tensor<2>>,
}

impl<M: Module> DataParallel<M> {
    /// Trains with a loss that couples the rows, such as a contrastive one.
    ///
    /// `forward` runs on each replica and its shard. `loss` runs once, on the calling thread, with the module on its
    /// own device and the gathered output. Each replica then gets the gradient of its own output back, and they all
    /// finish the backward pass in parallel. Parameters that `loss` uses, such as a learnt temperature, get their
    /// gradients too. To keep more than the loss, such as the logits, have `loss` write it to a variable that it
    /// captures.
    ///
    /// In a group, `loss` runs in every process, on the rows of all processes. The output must then consist of tensors,
    /// [`Sum`](crate::Sum) and [`Mean`](crate::Mean).
    ///
    /// ```
    /// # use burn::{nn::{Linear, LinearConfig, loss::CrossEntropyLossConfig}, prelude::*};
    /// # use burn_data_parallel::DataParallel;
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![Device::flex(); 2])?;
    /// let pairs = (Tensor::<2>::ones([4, 3], &device), Tensor::<2>::ones([4, 3], &device));
    /// let step = model.par_backward_gathered(
    ///     pairs,
    ///     |net, (a, b)| (net.forward(a), net.forward(b)),
    ///     |_net, (a, b)| {
    ///         let matches = Tensor::arange(0..4, &device);
    ///         CrossEntropyLossConfig::new().init(&device).forward(a.matmul(b.transpose()), matches)
    ///     },
    /// )?;
    /// assert!((step.loss.into_scalar::<f32>() - 4f32.ln()).abs() < 1e-5);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails where [`par_backward`](Self::par_backward) does, or if `loss` panics.
    #[track_caller]
    pub fn par_backward_gathered<I: Scatter, O: Gather>(
        &self,
        batch: I,
        forward: impl Fn(&M, I) -> O + Sync,
        loss: impl FnOnce(&M, O) -> Tensor<1>,
    ) -> Result<Step, Error> {
        let mut loss = Some(loss);
        let (name, transport) = ("`par_backward_gathered`", &self.mesh().transport);
        let step = self.train_on(batch, name, None, |gradients, call, jobs| {
            let results = call.apply(jobs, |replica, job| {
                let net = replica.instance(&job.template, Leaves::Own);
                let done = replica.each_piece(&net, job.pieces, &forward, |y, _| Ok(y))?;
                let paused = Paused {
                    net,
                    seeds: Vec::new(),
                    direct: Vec::new(),
                    last_result: replica.member.last_result(),
                };
                Ok((done, (replica.index, paused)))
            })?;
            let (done, mut paused): (_, Vec<_>) = results.into_iter().unzip();
            let mut cuts = Vec::new();
            let output = call.gather(&self.module, done, Tracking::Cut(&mut cuts))?;
            let output = call.gather_in_group(output)?;

            let since = call.since;
            let (loss, (net, at_home)) = call.compute(Stage::Gather, || {
                let net = call.replica_at_home(&self.module);
                let loss_of = loss
                    .take()
                    .expect("a call is made again only before its loss");
                let loss = loss_of(&net, output);
                check_single("loss", &loss)?;
                // A loss without an autodiff graph is no error yet, since another process's loss may have one.
                let mut at_home = Vec::new();
                if loss.is_tracked() {
                    let mut grads = since.backward(loss.clone(), &mut Probes::default())?;
                    send_seeds(&mut grads, cuts, &mut paused, transport)?;
                    at_home = collect_gradients(&net, grads);
                }
                Ok((loss.without_autodiff(), (net, at_home)))
            })?;
            call.continue_from(&net)?;
            // Different devices may round the loss differently, so every process takes the main process's value.
            let mut losses = call.group.all_gather_tensors("its loss", loss, transport)?;
            let loss = losses.swap_remove(MAIN);

            gradients.add_at_home(at_home);
            gradients.backward(call, paused, true, |_, paused, own| {
                paused.resume(since, &mut own.sums)
            })?;
            let topic = "the end of its backward pass";
            match call.group.all(topic, gradients.is_empty())? {
                true => Err(unconnected()),
                false => Ok(loss),
            }
        })?;
        Ok(Step {
            loss: step.output,
            grads: step.grads,
            output: (),
        })
    }
}

/// Sends each replica the loss's gradients for that replica's outputs, from which its backward pass starts.
fn send_seeds<M: Module>(
    grads: &mut Gradients,
    mut cuts: Vec<Cut>,
    paused: &mut PerReplica<Paused<M>>,
    transport: &Transport,
) -> Result<(), Error> {
    for (index, replica) in paused {
        // Outputs inside `Rows`, a list of per-row values, are not detached from the replica's autodiff graph. So the
        // loss's backward pass has already reached the replica's parameters through them.
        let direct = GradientsParams::from_module(grads, &replica.net);
        replica.direct = take_gradients(&replica.net, direct);
        for cut in cuts.extract_if(.., |cut| cut.replica == Some(*index)) {
            if let Some(seed) = cut.leaf.grad_remove(grads) {
                let seed = transport.send(seed, &cut.endpoint, Some(Content::Batch))?;
                replica.seeds.push((cut.output, seed));
            }
        }
    }
    Ok(())
}

impl<M: Module> Paused<M> {
    /// Runs the replica's backward pass from its outputs' gradients, and adds the parameters' gradients to `sums`. All
    /// micro-batches share one backward pass, because burn scans every live graph after each.
    fn resume(self, since: Watermark, sums: &mut Sums) -> Result<(), Error> {
        sums.add(self.direct, 1.0);
        let mut probes = Probes {
            looks_ahead: self.last_result.is_some(),
            ..Probes::default()
        };
        // `seed` is the loss's gradient for `output`. A backward pass from `sum(output * seed)` gives `output` exactly
        // that gradient.
        let root = |(output, seed): (Flat, Flat)| cast((output * seed).sum(), DType::F32);
        let mut roots: Vec<_> = self.seeds.into_iter().map(root).collect();
        if roots.is_empty() {
            // A replica without tracked outputs must still run the backward pass of its `SyncBatchNorm` layers,
            // because the other replicas wait for it there.
            roots.extend(self.last_result.map(|shared| shared.sum() * 0.0));
        }
        if !roots.is_empty() {
            let grads = since.backward(Tensor::cat(roots, 0).sum(), &mut probes)?;
            sums.add(collect_gradients(&self.net, grads), 1.0);
        }
        Ok(())
    }
}
