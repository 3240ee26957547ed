//! `Kept`.

use burn_data_parallel::{DataParallelConfig, Gather, Kept, Loss, Rows, Samples, Scatter};

use super::*;

type History = Kept<Tensor<2>>;

#[derive(Scatter, Gather)]
struct Decoding {
    x: Tensor<2>,
    history: Option<History>,
}

/// Adds a column to each row's history, and gives a number that depends on all of it.
fn decode(net: &Scale, Decoding { x, history }: Decoding) -> Decoding {
    let past = history.map(Kept::into_inner);
    let all = Tensor::cat(past.into_iter().chain([net.forward(x)]).collect(), 1);
    Decoding {
        x: all.clone().mean_dim(1).sin(),
        history: Some(Kept::new(all)),
    }
}

fn start(x: &[f32]) -> Decoding {
    let (x, history) = (rows(x), None);
    Decoding { x, history }
}

fn keep(model: &DataParallel<Scale>, size: usize) -> History {
    model
        .par_run(rows(&vec![1.; size]), |_, x| Kept::new(x))
        .unwrap()
}

#[test]
fn many_threads_decode_at_once_and_get_the_bare_answer() {
    with_deadline(|| {
        for config in [
            DataParallelConfig::new(),
            DataParallelConfig::new().with_micro_batch(2),
        ] {
            let config = config.with_adaptive_shares(true);
            let model = config.init(Scale::new(2.0, &flex()), mixed(3)).unwrap();
            std::thread::scope(|scope| {
                for size in [1, 1, 1, 2, 3, 11] {
                    let (model, x) = (&model, Vec::from_iter((0..size).map(|x| x as f32 + 0.3)));
                    scope.spawn(move || {
                        let (mut ours, mut bare) = (start(&x), start(&x));
                        for _ in 0..12 {
                            (ours, bare) =
                                (model.par_run(ours, decode).unwrap(), decode(model, bare));
                            assert_close(&ours.x, &bare.x);
                        }
                    });
                }
            });
        }
    });
}

#[test]
fn a_value_returns_to_its_replica_even_when_another_is_first() {
    with_deadline(|| {
        let (model, (gate, arrivals, latch)) = (doubler(2), Gate::new());
        let kept = std::thread::scope(|scope| {
            scope.spawn(|| model.par_run(rows(&[1.]), |_, _| gate.pass()).unwrap());
            arrivals.recv().unwrap();
            let kept = model.par_run(rows(&[1.]), |_, _| Kept::new(replica()));
            drop(latch);
            kept.unwrap()
        });
        let names = model.par_run(kept, |_, kept| Rows(vec![[kept.into_inner(), replica()]]));
        assert_eq!(names.unwrap()[0], ["replica-1"; 2]);
    });
}

#[test]
fn the_bytes_per_step_do_not_grow() {
    let config = DataParallelConfig::new().with_report(true);
    let model = config.init(Scale::new(2.0, &flex()), mixed(2)).unwrap();
    let mut state = start(&[1., 2., 3., 4.]);
    for _ in 0..20 {
        state = model.par_run(state, decode).unwrap();
        // Two rows go out and come back.
        assert_eq!(model.take_report().unwrap().traffic[1].batch_bytes, 16);
    }
}

#[test]
fn dropping_it_frees_every_replicas_value() {
    let (model, value) = (doubler(3), Arc::new(()));
    let kept = model.par_run(rows(&[1.; 3]), |_, _| Kept::new(value.clone()));
    assert_eq!(Arc::strong_count(&value), 4);
    drop(kept);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn it_carries_state_from_one_training_step_to_the_next() {
    let model = wrap(Scale::new(2.0, &home()), 2);
    let first = model.par_backward(column(&[1., 2., 3.]), |net, x| {
        let y = net.forward(x);
        Loss::sum(y.clone().sum()).with_output(Kept::new(y.detach()))
    });
    let second = model.par_backward(first.unwrap().output, |net, y| {
        Loss::sum(net.forward(y.into_inner()).sum())
    });
    assert_values(&second.unwrap().grads.get::<1>(model.w.id).unwrap(), &[12.]);
}

#[test]
fn one_that_does_not_fit_is_refused() {
    let mut model = doubler(2);
    let kept = keep(&model, 4);
    let with_rows = |model: &DataParallel<Scale>, size| {
        model.par_run((rows(&vec![1.; size]), kept.clone()), |_, (x, _)| x)
    };
    assert_error(
        with_rows(&model, 3),
        &["`input.1`", "kept for 4 rows", "has 3"],
    );
    assert_error(with_rows(&doubler(2), 4), &["`input.1`", "another model"]);
    assert_error(
        model.par_run((kept.clone(), keep(&model, 3)), |_, _| ()),
        &["other rows or replicas"],
    );
    assert_error(
        model.par_run((rows(&[1.]), Kept::new(1)), |_, _| ()),
        &["outside a closure", "`None`"],
    );
    assert_error(
        model.par_run(rows(&[1.]), |_, _| kept.clone()),
        &["by capture"],
    );
    assert_error(
        model.par_run(rows(&[1.]), |_, x| Samples(vec![Kept::new(x)])),
        &["`Samples`"],
    );
    assert_error(model.par_verify(kept.clone(), |_, _| ()), &["`par_verify`"]);
    model
        .par_verify(rows(&[1., 2.]), |_, x| (x.clone(), Kept::new(x)))
        .unwrap();

    assert!(with_rows(&model.valid(), 4).is_ok());
    model.set_devices(mixed(2)).unwrap();
    assert_error(with_rows(&model, 4), &["devices have changed"]);
}

#[test]
#[should_panic(expected = "open it inside the closure")]
fn the_handle_cannot_be_opened_at_home() {
    keep(&doubler(1), 1).into_inner();
}
