//! `Service`, which answers concurrent requests in batches.
//!
//! Each replica has a lane, a thread that takes the waiting requests whenever it is free. So batches grow with the
//! load, and no request is delayed to fill a batch.

use std::any::{Any, type_name};
use std::sync::Arc;

use burn::config::Config;
use burn::module::Module;
use derive_setters::Setters;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::lane::Origin;
use super::queue::{Input, Request, RequestQueue};
use super::reply::Reply;
use super::run::Runner;
use crate::comm::group::ProcessGroup;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Measure, Scatter};
use crate::engine::runtime::refuse_nested_call;
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::wrapper::DataParallel;

/// The options of a [`Service`].
///
/// It is a burn [`Config`], so it can be saved and loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Setters)]
#[serde(default, deny_unknown_fields)]
#[must_use = "call `init` to start the service"]
#[setters(prefix = "with_")]
pub struct ServiceConfig {
    /// The most rows that are joined into one batch. A larger request runs by itself, split over the replicas.
    max_batch: usize,

    /// The most requests that may wait in the queue. A further request is refused at once, with [`Error::Overloaded`].
    max_queue: usize,
}

impl Config for ServiceConfig {}

impl Default for ServiceConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl ServiceConfig {
    /// The defaults: batches of up to 32 rows, and up to 1,024 requests that wait.
    pub fn new() -> Self {
        Self {
            max_batch: 32,
            max_queue: 1024,
        }
    }

    /// Starts to serve `model`, which must be in validation mode. `f` runs the model on a batch, as in
    /// [`par_run`](DataParallel::par_run). Each row of its output must depend only on the same row of the input. `f`
    /// may run more than once on a request.
    ///
    /// # Errors
    ///
    /// If an option is 0, or the model is in training mode.
    pub fn init<M, I, O>(
        &self,
        model: DataParallel<M>,
        f: impl Fn(&M, I) -> O + Send + Sync + 'static,
    ) -> Result<Service<I, O>, Error>
    where
        M: Module + 'static,
        I: Scatter + Gather + Clone + 'static,
        O: Gather + Scatter + 'static,
    {
        Error::unless_zero([
            (self.max_batch == 0, "with_max_batch"),
            (self.max_queue == 0, "with_max_queue"),
        ])?;
        check_servable(&model)?;
        let engine = model.engine.clone();
        let queue = Arc::new(RequestQueue::new(self.max_batch, self.max_queue));
        let group = model.group().clone();
        let served = Arc::new(Mutex::new(model.without_group()));
        let service = Service(Arc::new(ServiceInner {
            queue: queue.clone(),
            served: served.clone(),
            _group: group,
        }));
        let threads = &engine.mesh.threads;
        let replicas = engine.planner.by_share();
        let serve = move || {
            while let Some(batch) = queue.next_batch() {
                let model = served.lock().clone();
                Runner {
                    model: &model,
                    f: &f,
                    queue: &queue,
                }
                .answer(batch);
            }
        };
        threads.start_lanes(&replicas, 1, &mut Vec::new(), serve)?;
        Ok(service)
    }
}

fn check_servable<M: Module>(model: &DataParallel<M>) -> Result<(), Error> {
    match model.attempt(|| model.placement())?.layout.autodiff {
        false => Ok(()),
        true => Err(Error::config(
            "a service cannot run a model that is in training mode; give it `model.valid()`",
        )),
    }
}

/// Answers requests from any number of threads and tasks, and joins those that wait into one batch per free replica.
/// [`ServiceConfig`] makes one.
///
/// Requests are joined with their [`Gather`](trait@Gather), and the output is split with its
/// [`Scatter`](trait@Scatter), so a struct of your own derives both. Requests that differ outside the batch dimension
/// go in separate batches. A failing request does not fail the others, and a request whose device is lost runs again on
/// another device.
///
/// ```
/// use burn::{nn::{Linear, LinearConfig}, prelude::*};
/// use burn_data_parallel::{DataParallel, ServiceConfig};
///
/// let device = Device::flex();
/// let model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![device.clone(); 2])?;
/// let service = ServiceConfig::new().init(model.valid(), Linear::forward)?;
/// assert_eq!(service.call(Tensor::<2>::ones([1, 3], &device))?.dims(), [1, 2]);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// Clones share one service. When the last clone is dropped, the queued requests are still answered, and then the
/// service's threads end.
#[derive(derive_more::Debug)]
#[debug("Service {{ .. }}")]
pub struct Service<I, O>(Arc<ServiceInner<I, O>>);

struct ServiceInner<I, O> {
    queue: Arc<RequestQueue<I, O>>,
    /// The model that is served, as a `Mutex<DataParallel<M>>` with its type erased so that `Service` need not name
    /// `M`.
    served: Arc<dyn Any + Send + Sync>,
    /// The model's process group. It is held here, and not by the background threads that run batches, so that this
    /// process leaves the group on one of the user's threads.
    _group: ProcessGroup,
}

impl<I, O> Drop for ServiceInner<I, O> {
    fn drop(&mut self) {
        self.queue.close();
    }
}

impl<I: Scatter, O: Send> Service<I, O> {
    /// Waits for the answer to `input`.
    ///
    /// # Errors
    ///
    /// Any error that [`par_run`](DataParallel::par_run) would return for this input alone, or [`Error::Overloaded`] if
    /// the queue is full.
    pub fn call(&self, input: I) -> Result<O, Error> {
        futures_lite::future::block_on(self.submit(input))
    }

    /// Queues `input` at once, and returns a future for the answer that [`call`](Self::call) would return. The future
    /// works on any executor. If it is dropped before the request has begun, the request never runs.
    pub fn submit(
        &self,
        input: I,
    ) -> impl Future<Output = Result<O, Error>> + Send + Unpin + use<I, O> {
        let (reply, pending) = Reply::channel();
        let ticket = Arc::default();
        match refuse_nested_call()
            .and_then(|()| catch_stage(Stage::Scatter.name(), || Measure::of(&input, true)))
        {
            Err(error) => reply.send(Err(error)),
            Ok(measure) => self.0.queue.push(Request {
                input: Input(Some(input)),
                rows: measure.total(),
                signature: measure.signature.filter(|_| !measure.is_tracked),
                is_kept: measure.kept().is_some(),
                origin: Origin::here(measure.devices),
                reply,
                ticket: Arc::downgrade(&ticket),
            }),
        }
        Box::pin(async move {
            let _until_answered = ticket;
            pending.await.expect("every request is answered")
        })
    }

    /// Serves `model` from the next batch on. No request sees a mixture of old and new weights. A model from `valid()`
    /// of the same wrapper runs on the same replicas, and each device receives only the tensors that differ.
    ///
    /// # Errors
    ///
    /// If `model` is in training mode, or its type differs from that of the model that the service started with.
    pub fn swap<M: Module + 'static>(&self, model: DataParallel<M>) -> Result<(), Error> {
        let Some(served) = self.0.served.downcast_ref::<Mutex<DataParallel<M>>>() else {
            return Err(Error::config(format!(
                "this service was not started with a `{}`; start another for that",
                type_name::<M>()
            )));
        };
        check_servable(&model)?;
        let model = model.without_group();
        let old = std::mem::replace(&mut *served.lock(), model);
        drop(old);
        Ok(())
    }
}

impl<I, O> Clone for Service<I, O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
