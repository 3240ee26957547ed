//! Training with a loss that needs the whole batch, and still a parallel backward pass.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Gradients, Tensor};

use super::DataParallel;
use super::backward::{check_single, unconnected};
use crate::batch::{Cut, Gather, Scatter, Tracking};
use crate::collective::Sums;
use crate::engine::{Done, Step};
use crate::error::Error;
use crate::params::{Flat, Role, cast, collect_gradients, take_gradients};
use crate::runtime::{Content, Graphs, HOME, Stage, Transport};
use crate::store::Leaves;

/// A replica between its forward and its backward pass.
struct Paused<M> {
    pieces: Vec<Piece<M>>,
    sums: Sums,
    last_result: Option<Tensor<2>>,
}

struct Piece<M> {
    module: M,
    /// Each tracked output, and the loss's gradient for it.
    seeds: Vec<(Flat, Flat)>,
}

impl<M: Module> DataParallel<M> {
    /// Trains with a loss that couples the rows, such as a contrastive one.
    ///
    /// `forward` runs on each replica and its shard. `loss` runs once, on the calling thread, with
    /// the module at home and the gathered output. Each replica then gets the gradient of its own
    /// output back, and they all finish the backward pass in parallel. Parameters that `loss` uses,
    /// such as a learnt temperature, get their gradients too. To keep more than the loss, such as
    /// the logits, have `loss` write it to a variable that it captures.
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
    /// Those of [`par_backward`](Self::par_backward), or if `loss` panics.
    pub fn par_backward_gathered<I: Scatter, O: Gather>(
        &self,
        batch: I,
        forward: impl Fn(&M, I) -> O + Sync,
        loss: impl FnOnce(&M, O) -> Tensor<1>,
    ) -> Result<Step, Error> {
        self.attempt(|| {
            let transport = &self.mesh().transport;
            let (mut call, jobs) = self.begin(batch, Graphs::Separate)?;
            let results = call.apply(jobs, |call, replica, member, job| {
                let mut pieces = Vec::new();
                let Done {
                    outputs: shards,
                    sums,
                    ..
                } = call.each_piece(replica, job, Leaves::Own, |net, x, _, _| {
                    let (module, seeds) = (net.clone(), Vec::new());
                    pieces.push(Piece { module, seeds });
                    Ok(forward(net, x))
                })?;
                let paused = Paused {
                    pieces,
                    sums,
                    last_result: member.last_result(),
                };
                Ok((shards, (replica, paused)))
            })?;
            let (shards, mut paused): (Vec<_>, Vec<_>) = results.into_iter().unzip();

            let mut cuts = Vec::new();
            let shards = shards.into_iter().flatten().collect();
            let output = call.gather(shards, Tracking::Cut(&mut cuts))?;
            let (loss, at_home) = call.stage(Stage::Gather, || {
                let net = call.instance(&self.module, HOME, Leaves::Own);
                let loss = loss(&net, output);
                check_single("loss", &loss)?;
                if !loss.is_tracked() {
                    return Err(unconnected());
                }
                let mut grads = loss.backward();
                hand_back(&mut grads, cuts, &mut paused, transport)?;
                let at_home = [collect_gradients(&net, grads), call.drift(&net, HOME)];
                let loss = loss.without_autodiff();
                let results = at_home.iter().flatten().flatten().chain([&loss]);
                transport.confirm(call.placement.topology.home(), results.cloned())?;
                Ok((loss, at_home))
            })?;

            let sums = call.apply(paused, |call, replica, _, paused| {
                let sums = paused.resume();
                call.confirm(replica, &sums)?;
                Ok((replica, sums))
            })?;
            let mut totals = call.reduce(sums, 1.0)?;
            for (index, extra) in at_home.into_iter().flat_map(|v| v.into_iter().enumerate()) {
                totals[index] = totals[index]
                    .take()
                    .into_iter()
                    .chain(extra)
                    .reduce(Flat::add);
            }
            let mut entries = call.placement.layout.entries.iter().zip(&totals);
            if !entries.any(|(entry, total)| entry.role == Role::Trainable && total.is_some()) {
                return Err(unconnected());
            }
            Ok(Step {
                loss,
                grads: self.commit(call, totals),
                output: (),
            })
        })
    }
}

/// Gives each piece the loss's gradients for its outputs.
fn hand_back<M: Module>(
    grads: &mut Gradients,
    cuts: Vec<Cut>,
    paused: &mut [(usize, Paused<M>)],
    transport: &Transport,
) -> Result<(), Error> {
    let mut pieces = Vec::new();
    for (_, replica) in paused {
        for piece in &mut replica.pieces {
            // Tensors inside `Rows` are not cut, so the loss's pass went on through them.
            let direct = GradientsParams::from_module(grads, &piece.module);
            replica.sums.add(take_gradients(&piece.module, direct), 1.0);
            pieces.push(piece);
        }
    }
    for cut in cuts {
        if let Some(seed) = cut.leaf.grad_remove(grads) {
            let seed = transport.send(seed, &cut.endpoint, Content::Batch)?;
            pieces[cut.shard].seeds.push((cut.output, seed));
        }
    }
    Ok(())
}

impl<M: Module> Paused<M> {
    fn resume(mut self) -> Sums {
        for Piece { module, seeds } in self.pieces {
            // The gradient of `sum(output * seed)` for `output` is `seed`.
            let root = |(output, seed): (Flat, Flat)| cast((output * seed).sum(), DType::F32);
            let root = seeds.into_iter().map(root);
            // The other replicas wait for this one's part in their shared statistics.
            let idle = || Some(self.last_result.take()?.sum() * 0.0);
            if let Some(root) = root.reduce(Flat::add).or_else(idle) {
                self.sums
                    .add(collect_gradients(&module, root.backward()), 1.0);
            }
        }
        self.sums
    }
}
