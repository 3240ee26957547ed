//! `forward`, `par_run` and `par_each`: the calls that run a closure on the replicas without a backward pass.

use burn::module::Module;
use burn::tensor::Device;

use super::DataParallel;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter, Tracking};
use crate::engine::runtime::{Graphs, Member, Rendezvous};
use crate::engine::weights::Leaves;
use crate::engine::{Agreement, Setup, Spread, Transaction, closure_id};
use crate::error::Error;

/// The method that [`DataParallel::forward`] runs on each replica.
///
/// ```
/// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
/// use burn_data_parallel::{DataParallel, Forward};
///
/// #[derive(Module, Debug)]
/// struct Net { layer: Linear }
///
/// impl Forward<Tensor<2>> for Net {
///     type Output = Tensor<2>;
///
///     fn forward(&self, x: Tensor<2>) -> Tensor<2> {
///         self.layer.forward(x)
///     }
/// }
///
/// let net = Net { layer: LinearConfig::new(3, 2).init(&Device::flex()) };
/// let model = DataParallel::new(net, vec![Device::flex(); 2]).unwrap();
/// assert_eq!(model.forward(Tensor::ones([5, 3], &Device::flex())).dims(), [5, 2]);
/// ```
///
/// Without this trait `model.forward(x)` does not compile, rather than quietly run on one device:
///
/// ```compile_fail,E0277
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_data_parallel::DataParallel;
/// let layer = LinearConfig::new(3, 2).init(&Device::flex());
/// let model = DataParallel::new(layer, vec![Device::flex(); 2]).unwrap();
/// model.forward(Tensor::<2>::ones([5, 3], &Device::flex()));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Forward<{I}>`, so the wrapper has no `forward` to run",
    label = "needs `Forward<{I}>`",
    note = "call `model.par_run(input, |net, input| net.forward(input))`, or implement `Forward` for the module"
)]
pub trait Forward<I> {
    /// What the module returns.
    type Output: Gather;

    /// Runs the module on one shard.
    fn forward(&self, input: I) -> Self::Output;
}

impl<M: Module> DataParallel<M> {
    /// Runs the module's [`Forward`] on all devices, as [`par_run`](Self::par_run) does.
    ///
    /// # Panics
    ///
    /// Panics wherever `par_run` returns an error, since burn's own operations also panic on failure.
    // The return type is a parameter `O`. With `-> M::Output`, method lookup would skip this method for a module that
    // lacks `Forward`, and fall through `Deref` to the module's own `forward`, on one device.
    #[track_caller]
    pub fn forward<I: Scatter, O>(&self, input: I) -> O
    where
        M: Forward<I, Output = O>,
    {
        fn run<M: Module + Forward<I>, I: Scatter>(
            model: &DataParallel<M>,
            input: I,
        ) -> Result<M::Output, Error> {
            model.par_run(input, M::forward)
        }
        match run(self, input) {
            Ok(output) => output,
            Err(error) => panic!("{error}"),
        }
    }

    /// Splits `input`, runs `f` on each replica and its shard, and joins the outputs on the model's own device.
    ///
    /// On a model from `valid()` this is inference, and weights are copied only when they have
    /// changed. On a training model the output is differentiable, so any loss may follow. Its
    /// backward pass runs on one thread, though: [`par_backward`](Self::par_backward) and
    /// [`par_backward_gathered`](Self::par_backward_gathered) are the fast ways to train.
    ///
    /// Many threads can run inference at once. A call takes only the replicas that it has rows for, and prefers idle
    /// replicas. When a device is lost, the calls that are running on it fail, and later calls avoid it until it is
    /// back.
    ///
    /// `f` must not call `backward`, and tracked tensors must reach it through `input` and not by capture.
    ///
    /// ```
    /// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
    /// # use burn_data_parallel::DataParallel;
    /// # let device = Device::flex();
    /// let model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![Device::flex(); 2])?;
    /// let y = model.par_run(Tensor::<2>::ones([5, 3], &device), Linear::forward)?;
    /// assert_eq!(y.dims(), [5, 2]);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the input cannot be split or the outputs joined, a replica panics, a device fails, or
    /// the call is made from inside a replica. In training, also if the module holds a trainable
    /// parameter twice, is in a group, or has a `BatchNorm` and micro-batches of one row.
    #[track_caller]
    pub fn par_run<I: Scatter, O: Gather>(
        &self,
        input: I,
        f: impl Fn(&M, I) -> O + Sync,
    ) -> Result<O, Error> {
        self.run_spread(input, Spread::Split, f)
    }

    #[track_caller]
    pub(crate) fn run_spread<I: Scatter, O: Gather>(
        &self,
        input: I,
        spread: Spread,
        f: impl Fn(&M, I) -> O + Sync,
    ) -> Result<O, Error> {
        self.begin_inference()?;
        let mut setup = Setup::new(closure_id(&f), Graphs::Joined, None);
        setup.spread = spread;
        let run = |input, setup| self.attempt(|| self.run_once(input, setup, None, &f));
        self.exactly(input, setup, run)
    }

    /// Refuses a model that tracks gradients if this process is one of several, since the gradients would not be
    /// reduced across the processes. If the model tracks none, starts to look for lost devices in the background.
    pub(super) fn begin_inference(&self) -> Result<(), Error> {
        if !self.attempt(|| self.placement())?.layout.is_tracked() {
            self.mesh().transport.look_for_lost();
            return Ok(());
        }
        self.group().check_given("the model")?;
        if !self.group().is_alone() {
            return Err(Error::config(
                "in a group, `par_run` and `forward` cannot run a model that trains, since its gradients \
                 would stay in this process; train with a `Trainer`, `par_backward` or \
                 `par_backward_gathered`, and run inference on `model.valid()`",
            ));
        }
        Ok(())
    }

    /// Runs `f` on the replicas, without a retry, and keeps their running statistics only if all succeed. With an
    /// `agreement` among the processes, the call is collective and returns the output for the rows of all processes.
    pub(super) fn run_once<I: Scatter, O: Gather>(
        &self,
        input: I,
        setup: Setup,
        agreement: Option<&Agreement>,
        f: &(impl Fn(&M, I) -> O + Sync),
    ) -> Result<O, Error> {
        let (mut call, jobs) =
            Transaction::begin(&self.engine, &self.module, &self.cache, input, setup)?;
        agreement.map_or(Ok(()), |agreement| call.join(agreement, 0))?;
        let done = call.apply(jobs, |replica, job| {
            replica.each_piece(&job.template, job.pieces, f, |y, _| Ok(y))
        })?;
        let mut is_tracked = false;
        let mut output = call.gather(&self.module, done, Tracking::Keep(&mut is_tracked))?;
        if is_tracked {
            self.cache.forget_constants();
        }
        if let Some(agreement) = agreement {
            output = call.gather_in_group(output)?;
            agreement.call.vote()?;
        }
        self.commit(call, Vec::new());
        Ok(output)
    }

    /// Runs `f` once on each replica, with its index and device, to look at its state.
    /// Nothing that `f` does to parameters or running statistics is kept.
    ///
    /// ```
    /// # use burn::{nn::DropoutConfig, prelude::*};
    /// # use burn_data_parallel::DataParallel;
    /// let mut model = DataParallel::new(DropoutConfig::new(0.5).init(), vec![Device::flex(); 2])?;
    /// model.prob = 0.25;
    /// assert_eq!(model.par_each(|net, _index, _device| net.prob)?, [0.25, 0.25]);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a replica panics, a device fails, or the call is made from inside a replica.
    pub fn par_each<R: Send>(
        &self,
        f: impl Fn(&M, usize, &Device) -> R + Sync,
    ) -> Result<Vec<R>, Error> {
        self.attempt(|| {
            let mesh = self.mesh();
            let placement = self.placement()?;
            let topology = &placement.topology;
            let devices = self.replica_devices();
            let replicas = mesh.stage(Stage::Replicate, &topology.devices, || {
                let all = topology.all();
                let templates = self.cache.templates(&self.module, &placement, &all, mesh)?;
                Ok(placement.instances(&templates, Leaves::Own))
            })?;
            let (transport, takes_turns) = (&mesh.transport, self.engine.is_repeatable);
            let rendezvous =
                Rendezvous::new(devices.len(), Graphs::NoBatch, takes_turns, transport).into();
            let look = |index, net: M| {
                let work = |own: &Member| Ok(own.in_turn(true, || f(&net, index, &devices[index])));
                Member::run(&rendezvous, index, topology.endpoint_of(index), false, work)
            };
            let jobs = replicas.into_iter().enumerate().collect();
            let results = mesh.threads.run(transport, None, jobs, look);
            results.map_err(|error| transport.diagnose(error, &topology.devices))
        })
    }
}
