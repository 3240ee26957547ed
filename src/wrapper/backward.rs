//! Training with one graph per replica, so that the backward passes run in parallel.

use burn::module::Module;
use burn::tensor::Tensor;

use super::DataParallel;
use crate::comm::collective::Partition;
use crate::device::HOME;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::runtime::Graphs;
use crate::engine::{
    Accumulator, ClosureId, Destination, Intent, Loss, PerReplica, Pipeline, ReplicaJob, Setup,
    Step, Transaction, closure_id,
};
use crate::error::Error;

impl<M: Module> DataParallel<M> {
    /// Splits `batch`, runs `f` and its backward pass on each replica, and combines the losses and
    /// gradients into those that one device would give. This is the fast way to train.
    ///
    /// [`Loss`] says how the shards combine. A [`Shared`](crate::Shared) model is a constant, and the output is
    /// detached. Several threads may call this method on one model at once, except in a process group. In a group the
    /// loss and the gradients cover the rows of all processes, and the output covers only this process's rows.
    ///
    /// ```
    /// # use burn::{nn::{LinearConfig, loss::CrossEntropyLossConfig}, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss};
    /// # let device = Device::flex().autodiff();
    /// # let mut model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![Device::flex(); 2])?;
    /// # let mut optim = AdamConfig::new().init();
    /// # let (x, y) = (Tensor::<2>::ones([5, 3], &device), Tensor::<1, Int>::zeros([5], &device));
    /// let step = model.par_backward((x, y), |net, (x, y)| {
    ///     let logits = net.forward(x);
    ///     let loss = CrossEntropyLossConfig::new().init(&y.device()).forward(logits.clone(), y);
    ///     Loss::mean(loss).with_output(logits)
    /// })?;
    /// assert_eq!(step.output.dims(), [5, 2]);
    /// model = optim.step(1e-3, model, step.grads);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails where [`par_run`](Self::par_run) does. Also fails if the module has no trainable parameter, an input is
    /// tracked, the losses are not single numbers of one kind that depend on the replicas, or they depend on a tracked
    /// tensor from outside `f`, whose gradient would be lost.
    #[track_caller]
    pub fn par_backward<I: Scatter, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Step<O>, Error> {
        self.differentiate(batch, Some(closure_id(&f)), f)
    }

    /// Runs `par_backward`. `closure` identifies `f`, so that what earlier runs learnt about it can be reused. Pass
    /// `None` if `f` cannot be told from other closures: all replicas then finish their forward passes before any
    /// starts its backward pass, as on a closure's first run.
    pub(super) fn differentiate<I: Scatter, O: Gather>(
        &self,
        batch: I,
        closure: Option<ClosureId>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Step<O>, Error> {
        self.train_on(batch, "`par_backward`", closure, |gradients, call, jobs| {
            gradients.add_batch(call, &self.module, jobs, true, &f)
        })
    }

    /// Runs the forward and backward passes on `batch`, and returns the loss and the gradients, reduced over all
    /// replicas and processes, on the model's own device.
    ///
    /// `add` runs the replicas' jobs, adds their gradients to the accumulator, and returns the output. `name`
    /// identifies the operation to the other processes and in error messages.
    #[track_caller]
    pub(super) fn train_on<I: Scatter, O>(
        &self,
        batch: I,
        name: &str,
        closure: Option<ClosureId>,
        mut add: impl FnMut(
            &mut Accumulator<'_>,
            &mut Transaction<'_>,
            PerReplica<ReplicaJob<M, I>>,
        ) -> Result<O, Error>,
    ) -> Result<Step<O>, Error> {
        let id = closure.unwrap_or(closure_id(&add));
        let setup = Setup::new(id, Graphs::Separate, None);
        let mut train = |batch, setup| {
            self.collectively(|group| {
                let agreement =
                    self.open_training(group, name, || Ok(Vec::new()), Intent::one_batch(closure))?;
                self.check_same(group)?;
                let (mut call, jobs) =
                    Transaction::begin(&self.engine, &self.module, &self.cache, batch, setup)?;
                call.join(&agreement, 0)?;
                let pipeline = Pipeline::new(&self.engine, call.placement.clone(), &agreement);
                let placement = &*pipeline.placement;
                let lens = placement.layout.trainable_lens();
                let partition = Partition::among_processes(&lens, group.size()).into();
                let local = placement.communicator(self.mesh(), group, partition, vec![HOME]);
                let communicator = local.join(group, false)?;
                let mut destination = Destination::new(&*communicator, &placement.layout.entries);
                destination.gathers = true;
                let mut gradients = pipeline.accumulator(destination, 1.0);
                let output = add(&mut gradients, &mut call, jobs)?;
                gradients.end_batches()?;
                let total = gradients.total()?;
                let grads = gradients.reduce(&total)?.totals;
                let home = &placement.topology.home().device;
                let loss = Tensor::from_data([total.loss], (home, total.dtype));
                let grads = call.compute(Stage::Reduce, || Ok(grads))?;
                group.vote()?;
                let grads = self.commit(call, grads);
                Ok(Step {
                    loss,
                    grads,
                    output,
                })
            })
        };
        match self.group().is_alone() {
            true => self.exactly(batch, setup, train),
            false => train(batch, setup),
        }
    }
}
