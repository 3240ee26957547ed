//! Calls from several threads at once.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use burn::nn::BatchNorm;
use burn_data_parallel::{DataParallelConfig, Kept, Reduce, Rows, all_reduce};

use super::*;

#[test]
fn small_calls_run_on_different_replicas_at_once() {
    with_deadline(|| {
        for (replicas, size) in [(3, 1), (6, 2)] {
            let (model, everyone) = (doubler(replicas), Barrier::new(replicas));
            let call = |value: f32| {
                let y = model.par_run(rows(&vec![value; size]), |net, x| {
                    everyone.wait();
                    net.forward(x)
                });
                assert_values(&y.unwrap(), &vec![2.0 * f64::from(value); size]);
            };
            thread::scope(|scope| {
                for value in [1., 2., 3.] {
                    scope.spawn(move || call(value));
                }
            });
        }
    });
}

#[test]
fn a_long_call_holds_up_no_call_that_another_replica_can_take() {
    with_deadline(|| {
        let (model, (gate, arrivals, latch)) = (doubler(2), Gate::new());
        thread::scope(|scope| {
            scope.spawn(|| model.par_run(rows(&[1.]), |_, _| gate.pass()).unwrap());
            arrivals.recv().unwrap();
            let calls = || (0..20).for_each(|_| assert_values(&model.forward(rows(&[3.])), &[6.]));
            for thread in [(); 6].map(|()| scope.spawn(calls)) {
                thread.join().unwrap();
            }
            drop(latch);
        });
    });
}

#[test]
fn a_replica_without_a_share_gets_no_request() {
    with_deadline(|| {
        let config = DataParallelConfig::new().with_shares(vec![1.0, 0.0, 2.0]);
        let model = config.init(Scale::new(2.0, &flex()), mixed(3)).unwrap();
        let name = || {
            model
                .par_run(Rows(vec![()]), |_, _| Rows(vec![replica()]))
                .unwrap()
        };
        assert_eq!(name()[0], "replica-2");
        let names: BTreeSet<_> = thread::scope(|scope| {
            let threads =
                [(); 6].map(|()| scope.spawn(|| Vec::from_iter((0..50).flat_map(|_| name()))));
            threads
                .into_iter()
                .flat_map(|t| t.join().unwrap())
                .collect()
        });
        assert!(!names.contains("replica-1"));
    });
}

/// Each size is called until every other has had its answers, so one that starved would hang.
#[test]
fn calls_of_every_size_end_though_their_replicas_wait_for_each_other() {
    with_deadline(|| {
        let model = doubler(4);
        let sizes = [1, 1, 1, 1, 1, 2, 2, 3, 4, 9];
        let done = sizes.map(|_| AtomicBool::new(false));
        thread::scope(|scope| {
            for (size, is_done) in sizes.into_iter().zip(&done) {
                let (model, done) = (&model, &done);
                scope.spawn(move || {
                    for call in (0..).take_while(|_| !done.iter().all(|done| done.load(Relaxed))) {
                        let y = model.par_run(rows(&vec![1.; size]), |net, x| {
                            x.clone() * all_reduce(net.forward(x).sum_dim(0), Reduce::Sum)
                        });
                        assert_values(&y.unwrap(), &vec![2.0 * size as f64; size]);
                        is_done.store(call >= 30, Relaxed);
                    }
                });
            }
        });
    });
}

#[test]
fn a_panic_fails_its_own_call_alone() {
    with_deadline(|| {
        let model = doubler(2);
        let call = |value: f32| {
            model.par_run(rows(&[value]), |net, x| {
                assert!(value >= 0.0, "a bad request");
                net.forward(x)
            })
        };
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    (0..10).for_each(|_| drop(assert_error(call(-1.), &["a bad request"])))
                });
                scope.spawn(|| (0..50).for_each(|_| assert_values(&call(4.).unwrap(), &[8.])));
            }
        });
    });
}

#[test]
fn a_small_training_call_is_exact_on_whichever_replica_is_free() {
    with_deadline(|| {
        let (model, (gate, arrivals, latch)) = (wrap(Mlp::new(&home()), 2), Gate::new());
        let (bare, serving) = (Mlp::new(&home()), model.valid());
        thread::scope(|scope| {
            scope.spawn(|| serving.par_run(rows(&[1.]), |_, _| gate.pass()).unwrap());
            assert_eq!(arrivals.recv().unwrap(), "replica-0");
            let step = model.par_backward(batch(1, 0, &home()), Mlp::mean_loss);
            assert_gradients(
                &model,
                &step.unwrap().grads,
                &bare,
                bare.loss(batch(1, 0, &home())),
            );
            drop(latch);
        });
    });
}

#[test]
fn a_replica_with_a_tiny_share_is_not_given_a_whole_batch() {
    with_deadline(|| {
        let config = DataParallelConfig::new()
            .with_shares(vec![20.0, 1.0])
            .with_min_shard(8);
        let model = config.init(Scale::new(2.0, &flex()), mixed(2)).unwrap();
        let call = || {
            model
                .par_run(Rows(vec![(); 64]), |_, _| Rows(vec![replica(); 64]))
                .unwrap()
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..100).for_each(|_| assert_eq!(call()[0], "replica-0")));
            }
        });
    });
}

#[test]
fn a_load_into_a_clone_leaves_the_served_model_whole() {
    let [old, new] = [1, 2].map(|seed| {
        let net = Normed::<BatchNorm>::new(&home());
        net.logits(batch(6, seed, &home()).0);
        net.valid()
    });
    let x = batch(3, 0, &flex()).0;
    let [before, after] = [&old, &new].map(|net| net.logits(x.clone()));
    assert_ne!(values(&before), values(&after));

    let served = wrap(old, 2);
    let next = served.clone().load_record(new.into_record());
    for (model, oracle) in [(served, before), (next, after)] {
        assert_close(
            &model.par_run(x.clone(), |net, x| net.logits(x)).unwrap(),
            &oracle,
        );
    }
}

#[test]
fn a_request_sends_nothing_to_the_devices_that_it_does_not_use() {
    let config = DataParallelConfig::new().with_report(true);
    let model = config
        .init(Normed::<BatchNorm>::new(&flex()), mixed(2))
        .unwrap();
    let transfers = |size| {
        model
            .par_run(batch(size, 0, &flex()).0, |net, x| net.logits(x))
            .unwrap();
        model.take_report().unwrap().traffic.len()
    };
    assert_eq!([transfers(1), transfers(2)], [0, 2]);
}

#[test]
fn sessions_that_are_opened_in_turn_are_spread_over_the_replicas() {
    let model = doubler(4);
    let open = |_| {
        model
            .par_run(rows(&[1.]), |_, _| (Rows(vec![replica()]), Kept::new(())))
            .unwrap()
    };
    let sessions = Vec::from_iter((0..16).map(open));
    let on = |index| {
        sessions
            .iter()
            .filter(|(name, _)| name[0] == format!("replica-{index}"))
            .count()
    };
    assert_eq!([0, 1, 2, 3].map(on), [4; 4]);
    for (_, kept) in sessions {
        assert_error(doubler(1).par_run(kept, |_, _| ()), &["another model"]);
    }
}

#[test]
fn a_small_call_passes_a_large_one_that_waits_and_does_not_starve_it() {
    with_deadline(|| {
        let (model, (gate, arrivals, latch)) = (doubler(4), Gate::new());
        let is_done = AtomicBool::new(false);
        let small = || assert_values(&model.forward(rows(&[3.])), &[6.]);
        thread::scope(|scope| {
            scope.spawn(|| model.par_run(rows(&[1.]), |_, _| gate.pass()).unwrap());
            arrivals.recv().unwrap();
            scope.spawn(|| {
                assert_values(&model.forward(rows(&[1.; 4])), &[2.; 4]);
                is_done.store(true, Relaxed);
            });
            thread::sleep(std::time::Duration::from_millis(100));
            (0..3).for_each(|_| small());
            for _ in 0..8 {
                scope.spawn(|| {
                    while !is_done.load(Relaxed) {
                        small();
                    }
                });
            }
            drop(latch);
        });
    });
}
