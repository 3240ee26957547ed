//! A training step, in several ways: forward, cross-entropy, backward and Adam.

use burn::optim::{AdamConfig, GradientsParams};
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss, ShardedOptimizer, TrainerConfig};

use super::{Data, Workload};

pub(crate) type Job = Box<dyn FnMut() + Send>;

const RATE: f64 = 1e-4;

pub(crate) fn bare_step<W: Workload>(net: W, data: Data) -> Job {
    let (mut net, mut optim) = (Some(net), AdamConfig::new().init());
    Box::new(move || {
        net = net.take().map(|net| {
            let grads = GradientsParams::from_grads(net.loss(data.clone()).backward(), &net);
            optim.step(RATE, net, grads)
        });
    })
}

/// The cnn has plain `BatchNorm`, and each shard goes by its own statistics, as in the other contenders.
pub(crate) fn config() -> DataParallelConfig {
    DataParallelConfig::new().with_shard_statistics(true)
}

fn gradients<W: Workload>(model: &DataParallel<W>, data: &Data) -> GradientsParams {
    let step = model.par_backward(data.clone(), |net, data| Loss::mean(net.loss(data)));
    step.expect("a step").grads
}

pub(crate) fn wrapped_step<W: Workload>(model: DataParallel<W>, data: Data) -> Job {
    let (mut model, mut optim) = (Some(model), AdamConfig::new().init());
    Box::new(move || {
        model = model.take().map(|model| {
            let grads = gradients(&model, &data);
            optim.step(RATE, model, grads)
        });
    })
}

pub(crate) fn sharded_step<W: Workload>(mut model: DataParallel<W>, data: Data) -> Job {
    let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
    Box::new(move || {
        let grads = gradients(&model, &data);
        optim.step(RATE, &mut model, grads).expect("an update");
    })
}

pub(crate) fn trainer_step<W: Workload>(model: DataParallel<W>, data: Data) -> Job {
    let trainer = TrainerConfig::new().init(model, AdamConfig::new().init());
    let mut trainer = trainer.expect("a trainer");
    Box::new(move || {
        let update = trainer.step(RATE, data.clone(), |net, data| Loss::mean(net.loss(data)));
        assert!(update.expect("an update").applied);
    })
}

/// `job`, with the back end held to `threads` threads.
pub(crate) fn on_threads(threads: usize, mut job: Job) -> Job {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
    let pool = pool.build().expect("a pool");
    #[cfg(feature = "tch")]
    {
        // A thread adopts LibTorch's default on its first call, and setting a limit sets that too.
        let default = tch::get_num_threads();
        pool.broadcast(|_| tch::get_num_threads());
        pool.broadcast(|_| tch::set_num_threads(threads as i32));
        tch::set_num_threads(default);
    }
    Box::new(move || pool.install(&mut job))
}
