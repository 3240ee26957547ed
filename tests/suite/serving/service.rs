//! Requests that are joined into batches.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use burn_data_parallel::{Error, Gather, Rows, Scatter, Service, ServiceConfig};

use super::*;

type Doubling = Service<Tensor<2>, Tensor<2>>;

fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(future)
}

/// A service on one replica that is busy until the latch is dropped, and the shapes of the batches after that.
/// A negative number makes it panic.
fn busy(config: ServiceConfig) -> (Doubling, Sender<()>, Receiver<[usize; 2]>) {
    let ((gate, arrivals, latch), (ran, shapes)) = (Gate::new(), channel());
    let f = move |net: &Scale, x: Tensor<2>| {
        gate.pass();
        let _ = ran.send(x.dims());
        assert!(
            x.clone().min().into_scalar::<f32>() >= 0.0,
            "a negative number"
        );
        net.forward(x)
    };
    let service = config.init(doubler(1), f).unwrap();
    let first = service.submit(rows(&[0.0]));
    arrivals.recv().unwrap();
    drop(first);
    (service, latch, shapes)
}

fn batches_after_the_first(service: Doubling, shapes: &Receiver<[usize; 2]>) -> Vec<[usize; 2]> {
    drop(service);
    shapes.iter().skip(1).collect()
}

#[test]
fn waiting_requests_are_joined_by_shape_up_to_the_limit_and_each_gets_its_own_rows() {
    with_deadline(|| {
        let (service, latch, shapes) = busy(ServiceConfig::new().with_max_batch(4));
        let wide = |value: f32| Tensor::<2>::full([1, 2], value, &flex());
        let inputs = [
            rows(&[1.]),
            wide(2.),
            rows(&[3., 4.]),
            rows(&[5., 6.]),
            wide(7.),
            rows(&[8.]),
            rows(&[9.; 5]),
        ];
        let answers = inputs.clone().map(|x| service.submit(x));
        drop(latch);
        for (answer, x) in answers.into_iter().zip(inputs) {
            assert_close(&wait(answer).unwrap(), &(x * 2.0));
        }
        assert_eq!(
            batches_after_the_first(service, &shapes),
            [[4, 1], [2, 2], [2, 1], [5, 1]]
        );
    });
}

#[test]
fn a_request_that_fails_does_so_alone() {
    with_deadline(|| {
        let (service, latch, _) = busy(ServiceConfig::new());
        let values = [1., 2., -3., 4., 5., -6., 7.];
        let answers = values.map(|value| service.submit(rows(&[value])));
        drop(latch);
        for (answer, value) in answers.into_iter().zip(values) {
            match value < 0.0 {
                true => drop(assert_error(wait(answer), &["a negative number"])),
                false => assert_values(&wait(answer).unwrap(), &[2.0 * f64::from(value)]),
            }
        }
    });
}

#[test]
fn a_full_queue_refuses_at_once_and_a_dropped_request_makes_room_and_never_runs() {
    with_deadline(|| {
        let (service, latch, shapes) = busy(ServiceConfig::new().with_max_queue(2));
        let [dropped, second] = [rows(&[1.; 7]), rows(&[2.])].map(|x| service.submit(x));
        let refused =
            pin!(service.submit(rows(&[3.]))).poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(
            refused,
            Poll::Ready(Err(Error::Overloaded { limit: 2, .. }))
        ));
        drop(dropped);
        drop(service.submit(rows(&[4.; 11])));
        let third = service.submit(rows(&[5.]));
        // What is queued is answered without it.
        drop((service, latch));
        assert_values(&wait(second).unwrap(), &[4.]);
        assert_values(&wait(third).unwrap(), &[10.]);
        assert_eq!(Vec::from_iter(shapes.iter().skip(1)), [[2, 1]]);
    });
}

#[test]
fn a_dropped_request_does_not_run_wherever_it_waits() {
    with_deadline(|| {
        let (service, latch, shapes) = busy(ServiceConfig::new());
        let [first, kept, last] = [3, 1, 5].map(|len| service.submit(rows(&vec![1.; len])));
        drop((first, last, latch));
        assert_values(&wait(kept).unwrap(), &[2.]);
        assert_eq!(batches_after_the_first(service, &shapes), [[1, 1]]);
    });
}

#[derive(Clone, Scatter, Gather)]
struct Question {
    x: Tensor<2>,
    names: Rows<String>,
}

#[test]
fn clients_of_mixed_devices_get_their_own_fields_from_one_set_of_weights() {
    with_deadline(|| {
        let version = |value| {
            DataParallel::new([(); 2].map(|()| Scale::new(value, &flex())), mixed(3)).unwrap()
        };
        let f = |[a, b]: &[Scale; 2], Question { x, names }| Question {
            x: b.forward(a.forward(x)),
            names,
        };
        let (service, swapped) = (
            ServiceConfig::new().init(version(2.0), f).unwrap(),
            AtomicUsize::new(0),
        );
        let factor = |value: f32| {
            let answer = service
                .call(Question {
                    x: rows(&[value]),
                    names: Rows(vec![value.to_string()]),
                })
                .unwrap();
            assert_eq!(answer.names.0, [value.to_string()]);
            answer.x.into_scalar::<f32>() / value
        };
        std::thread::scope(|scope| {
            for client in 1..9_u8 {
                let (factor, swapped) = (&factor, &swapped);
                scope.spawn(move || {
                    while swapped.load(Relaxed) < 10 {
                        assert!([4.0, 9.0].contains(&factor(client.into())));
                    }
                });
            }
            for value in [3.0, 2.0].repeat(5) {
                service.swap(version(value)).unwrap();
                swapped.fetch_add(1, Relaxed);
                assert_eq!(factor(1.0), value * value);
            }
        });
    });
}

#[test]
fn what_cannot_be_served_is_refused() {
    with_deadline(|| {
        let training = || wrap(Scale::new(2.0, &home()), 2);
        assert_error(
            ServiceConfig::new().init(training(), Scale::forward),
            &["`model.valid()`"],
        );
        assert_error(
            ServiceConfig::new()
                .with_max_batch(0)
                .init(doubler(1), Scale::forward),
            &["with_max_batch"],
        );
        let service: Doubling = ServiceConfig::new()
            .init(doubler(2), Scale::forward)
            .unwrap();
        assert_error(service.swap(training()), &["`model.valid()`"]);
        assert_error(
            service.swap(wrap(Mlp::new(&flex()), 1)),
            &["Mlp", "start another"],
        );
        assert_values(&service.call(rows(&[1.])).unwrap(), &[2.]);
    });
}

#[derive(Clone, Scatter, Gather)]
struct Scaled {
    x: Tensor<2>,
    #[scatter(clone)]
    #[gather(mean)]
    factor: f32,
}

#[test]
fn what_belongs_to_no_row_is_never_mixed_among_requests() {
    with_deadline(|| {
        let ((gate, arrivals, latch), runs) = (Gate::new(), Arc::new(AtomicUsize::new(0)));
        let (other, counter) = (gate.clone(), runs.clone());
        let inputs = ServiceConfig::new().init(doubler(1), move |_, Scaled { x, factor }| {
            other.pass();
            x * factor
        });
        let outputs = ServiceConfig::new().init(doubler(1), move |_, x: Tensor<2>| {
            gate.pass();
            counter.fetch_add(1, Relaxed);
            Scaled {
                factor: x.clone().sum().into_scalar(),
                x,
            }
        });
        let (inputs, outputs) = (inputs.unwrap(), outputs.unwrap());
        let submit = |factor| {
            (
                factor,
                inputs.submit(Scaled {
                    x: rows(&[1.]),
                    factor,
                }),
                outputs.submit(rows(&[factor])),
            )
        };
        let mut answers = vec![submit(1.0)];
        assert_eq!(arrivals.iter().take(2).count(), 2);
        answers.extend([2., 3., 4., 5.].map(submit));
        drop(latch);
        for (factor, first, second) in answers {
            assert_values(&wait(first).unwrap(), &[factor.into()]);
            assert_eq!(wait(second).unwrap().factor, factor);
        }
        assert_eq!(runs.load(Relaxed), 6, "each alone, and one batch in vain");
    });
}

#[test]
fn joining_is_tried_again_after_a_thousand_requests() {
    with_deadline(|| {
        let ((gate, arrivals, latch), (ran, sizes)) = (Gate::new(), channel());
        let f = move |_: &Scale, x: Tensor<2>| {
            gate.pass();
            ran.send(x.dims()[0]).unwrap();
            Scaled { x, factor: 1.0 }
        };
        let config = ServiceConfig::new().with_max_batch(4).with_max_queue(2000);
        let service = config.init(doubler(1), f).unwrap();
        let mut answers = vec![service.submit(rows(&[0.0]))];
        arrivals.recv().unwrap();
        answers.extend((0..1100).map(|_| service.submit(rows(&[1.0]))));
        drop(latch);
        assert!(answers.into_iter().all(|answer| wait(answer).is_ok()));
        assert_eq!(sizes.try_iter().filter(|&size| size == 4).count(), 2);
    });
}

#[test]
fn only_a_request_above_the_largest_batch_is_split_over_the_replicas() {
    let (ran, sizes) = channel();
    let f = move |net: &Scale, x: Tensor<2>| {
        ran.send(x.dims()[0]).unwrap();
        net.forward(x)
    };
    let config = ServiceConfig::new().with_max_batch(4);
    let service = config.init(doubler(2), f).unwrap();
    assert_values(&service.call(rows(&[1.0; 4])).unwrap(), &[2.0; 4]);
    assert_values(&service.call(rows(&[1.0; 6])).unwrap(), &[2.0; 6]);
    assert_eq!(Vec::from_iter(sizes.try_iter()), [4, 3, 3]);
}

#[test]
fn tracked_requests_run_alone_and_get_their_gradients() {
    with_deadline(|| {
        let (service, latch, shapes) = busy(ServiceConfig::new());
        let inputs = [1.0, 2.0].map(|x| Tensor::<2>::full([1, 1], x, &home()).require_grad());
        let answers = inputs.clone().map(|x| service.submit(x));
        drop(latch);
        for (y, x) in answers.map(wait).into_iter().zip(inputs) {
            assert_values(&x.grad(&y.unwrap().sum().backward()).unwrap(), &[2.0]);
        }
        assert_eq!(batches_after_the_first(service, &shapes), [[1, 1]; 2]);
    });
}
