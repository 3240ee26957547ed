//! Every kind of request at once, from 64 threads, while the weights change. `.ci/soak` runs it.

use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::module::RunningState;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn_data_parallel::{Error, Kept, Reduce, Service, ServiceConfig, all_reduce};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::common::process::status;

const REQUESTS: usize = 100_000;
const BAD: &str = "a bad request";

/// Has its version in a parameter and in a statistic, so that a mixture of two versions shows.
#[derive(Module, Debug)]
struct Net {
    scale: Scale,
    norm: BatchNorm,
}

impl Net {
    fn new(version: f32) -> Self {
        let mut norm = BatchNormConfig::new(1).with_epsilon(1e-12).init(&flex());
        norm.running_mean = RunningState::new(Tensor::from_floats([-version], &flex()));
        let scale = Scale::new(version, &flex());
        Self { scale, norm }
    }

    /// `version * (x + 1)`.
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.norm.forward(self.scale.forward(x))
    }
}

/// Makes one request of a random kind, and checks its answer.
fn request(model: &DataParallel<Net>, version: f32, random: &mut StdRng) -> Result<(), Error> {
    let size = [1, 1, 1, 2, 3, 9][random.random_range(0..6)];
    let x = Vec::from_iter((0..size).map(|_| f32::from(random.random::<u8>())));
    let forward = |x: &f32| version * (x + 1.0);
    let once = Vec::from_iter(x.iter().map(forward));
    let check = |y: Tensor<2>, oracle: &[f32]| assert_close(&y, &rows(oracle));
    match random.random_range(0..20) {
        0 => {
            let bad = model.par_run(rows(&x), |_, x| {
                assert!(x.dims()[0] == 0, "{BAD}");
            });
            assert_error(bad, &[BAD]);
        }
        1 => {
            let outputs = Vec::from_iter(model.par_stream(vec![rows(&x); 3], Net::forward));
            assert_eq!(outputs.len(), 3);
            outputs
                .into_iter()
                .try_for_each(|y| y.map(|y| check(y, &once)))?;
        }
        2..6 => {
            let kept = model.par_run(rows(&x), |net, x| Kept::new(net.forward(x)))?;
            let y = model.par_run(kept, |net, kept| net.forward(kept.into_inner()))?;
            check(y, &Vec::from_iter(once.iter().map(forward)));
        }
        6..10 => {
            let y = model.par_run(rows(&x), |net, x| {
                x.ones_like() * all_reduce(net.forward(x).sum_dim(0), Reduce::Sum)
            })?;
            check(y, &vec![once.iter().sum(); size]);
        }
        _ => check(model.par_run(rows(&x), Net::forward)?, &once),
    }
    Ok(())
}

/// Asks the service, whose version may change at any time, but not within an answer. One request in 20 is bad.
fn ask(service: &Service<Tensor<2>, Tensor<2>>, random: &mut StdRng) {
    let value = f32::from(random.random::<u8>());
    match random.random_range(0..20) {
        0 => drop(assert_error(service.call(rows(&[-1.0])), &[BAD])),
        1 => drop(service.submit(rows(&[value]))),
        _ => {
            let y = service.call(rows(&[0.0, value])).unwrap();
            let version = y.clone().min().into_scalar::<f32>();
            assert_close(&y, &rows(&[version, version * (value + 1.0)]));
        }
    }
}

#[test]
#[ignore = "it takes minutes"]
fn mixed_requests_are_right_and_memory_stays_flat() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str() != Some(BAD) {
            report(panic);
        }
    }));
    let model = wrap(Net::new(1.0), 4);
    let checked = |net: &Net, x: Tensor<2>| {
        assert!(x.clone().min().into_scalar::<f32>() >= 0.0, "{BAD}");
        net.forward(x)
    };
    let service = ServiceConfig::new().init(model.valid(), checked).unwrap();
    let served = RwLock::new(Arc::new((model, 1.0)));
    let (count, memory) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let client = |seed| {
        let mut random = StdRng::seed_from_u64(seed);
        while let number @ ..REQUESTS = count.fetch_add(1, Relaxed) {
            let current = served.read().unwrap().clone();
            request(&current.0, current.1, &mut random).unwrap();
            ask(&service, &mut random);
            if number % 100 == 0 {
                let version = f32::from(random.random_range(2..50_u8));
                let next = current
                    .0
                    .clone()
                    .load_record(Net::new(version).into_record());
                service.swap(next.valid()).unwrap();
                *served.write().unwrap() = Arc::new((next, version));
            }
            if number % (REQUESTS / 10) == REQUESTS / 20 {
                memory.lock().unwrap().push(status("VmRSS"));
            }
        }
    };
    std::thread::scope(|scope| (0..64).for_each(|seed| drop(scope.spawn(move || client(seed)))));

    let memory = memory.into_inner().unwrap();
    println!(
        "{REQUESTS} calls and as many requests to a service were right; resident kB along the way: {memory:?}"
    );
    assert!(memory[9] as f64 <= 1.1 * memory[2] as f64);
}
