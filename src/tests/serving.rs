//! Serving on cards and workers.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::*;
use crate::tests::fake::Fault;
use crate::{Kept, Measure, Rows, Scatter, ServiceConfig, Split};

fn row(seed: usize) -> Tensor<2> {
    pattern([1, WIDTH], seed).without_autodiff()
}

#[track_caller]
fn assert_same(actual: Tensor<2>, oracle: Tensor<2>) {
    let [actual, oracle] = [actual, oracle].map(|y| NamedTensors::from([("y", y.into_data())]));
    assert_close(&actual, &oracle);
}

/// A handle on each replica, by its index, from threads that have ended.
fn one_on_each<M: Module + Sync>(model: &DataParallel<M>) -> Vec<Kept<()>> {
    let count = model.replica_devices().len();
    let everyone = Barrier::new(count);
    let call = || {
        let place = |_: &M, _| {
            everyone.wait();
            (
                Rows(vec![thread::current().name().map(str::to_owned)]),
                Kept::new(()),
            )
        };
        model.par_run(Rows(vec![()]), place).unwrap()
    };
    let mut all: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(call)));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    all.sort_by_key(|(name, _)| name.0.clone());
    all.into_iter().map(|(_, kept)| kept).collect()
}

/// The fake knows streams and not tensors, so it can only judge calls that follow each other.
#[test]
fn a_kept_value_is_handed_from_thread_to_thread_and_through_a_stream() {
    for kind in [Kind::Cuda, Kind::Wgpu, Kind::Remote] {
        let (bare, x) = (
            Net::new().valid(),
            pattern([3, WIDTH], 0).without_autodiff(),
        );
        let (model, fake) = wrap(&ring(), bare.clone(), devices(kind, 3));
        let card = fake.clone();
        let keep = move |net: &Net, x| {
            card.compute();
            Kept::new(net.forward(x))
        };
        let first = || model.par_run(x.clone(), &keep).unwrap();
        let kept = thread::scope(|scope| scope.spawn(first).join().unwrap());
        let mut stream = model.par_stream([kept], move |net, kept| keep(net, kept.into_inner()));
        let y = model.par_run(stream.next().unwrap().unwrap(), |_, kept| kept.into_inner());
        assert_same(y.unwrap(), bare.forward(bare.forward(x)));
        fake.assert_sound();
    }
}

#[test]
fn a_dead_worker_fails_only_the_requests_that_it_gets() {
    let mut bare = linear(WIDTH, WIDTH, 0).valid();
    let (mut model, fake) = wrap(&ring(), bare.clone(), devices(Kind::Remote, 3));
    let places = one_on_each(&model);
    fake.fail(3, Fault::Dead);
    for seed in 1..3 {
        let call =
            |at: usize| model.par_run((row(0), places[at].clone()), |net, (x, _)| net.forward(x));
        assert!(matches!(call(2), Err(Error::Device { .. })));
        assert_same(call(1).unwrap(), bare.forward(row(0)));
        bare = linear(WIDTH, WIDTH, seed).valid();
        *model = bare.clone();
    }
}

#[test]
fn weights_and_a_shared_model_reach_each_device_once() {
    let (model, _fake) = wrap(
        &ring().with_report(true),
        linear(WIDTH, WIDTH, 0).valid(),
        devices(Kind::Cuda, 3),
    );
    let (places, teacher) = (one_on_each(&model), teacher());
    let weight_bytes = || {
        for place in &places {
            let input = (row(0), Shared(teacher.clone()), place.clone());
            let y = model.par_run(input, |_, (x, teacher, _)| teacher.forward(x));
            assert_same(y.unwrap(), teacher.forward(row(0)));
        }
        let traffic = model.take_report().unwrap().traffic;
        traffic
            .iter()
            .map(|device| device.weight_bytes)
            .sum::<u64>()
    };
    // Two layers to two cards, counted at both ends.
    assert_eq!(
        [weight_bytes(), weight_bytes()],
        [8 * 4 * (WIDTH * WIDTH) as u64, 0]
    );
}

#[test]
fn a_lost_device_fails_no_later_call_and_no_request_of_a_service() {
    for (kind, has_service) in [
        (Kind::Cuda, false),
        (Kind::Remote, false),
        (Kind::Remote, true),
    ] {
        let bare = linear(WIDTH, WIDTH, 0).valid();
        let (model, fake) = wrap(&ring(), bare.clone(), devices(kind, 4));
        let service = ServiceConfig::new()
            .init(model.clone(), |net, x| net.forward(x))
            .unwrap();
        let call = |seed| match has_service {
            true => service.call(row(seed)),
            false => model.par_run(row(seed), |net, x| net.forward(x)),
        };
        let places = one_on_each(&model);
        fake.fail(3, Fault::Dead);
        // Any number of calls may be given the replica before the first has said that it is lost.
        let is_reported = AtomicBool::new(false);
        let client = |seed| {
            for _ in 0..30 {
                let may_fail = !has_service && !is_reported.load(SeqCst);
                match call(seed) {
                    Ok(y) => assert_same(y, bare.forward(row(seed))),
                    Err(Error::Device { .. }) if may_fail => is_reported.store(true, SeqCst),
                    Err(error) => panic!("{error}"),
                }
            }
        };
        thread::scope(|scope| (0..16).for_each(|seed| drop(scope.spawn(move || client(seed)))));

        // The clients may all have missed it.
        let there = model.par_run((row(0), places[2].clone()), |net, (x, _)| net.forward(x));
        assert!(matches!(there, Err(Error::Device { .. })));
        let outputs = model.par_stream((0..40).map(row), |net, x| net.forward(x));
        assert_eq!(outputs.filter(Result::is_ok).count(), 40);
    }
}

/// A batch that says when it is sent to its replica.
struct Announced(Sender<()>);

impl Scatter for Announced {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.rows(1)
    }

    fn scatter(self, _: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        self.0.send(()).unwrap();
        Ok(vec![self])
    }
}

#[test]
fn the_next_input_moves_while_a_card_computes() {
    let (model, _fake) = wrap(
        &ring(),
        linear(WIDTH, WIDTH, 0).valid(),
        devices(Kind::Wgpu, 1),
    );
    let (announce, sent) = channel();
    let (batches, sent) = (
        [(); 2].map(|()| Announced(announce.clone())),
        Mutex::new(Some(sent)),
    );
    let stream = model.par_stream(batches, move |_, _| {
        let sent = sent.lock().take();
        sent.inspect(|sent| {
            (0..2).for_each(|_| sent.recv_timeout(Duration::from_secs(60)).unwrap())
        });
    });
    assert_eq!(stream.filter(Result::is_ok).count(), 2);
}
