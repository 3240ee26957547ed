//! `par_stream`.

use std::cell::Cell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn_data_parallel::{DataParallelConfig, Error, Kept, Rows};

use super::*;

#[test]
fn outputs_come_in_order_and_each_batch_stays_whole() {
    let bare = Mlp::new(&flex());
    let batches = Vec::from_iter((0..40).map(|seed| batch(1 + seed % 5, seed, &flex()).0));
    let centred = |net: &Mlp, x: Tensor<2>| net.logits(x.clone() - x.mean_dim(0));
    let outputs =
        Vec::from_iter(wrap(bare.clone(), 3).par_stream(batches.iter().cloned(), centred));
    assert_eq!(outputs.len(), 40);
    for (y, x) in outputs.into_iter().zip(batches) {
        assert_close(&y.unwrap(), &centred(&bare, x));
    }
}

#[test]
fn every_replica_works_at_once() {
    with_deadline(|| {
        let everyone = Barrier::new(3);
        let stream = doubler(3).par_stream([1., 2., 3.].map(|x| rows(&[x])), move |net, x| {
            everyone.wait();
            net.forward(x)
        });
        assert_eq!(
            Vec::from_iter(stream.flat_map(|y| values(&y.unwrap()))),
            [2., 4., 6.]
        );
    });
}

#[test]
fn a_slow_replica_gets_few_batches() {
    with_deadline(|| {
        let (others, count) = channel();
        let count = Mutex::new(Some(count));
        let stream = doubler(2).par_stream((0..16).map(|_| Rows(vec![()])), move |_, _| {
            // The first batch to run lasts until all have run but the one that waits behind it.
            let count = count.lock().unwrap().take();
            count.inspect(|count| assert_eq!(count.iter().take(14).count(), 14));
            let _ = others.send(());
        });
        assert_eq!(stream.filter(Result::is_ok).count(), 16);
    });
}

#[test]
fn an_endless_source_is_read_a_bounded_way_ahead_and_dropping_stops_the_work() {
    with_deadline(|| {
        let (model, read, ran) = (doubler(2), Cell::new(0), Arc::new(AtomicUsize::new(0)));
        let source = std::iter::repeat(rows(&[1.])).inspect(|_| read.set(read.get() + 1));
        let counter = ran.clone();
        let mut stream = model.par_stream(source, move |net, x| {
            counter.fetch_add(1, Relaxed);
            net.forward(x)
        });
        for taken in 0..100 {
            assert_values(&stream.next().unwrap().unwrap(), &[2.]);
            assert!(read.get() <= taken + 16);
        }
        drop(stream);
        // No thread has the closure any more.
        assert!(Arc::into_inner(ran).unwrap().into_inner() <= read.get());
        assert_values(&model.forward(rows(&[1., 2.])), &[2., 4.]);
    });
}

#[test]
fn a_batch_that_fails_gives_an_error_in_its_place() {
    let batches = [vec![1], vec![], vec![-1], vec![4, 5]].map(Rows);
    let mut stream = doubler(2).par_stream(batches, |_, numbers| {
        assert!(numbers[0] > 0, "a bad batch");
        numbers
    });
    assert_eq!(stream.next().unwrap().unwrap().0, [1]);
    assert_error(stream.next().unwrap(), &["empty"]);
    assert_error(stream.next().unwrap(), &["a bad batch"]);
    assert_eq!(stream.next().unwrap().unwrap().0, [4, 5]);
    assert!(stream.next().is_none());
}

#[test]
fn a_stream_inside_a_replica_is_refused() {
    let inner = doubler(1);
    let errors = doubler(1)
        .par_each(|_, _, _| Vec::from_iter(inner.par_stream([rows(&[1.])], Scale::forward)));
    assert!(matches!(errors.unwrap()[0][..], [Err(Error::NestedCall)]));
}

#[test]
fn a_training_model_streams_differentiable_outputs_one_at_a_time() {
    with_deadline(|| {
        let (model, read) = (wrap(Scale::new(2.0, &home()), 2), Cell::new(0.0));
        let source = (1..=20_u8)
            .map(|x| column(&[x.into(); 3]))
            .inspect(|_| read.set(read.get() + 1.0));
        for (y, x) in model.par_stream(source, Scale::forward).zip(1..) {
            assert_eq!(read.get(), f64::from(x));
            let grads = y.unwrap().sum().backward();
            assert_values(&model.w.grad(&grads).unwrap(), &[3.0 * f64::from(x)]);
        }
    });
}

#[test]
fn tracked_batches_are_read_one_at_a_time() {
    with_deadline(|| {
        let read = Cell::new(0);
        let source = (0..5)
            .map(|_| Tensor::<2>::ones([3, 1], &home()).require_grad())
            .inspect(|_| read.set(read.get() + 1));
        for (y, count) in doubler(2).par_stream(source, Scale::forward).zip(1..) {
            assert_eq!(read.get(), count);
            assert_values(&y.unwrap(), &[2.0; 3]);
        }
    });
}

#[test]
fn kept_values_pass_from_stream_to_stream() {
    let config = DataParallelConfig::new().with_micro_batch(2);
    let model = config.init(Scale::new(2.0, &flex()), mixed(2)).unwrap();
    let batches = (0..12_u8).map(|x| rows(&[x.into(); 3]));
    let kept = model.par_stream(batches, |net, x| Kept::new(net.forward(x)));
    let outputs = model.par_stream(kept.map(Result::unwrap), |net, kept| {
        net.forward(kept.into_inner())
    });
    let outputs = Vec::from_iter(outputs.map(|y| values(&y.unwrap())));
    assert_eq!(
        outputs,
        Vec::from_iter((0..12).map(|x| [4.0 * f64::from(x); 3]))
    );
}
