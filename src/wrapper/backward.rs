//! Training with one graph per replica, so that the backward passes run in parallel.

use burn::module::Module;
use burn::tensor::Tensor;

use super::DataParallel;
use crate::batch::{Gather, Scatter, Tracking};
use crate::engine::{ClosureId, Loss, Pump, Step, Total, closure_id, reduce};
use crate::error::Error;
use crate::runtime::Graphs;

impl<M: Module> DataParallel<M> {
    /// Splits `batch`, runs `f` and its backward pass on each replica, and combines the losses and
    /// gradients into those that one device would give. This is the fast way to train.
    ///
    /// [`Loss`] says how the shards combine. A [`Shared`](crate::Shared) model is a constant, and
    /// the output is detached. Several threads may call this on one model at once.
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
    /// Those of [`par_run`](Self::par_run); and if the module has no trainable parameter, an input
    /// is tracked, the losses are not single numbers of one kind that depend on the replicas, or
    /// they depend on a tracked tensor from outside `f`, whose gradient would be lost.
    #[track_caller]
    pub fn par_backward<I: Scatter, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Step<O>, Error> {
        self.differentiate(batch, Some(closure_id(&f)), f)
    }

    /// A `closure` that cannot be told from others is run with care every time.
    pub(super) fn differentiate<I: Scatter, O: Gather>(
        &self,
        batch: I,
        closure: Option<ClosureId>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Step<O>, Error> {
        self.attempt(|| {
            let rules = self.engine.rules(closure);
            let (mut call, jobs) = self.begin(batch, Graphs::Separate)?;
            let (engine, placement) = (&*self.engine, call.placement.clone());
            let (entries, side) = (&placement.layout.entries, engine.side(&placement)?);
            let mut early = vec![None; entries.len()];
            let mut sink = |_, sums| {
                let group = side
                    .as_ref()
                    .expect("a pump has a side")
                    .group(&engine.mesh);
                for (early, total) in early.iter_mut().zip(reduce(sums, 1.0, entries, group)?) {
                    *early = early.take().or(total);
                }
                Ok(())
            };
            let pump = side.as_ref().zip(closure).map(|(side, closure)| Pump {
                engine,
                placement: &placement,
                side,
                closure,
                earlier: Vec::new(),
                loss_scale: 1.0,
                sink: &mut sink,
            });
            let learnt = call.learn(&self.module, (jobs, Vec::new()), (&rules, pump), &f)?;
            let total = Total::of(&learnt.tallies)?;
            let output = call.gather(learnt.outputs, Tracking::Drop)?;
            let grads = match learnt.is_pumped {
                true => early,
                false => call.reduce(learnt.sums, total.divisor)?,
            };
            let home = &call.placement.topology.home().device;
            let loss = Tensor::from_data([total.loss], (home, total.dtype));
            self.engine.proven.lock().extend(closure);
            Ok(Step {
                loss,
                grads: self.commit(call, grads),
                output,
            })
        })
    }
}
