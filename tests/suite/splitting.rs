//! How inputs split and outputs join.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::nn::{LstmState, Relu};
use burn::prelude::*;
use burn_data_parallel::{
    Along, DataParallel, Mean, Rows, Shared, Sum, Workers, gather, parallel_apply, replicate,
    scatter,
};

use crate::common::*;

fn two() -> DataParallel<Relu> {
    wrap(Relu::new(), 2)
}

fn rows(count: usize) -> Tensor<2> {
    pattern([count, 2], 0, &flex())
}

#[test]
fn shards_are_balanced_and_on_their_devices() {
    for (total, sizes) in [(5, [2, 1, 1, 1]), (9, [3, 2, 2, 2]), (10, [3, 3, 2, 2])] {
        let shards = scatter(rows(total), &mixed(4)).unwrap();
        assert!(shards.iter().map(|shard| shard.value.dims()[0]).eq(sizes));
        assert!(shards.iter().map(|shard| shard.value.device()).eq(mixed(4)));
    }
}

#[test]
fn one_row_makes_one_call() {
    let calls = AtomicUsize::new(0);
    let output = two().par_run((rows(1), Shared(2.0_f32)), |_, (x, factor)| {
        calls.fetch_add(1, Ordering::Relaxed);
        x * *factor
    });
    assert_close(&output.unwrap(), &(rows(1) * 2.0));
    assert_eq!(calls.into_inner(), 1);
}

#[test]
fn lengths_follow_their_rows() {
    let tokens = Tensor::<2, Int>::from_data([[1, 2, 3], [4, 5, 0]], &flex());
    let shards = scatter((tokens, Rows::from_iter([3, 2])), &mixed(2)).unwrap();
    assert!(shards.iter().map(|s| s.value.1.to_vec()).eq([[3], [2]]));
    let (_, lengths) = gather(shards, &flex()).unwrap();
    assert_eq!(lengths, Rows(vec![3, 2]));
    assert!(lengths.into_iter().eq([3, 2]));
}

#[test]
fn a_state_can_have_its_batch_on_another_dim() {
    let (x, state) = (
        pattern([4, 5, 3], 0, &flex()),
        pattern([2, 4, 6], 1, &flex()),
    );
    let input = (
        x,
        Along::<1, _>(state.clone()),
        LstmState::new(state.clone(), state.clone()),
    );
    let output = two().par_run(input, |_, (x, along, lstm)| {
        assert_eq!((x.dims(), along.dims()), ([2, 5, 3], [2, 2, 6]));
        assert_eq!(lstm.hidden.dims(), [2, 2, 6]);
        (along, lstm)
    });
    let (along, lstm) = output.unwrap();
    assert_close(&along, &state);
    assert_close(&lstm.cell, &state);
}

#[test]
fn containers_are_walked() {
    let mask = rows(3).greater_elem(0.0);
    let input = (
        (),
        [rows(3), rows(3) * 2.0],
        (Some(mask.clone()), None::<Tensor<1>>),
        vec![rows(3).int()],
        BTreeMap::from([(1, rows(3))]),
        HashMap::from([("a", rows(3)), ("b", -rows(3))]),
    );
    let output = two().par_run(input, |_, input| {
        assert!(input.1[1].dims()[0] < 3 && input.5["b"].dims()[0] < 3);
        input
    });
    let ((), array, (some, none), list, tree, hash) = output.unwrap();
    assert_close(&array[1], &(rows(3) * 2.0));
    assert_close(&some.unwrap(), &mask);
    assert!(none.is_none());
    assert_close(&list[0], &rows(3).int());
    assert_close(&tree[&1], &rows(3));
    assert_close(&hash["b"], &-rows(3));
}

#[test]
fn a_shared_tensor_arrives_whole_on_each_device() {
    let output = two().par_run((rows(4), Shared(rows(2))), |_, (x, m)| x.matmul(m.0));
    assert_close(&output.unwrap(), &rows(4).matmul(rows(2)));
}

#[test]
fn flattened_logits_join_like_any_tensor() {
    let x = pattern([3, 4, 5], 0, &flex());
    let output = two().par_run(x.clone(), |_, x| x.flatten::<2>(0, 1));
    assert_close(&output.unwrap(), &x.flatten(0, 1));
}

#[test]
fn sums_add_up_and_means_are_weighted_by_rows() {
    let output = two().par_run(column(&[1., 0., 0., 0., 0.]), |_, hits| {
        let number = Mean(hits.clone().mean().into_scalar::<f64>());
        let sums = (
            Sum(hits.dims()[0]),
            Sum(hits.clone().int().sum()),
            Sum(0.5_f32),
        );
        (
            Mean(hits.clone().mean()),
            number,
            Sum((hits + 1.0).sum()),
            sums,
        )
    });
    let (mean, number, sum, (count, int_sum, halves)) = output.unwrap();
    assert_values(&mean, &[0.2]);
    assert_within(&[*number], &[0.2], TOLERANCE);
    assert_values(&sum, &[6.]);
    assert_values(&int_sum, &[1.]);
    assert_eq!((*count, *halves), (5, 1.0));
}

#[test]
fn int_outputs_join_although_back_ends_differ_in_their_int_type() {
    let output = two().par_run(rows(5), |_, x| x.argmax(1)).unwrap();
    assert_close(&output, &rows(5).argmax(1));
}

#[test]
fn the_primitives_compose_into_a_differentiable_call() {
    let (net, bare, (x, y)) = (Mlp::new(&home()), Mlp::new(&home()), batch(7, 0, &home()));
    let (devices, workers) = (mixed(3), Workers::new(mixed(3)).unwrap());
    let replicas = replicate(&net, &devices).unwrap();
    assert!(replicas.iter().flat_map(Mlp::devices).eq(mixed(3)));

    let shards = scatter(x.clone(), &devices).unwrap();
    let outputs = parallel_apply(&workers, replicas, shards, Mlp::logits).unwrap();
    let loss = cross_entropy(gather(outputs, &flex()).unwrap(), y.clone());
    assert_gradients(&net, &gradients(&net, loss), &bare, bare.loss((x, y)));
}
