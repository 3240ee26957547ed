//! Bad input gets an error with its cause and cure, and the model goes on as it was.

use std::collections::HashMap;

use burn::nn::BatchNorm;
use burn::prelude::*;
use burn_data_parallel::{
    Along, DataParallel, Error, Gather, Join, Loss, Measure, Rows, Scatter, Shared, Split, Sum,
    Workers, gather, parallel_apply, replicate, scatter,
};

use crate::common::process::with_deadline;
use crate::common::*;

type Model = DataParallel<Normed<BatchNorm>>;

/// Checks that `call` fails with `words`, changes nothing, and lets the next call work.
#[track_caller]
fn fails<T: std::fmt::Debug>(call: impl Fn(&Model) -> Result<T, Error>, words: &[&str]) -> Error {
    let model = wrap_sharded(Normed::<BatchNorm>::new(&home()), 2);
    let before = state(&model);
    let error = assert_error(call(&model), words);
    assert_eq!(state(&model), before);
    let step = model.par_backward(batch(4, 0, &home()), |net, b| Loss::mean(net.loss(b)));
    assert_eq!(step.unwrap().grads.len(), 10);
    error
}

fn x(rows: usize) -> Tensor<2> {
    batch(rows, 0, &home()).0
}

/// A call whose replicas move their running statistics and then return `output(rows)`.
fn returning<O: Gather>(
    output: impl Fn(Tensor<2>, usize) -> O + Sync,
) -> impl Fn(&Model) -> Result<O, Error> {
    move |model| model.par_run(x(5), |net, x| output(net.logits(x.clone()), x.dims()[0]))
}

#[test]
fn device_lists_must_be_neither_empty_nor_endless() {
    assert_error(DataParallel::new(Mlp::new(&home()), []), &["no devices"]);
    let endless = DataParallel::new(Mlp::new(&home()), std::iter::repeat(flex()));
    assert_error(endless, &["more than 1024"]);
    assert_error(scatter(x(2), &[]), &["no devices"]);
    assert_error(replicate(&Mlp::new(&home()), &[]), &["no devices"]);

    let mut model = wrap(Mlp::new(&home()), 2);
    assert_error(model.set_devices([]), &["no devices"]);
    assert_error(model.set_devices(mixed(1025)), &["more than 1024"]);
    assert_eq!(model.replica_devices(), mixed(2));
}

#[test]
fn the_most_replicas_allowed_do_run() {
    let model = wrap(Scale::new(2.0, &flex()), 1024);
    let x = pattern([1024, 1], 0, &flex());
    assert_close(&model.forward(x.clone()), &(x * 2.0));
}

#[test]
fn a_module_on_two_devices_has_no_home() {
    let split = (Scale::new(1.0, &flex()), Scale::new(1.0, &ndarray()));
    assert_error(
        DataParallel::new(split, mixed(2)),
        &["Flex", "NdArray", "`fork`"],
    );
}

#[test]
fn inputs_that_cannot_be_split() {
    let empty = Tensor::<2>::zeros([0, 4], &home());
    fails(|m| m.par_run(empty.clone(), |_, _| ()), &["empty", "skip"]);
    fails(
        |m| m.par_run(Shared(x(2)), |_, _| ()),
        &["nothing in it has rows"],
    );
    fails(
        |m| m.par_run((x(5), vec![x(1)]), |_, _| ()),
        &["`input.1.0`", "has 1 rows", "`input.0` has 5", "`Shared`"],
    );
    fails(
        |m| m.par_run((x(4), Rows(vec![1])), |_, _| ()),
        &["1 rows", "has 4"],
    );
    fails(
        |m| m.par_run(Along::<2, _>(x(4)), |_, _| ()),
        &["dim 2", "[4, 4]"],
    );
}

#[test]
fn a_tracked_input_would_lose_its_gradient() {
    let tracked = || x(4).require_grad();
    let words = ["tracked", "`par_run`"];
    fails(
        |m| m.par_backward(tracked(), |n, x| Loss::sum(n.logits(x).sum())),
        &words,
    );
    let input = || (x(4), Shared(Some(tracked())));
    fails(
        |m| m.par_backward(input(), |n, (x, _)| Loss::sum(n.logits(x).sum())),
        &words,
    );
    let input = || (x(4), Shared(tracked().unsqueeze::<7>()));
    fails(
        |m| m.par_backward(input(), |n, (x, _)| Loss::sum(n.logits(x).sum())),
        &words,
    );
}

#[test]
fn outputs_that_cannot_be_joined() {
    let ragged = |y: Tensor<2>, rows| y.narrow(1, 0, rows);
    fails(
        returning(ragged),
        &["shard 1", "dim 1", "[2, 2]", "[3, 3]", "pad"],
    );
    fails(returning(|y, _| y.mean()), &["`Mean`", "`Sum`"]);
    fails(
        returning(|y, rows| (rows > 2).then_some(y)),
        &["`Some`", "`None`"],
    );
    fails(returning(|y, rows| vec![y; rows]), &["2 items", "`Rows`"]);
    fails(
        returning(|y, rows| HashMap::from([(rows, y)])),
        &["key 3", "shard 1"],
    );
    fails(
        returning(|y, _| Along::<2, _>(y)),
        &["dim 2", "out of range"],
    );
    fails(returning(|y, _| Sum(y)), &["[2, 3]", "[3, 3]"]);
    fails(
        returning(|_, _| ((), Rows(vec![0]))),
        &["`output.1`", "1 elements"],
    );
    fails(returning(|_, _| Sum(200_u8)), &["overflows u8"]);
    let types = [burn::tensor::DType::F32, burn::tensor::DType::F64];
    fails(
        returning(|y, rows| y.cast(types[rows % 2])),
        &["F32", "F64"],
    );
}

#[test]
fn a_panic_names_the_lowest_failed_replica() {
    with_deadline(|| {
        let one = returning(|_, rows| assert_ne!(rows, 2, "bad shard"));
        let error = fails(one, &["replica 1", "NdArray", "bad shard"]);
        assert_eq!(error.device(), Some(&ndarray()));

        let all = |m: &Model| m.par_backward(x(4), |_, _| -> Loss { panic!("all of us") });
        let error = fails(all, &["Flex", "all of us"]);
        assert!(matches!(error, Error::Replica { index: 0, .. }));

        let in_loss =
            |m: &Model| m.par_backward_gathered(x(4), |n, x| n.logits(x), |_, _| panic!("no"));
        fails(in_loss, &["gather", "no"]);
    });
}

#[test]
#[should_panic(expected = "the batch is empty")]
fn forward_panics_with_the_error() {
    let _ = wrap(Scale::new(1.0, &flex()), 2).forward(Tensor::zeros([0, 1], &flex()));
}

/// Panics, or makes too few shards.
#[derive(Debug)]
struct Faulty(bool);

impl Scatter for Faulty {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.rows(4)
    }

    fn scatter(self, _: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        assert!(!self.0, "my scatter");
        Ok(vec![self])
    }
}

impl Gather for Faulty {
    fn gather(_: Vec<Self>, _: &mut Join<'_>) -> Result<Self, Error> {
        panic!("my gather")
    }
}

#[test]
fn faults_in_hand_written_impls_are_errors() {
    with_deadline(|| {
        fails(
            |m| m.par_run(Faulty(true), |_, _| ()),
            &["scatter stage", "my scatter"],
        );
        fails(
            |m| m.par_run(Faulty(false), |_, _| ()),
            &["Faulty", "1 values for 2 shards"],
        );
        fails(
            returning(|_, _| Faulty(true)),
            &["gather stage", "my gather"],
        );
    });
}

#[test]
fn a_parallel_call_from_inside_a_replica_is_refused() {
    with_deadline(|| {
        let (model, other) = (wrap(Mlp::new(&flex()), 2), wrap(Mlp::new(&flex()), 2));
        let nested = model.par_each(|_, _, _| {
            [&model, &other].map(|inner| inner.par_run(x(2), Mlp::logits).unwrap_err())
        });
        let errors: Vec<_> = nested.unwrap().into_iter().flatten().collect();
        assert!(matches!(
            errors[..],
            [Error::NestedCall, _, _, Error::NestedCall]
        ));
        assert_eq!(model.par_run(x(2), Mlp::logits).unwrap().dims(), [2, 3]);
    });
}

#[test]
fn the_primitives_check_that_their_arguments_belong_together() {
    let replicas = replicate(&Mlp::new(&flex()), &mixed(1)).unwrap();
    let (workers, shards) = (
        Workers::new(mixed(2)).unwrap(),
        scatter(x(2), &mixed(2)).unwrap(),
    );
    let output = parallel_apply(&workers, replicas, shards, Mlp::logits);
    assert_error(output, &["2 shards for 1 replicas"]);
    assert_error(gather::<Tensor<1>>(vec![], &flex()), &["empty"]);
}
