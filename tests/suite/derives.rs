//! `#[derive(Scatter)]` and `#[derive(Gather)]`.
#![deny(clippy::pedantic, clippy::nursery, unused_qualifications)]
#![allow(clippy::wildcard_imports)]

use burn::nn::Relu;
use burn::prelude::*;
use burn_data_parallel::{Gather, Mean, Scatter, gather, scatter};

use crate::common::*;

#[derive(Clone, Debug, Scatter, Gather)]
struct Pixels<const D: usize>(
    Tensor<D>,
    #[scatter(rows)]
    #[gather(rows)]
    Vec<char>,
);

#[derive(Clone, Debug, Scatter)]
struct Batch<T>
where
    T: Clone,
{
    pixels: Pixels<2>,
    extra: Option<T>,
    #[scatter(dim = 1)]
    state: Vec<Tensor<2>>,
    #[scatter(shared)]
    table: Tensor<1>,
    #[scatter(clone)]
    source: std::path::PathBuf,
}

fn input(rows: usize) -> Batch<Tensor<1, Int>> {
    let (x, y) = batch(3, 0, &flex());
    Batch {
        pixels: Pixels(x, vec!['a', 'b', 'c']),
        extra: Some(y),
        state: vec![pattern([2, rows], 0, &flex())],
        table: pattern([7], 0, &flex()),
        source: "train".into(),
    }
}

#[test]
fn each_attribute_splits_its_field_in_its_own_way() {
    let shards = scatter(input(3), &mixed(2)).unwrap();
    let second = &shards[1].value;
    assert_eq!(
        (second.pixels.0.dims(), &second.pixels.1[..]),
        ([1, 4], &['c'][..])
    );
    assert_eq!(second.extra.as_ref().unwrap().dims(), [1]);
    assert_eq!(second.state[0].dims(), [2, 1]);
    assert_eq!(
        (second.table.dims(), second.table.device()),
        ([7], ndarray())
    );
    assert_eq!(second.source, input(3).source);

    let pixels = shards
        .into_iter()
        .map(|shard| shard.map(|batch| batch.pixels));
    let pixels = gather(pixels.collect(), &flex()).unwrap();
    assert_close(&pixels.0, &input(3).pixels.0);
    assert_eq!(pixels.1, ['a', 'b', 'c']);
}

#[derive(Debug, Gather)]
struct Output<T> {
    #[gather(pad)]
    padded: Tensor<3>,
    #[gather(dim = 1, pad)]
    turned: Tensor<2, Int>,
    #[gather(mean)]
    accuracy: f32,
    #[gather(sum)]
    count: usize,
    nested: T,
    nothing: Nothing,
}

#[derive(Debug, Scatter, Gather)]
struct Nothing;

/// The first shard is 5 steps long, and the second 2.
fn output<T>(x: &Tensor<2>, nested: impl Fn(usize) -> T) -> Output<T> {
    let steps = if x.device() == flex() { 5 } else { 2 };
    Output {
        padded: Tensor::ones([2, steps, 3], &x.device()),
        turned: Tensor::ones([steps, 2], &x.device()),
        accuracy: x.clone().mean().into_scalar(),
        count: steps,
        nested: nested(steps),
        nothing: Nothing,
    }
}

#[test]
fn each_attribute_joins_its_field_in_its_own_way() {
    let input = (column(&[1., 0., 0., 0.]), Nothing);
    let joined = wrap(Relu::new(), 2).par_run(input, |_, (x, _)| output(&x, |_| ()));
    let joined = joined.unwrap();
    assert_eq!(
        (joined.padded.dims(), joined.turned.dims()),
        ([4, 5, 3], [5, 4])
    );
    assert_values(
        &joined.padded.narrow(0, 3, 1).narrow(2, 0, 1),
        &[1., 1., 0., 0., 0.],
    );
    assert_values(&joined.turned.sum_dim(0), &[5., 5., 2., 2.]);
    assert_eq!((joined.accuracy, joined.count), (0.25, 7));
}

#[test]
fn errors_name_the_fields_path() {
    assert_error(
        scatter(input(2), &mixed(2)),
        &["`input.state.0`", "`input.pixels.0` has 3"],
    );
    let joined = wrap(Relu::new(), 2).par_run(column(&[0.; 4]), |_, x| {
        output(&x, |steps| {
            Pixels(Tensor::<3>::ones([2, steps, 3], &x.device()), vec!['a'; 2])
        })
    });
    assert_error(joined, &["`output.nested.0`", "shard 1", "dim 1"]);
}

#[derive(Scatter)]
#[scatter(weight = Self::total)]
struct Weighted(Tensor<2>);

impl Weighted {
    fn total(&self) -> Tensor<1> {
        self.0.clone().sum()
    }
}

#[derive(Scatter)]
struct Outer {
    inner: (Tensor<2>, Weighted),
}

#[test]
fn a_declared_weight_weights_means_even_from_inside_another_struct() {
    let mean = |weights: &[f32]| {
        let inner = (column(&[10., f32::NAN, 30.]), Weighted(column(weights)));
        wrap(Relu::new(), 3).par_run(Outer { inner }, |_, x| Mean(x.inner.0.mean()))
    };
    assert_values(&mean(&[3., 0., 1.]).unwrap(), &[15.]);
    assert_values(&mean(&[0., 0., 0.]).unwrap(), &[0.]);
    assert_error(mean(&[1., -1., 1.]), &["weight is -1"]);
}
