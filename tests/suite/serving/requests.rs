//! Requests and answers that do not behave as rows should.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use burn::tensor::Tensor;
use burn_data_parallel::{DataParallel, Error, Rows, Service, ServiceConfig};

use crate::common::process::{alone, with_deadline};
use crate::common::*;

type Gate = Arc<Mutex<()>>;

fn wait<T>(answer: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(answer)
}

/// A service with one replica, whose closure waits for `gate`. While a test holds that, requests pile up.
fn gated<I, O>(
    config: ServiceConfig,
    f: impl Fn(I) -> O + Send + Sync + 'static,
) -> (Service<Rows<I>, Rows<O>>, Gate)
where
    I: Clone + Send + 'static,
    O: Clone + Send + 'static,
{
    let (model, gate) = (Scale::new(1.0, &flex()), Arc::new(Mutex::new(())));
    let shared = gate.clone();
    let run = move |_: &Scale, rows: Rows<I>| {
        drop(shared.lock());
        Rows(rows.0.into_iter().map(&f).collect())
    };
    let model = DataParallel::new(model, [flex()]).unwrap();
    (config.init(model, run).unwrap(), gate)
}

#[test]
fn a_flat_list_of_detections_is_not_dealt_out_by_rows() {
    with_deadline(|| {
        let model = DataParallel::new(Scale::new(1.0, &flex()), [flex()]).unwrap();
        let gate = Arc::new(Mutex::new(()));
        let shared = gate.clone();
        let detect = move |_: &Scale, counts: Tensor<1>| {
            drop(shared.lock());
            let each = values(&counts)
                .into_iter()
                .map(|count| vec![count; count as usize]);
            Tensor::<1>::from_floats(&Vec::from_iter(each.flatten())[..], &flex())
        };
        let service = ServiceConfig::new().init(model, detect).unwrap();
        let ask = |count: f32| service.submit(Tensor::from_floats([count], &flex()));
        assert_eq!(values(&wait(ask(4.0)).unwrap()), [4.0; 4]);

        let closed = gate.lock();
        let first = ask(1.0);
        std::thread::sleep(Duration::from_millis(100));
        let others = [2.0, 0.0, 1.0].map(ask);
        drop(closed);
        assert_eq!(values(&wait(first).unwrap()), [1.0]);
        let others = others.map(|answer| values(&wait(answer).unwrap()));
        assert_eq!(others, [vec![2.0, 2.0], vec![], vec![1.0]]);
    });
}

/// The queue keeps a count of the requests that are still wanted, so a refusal looks at none of them.
#[test]
fn a_full_queue_has_room_again_for_each_request_that_is_dropped() {
    with_deadline(|| {
        let (service, gate) = gated(ServiceConfig::new().with_max_queue(8), |x: u8| x);
        let closed = gate.lock();
        let first = service.submit(Rows(vec![0]));
        std::thread::sleep(Duration::from_millis(100));
        let mut waiting = Vec::from_iter((0..8).map(|_| service.submit(Rows(vec![1]))));
        for _ in 0..40 {
            let refused = service.call(Rows(vec![2]));
            assert!(matches!(refused, Err(Error::Overloaded { limit: 8, .. })));
            drop(waiting.pop());
            waiting.push(service.submit(Rows(vec![1])));
        }
        drop(closed);
        wait(first).unwrap();
        assert!(
            waiting
                .into_iter()
                .all(|answer| wait(answer).unwrap().0 == [1])
        );
    });
}

#[test]
fn a_request_whose_drop_panics_fails_alone() {
    #[derive(Clone)]
    struct Touchy(bool);
    impl Drop for Touchy {
        fn drop(&mut self) {
            assert!(!self.0 || std::thread::panicking(), "touchy");
        }
    }
    alone(&[], || {
        let (service, gate) = gated(ServiceConfig::new(), |request: Touchy| request.0);
        let closed = gate.lock();
        let answers = [false, true, false].map(|panics| service.submit(Rows(vec![Touchy(panics)])));
        // Nobody waits for this one, so it is dropped without having run.
        drop(service.submit(Rows(vec![Touchy(true)])));
        drop(closed);
        let [first, touchy, last] = answers.map(wait);
        assert_error(touchy, &["touchy"]);
        assert!(first.is_ok() && last.is_ok());
        assert!(service.call(Rows(vec![Touchy(false)])).is_ok());
    });
}

#[test]
fn an_answer_that_is_kept_takes_no_room_in_the_queue() {
    with_deadline(|| {
        let (service, gate) = gated(ServiceConfig::new().with_max_queue(9), |x: u8| x);
        let mut kept = Vec::new();
        for _ in 0..2 {
            let closed = gate.lock();
            let mut answers = Vec::from_iter((0..9).map(|_| service.submit(Rows(vec![1]))));
            drop(closed);
            for answer in &mut answers {
                assert_eq!(wait(answer).unwrap().0, [1]);
            }
            kept.push(answers);
        }
    });
}

#[test]
fn an_executor_may_poll_an_answer_on_the_thread_that_wakes_it() {
    type Answer = Result<Rows<u8>, Error>;
    struct Task {
        future: Mutex<Pin<Box<dyn Future<Output = Answer> + Send>>>,
        done: mpsc::Sender<Answer>,
    }
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            let waker = Waker::from(self.clone());
            let mut future = self.future.lock().unwrap();
            if let Poll::Ready(answer) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                self.done.send(answer).unwrap();
            }
        }
    }
    with_deadline(|| {
        let (service, gate) = gated(ServiceConfig::new(), |x: u8| x);
        let closed = gate.lock();
        let (done, answer) = mpsc::channel();
        let task = Arc::new(Task {
            future: Mutex::new(Box::pin(service.submit(Rows(vec![7])))),
            done,
        });
        task.wake_by_ref();
        drop(closed);
        assert_eq!(answer.recv().unwrap().unwrap().0, [7]);
    });
}
