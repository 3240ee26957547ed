//! Losses of several terms, each with its own denominator.

use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Loss, Rows, SyncBatchNorm};

use crate::common::*;

/// The mean of the positive elements, which is NaN if there are none, and their number.
fn positive_mean(y: Tensor<2>, x: Tensor<2>) -> (Tensor<1>, usize) {
    let counted = x.greater_elem(0).float();
    let count = counted.clone().sum();
    (
        (y * counted).sum() / count.clone(),
        count.into_scalar::<f32>() as usize,
    )
}

#[test]
fn tokens_and_rows_each_have_their_own_denominator() {
    let tokens = Tensor::<2>::from_floats([[1., 1., 1.], [5., 0., 0.]], &home());
    let model = wrap(Scale::new(1.0, &home()), 2);
    let step = model.par_backward((tokens, column(&[0., 4.])), |net, (tokens, rows)| {
        let (by_token, count) = positive_mean(tokens.clone() * net.w.val().unsqueeze(), tokens);
        Loss::mean_over(by_token, count) + Loss::mean(rows.mean() * net.w.val())
    });
    let step = step.unwrap();
    assert_values(&step.loss, &[4.]);
    assert_values(&step.grads.get::<1>(model.w.id).unwrap(), &[4.]);
}

#[test]
fn a_regulariser_beside_a_sum_counts_once() {
    let model = wrap(Scale::new(1.0, &home()), 4);
    let step = model.par_backward(column(&[1., 2., 3., 4., 5.]), |net, x| {
        let both = Loss::sum(x.clone().sum() * net.w.val()) + Loss::mean(net.w.val() * 1.5);
        both.with_output(x)
    });
    let step = step.unwrap();
    assert_values(&step.loss, &[16.5]);
    assert_values(&step.grads.get::<1>(model.w.id).unwrap(), &[16.5]);
    assert_values(&step.output, &[1., 2., 3., 4., 5.]);
}

/// The first three rows have nothing for the first term to count.
fn sparse(rows: usize) -> Tensor<2> {
    pattern([rows, 3], 4, &home()).slice_fill(0..3, -1.0)
}

fn terms(logits: Tensor<2>, mask: Tensor<2>) -> ([Tensor<1>; 3], usize) {
    let (masked, count) = positive_mean(logits.clone().square(), mask);
    (
        [masked, logits.clone().sin().mean(), logits.sum() * 0.1],
        count,
    )
}

fn declared(([masked, mean, sum], count): ([Tensor<1>; 3], usize)) -> Loss {
    Loss::mean_over(masked, count) + Loss::mean(mean) + Loss::sum(sum)
}

fn added(([masked, mean, sum], _): ([Tensor<1>; 3], usize)) -> Tensor<1> {
    masked + mean + sum
}

#[test]
fn terms_are_exact_on_uneven_and_empty_shards_and_in_micro_batches() {
    let config = DataParallelConfig::new().with_report(true);
    for (config, warnings) in [(config.clone(), 0), (config.with_micro_batch(2), 1)] {
        let bare = Mlp::new(&home());
        let model = config.init(bare.clone(), mixed(3)).unwrap();
        let (x, mask) = (pattern([8, 4], 0, &home()), sparse(8));
        let step = model.par_backward((x.clone(), mask.clone()), |net, (x, mask)| {
            declared(terms(net.logits(x), mask))
        });
        let (step, oracle) = (step.unwrap(), added(terms(bare.logits(x), mask)));
        assert_close(&step.loss, &oracle);
        assert_gradients(&model, &step.grads, &bare, oracle);
        assert_eq!(model.take_report().unwrap().warnings.len(), warnings);
    }
}

#[test]
fn terms_are_exact_through_shared_statistics() {
    let (model, bare) = (
        wrap(Normed::<SyncBatchNorm>::new(&home()), 3),
        Normed::<SyncBatchNorm>::new(&home()),
    );
    let (x, mask) = (pattern([8, 4], 0, &home()), sparse(8));
    let step = model.par_backward((x.clone(), mask.clone()), |net, (x, mask)| {
        declared(terms(net.logits(x), mask))
    });
    assert_gradients(
        &model,
        &step.unwrap().grads,
        &bare,
        added(terms(bare.logits(x), mask)),
    );
}

#[test]
fn shards_that_return_other_terms_are_refused_and_nobody_waits() {
    let model = wrap(Scale::new(1.0, &home()), 2);
    let kinds: [fn(Tensor<1>) -> Loss; 4] = [
        |loss| Loss::mean_over(loss, 1),
        |loss| Loss::mean_over(loss.clone(), 1) + Loss::mean(loss),
        |loss| Loss::mean(loss.clone()) + Loss::mean(loss.clone()) + Loss::mean(loss),
        |loss| Loss::mean_over(loss.clone(), 1) + Loss::sum(loss),
    ];
    for pair in [[0, 1], [1, 0], [1, 2], [2, 0], [1, 3]] {
        let step = model.par_backward(Rows(pair.to_vec()), |net, kind| {
            kinds[kind[0]](net.w.val() * 2.0)
        });
        assert_error(step, &["return the same"]);
    }
}

#[test]
fn a_term_whose_kind_varies_is_exact_or_in_micro_batches_refused() {
    let loss = |net: &Scale, x: Tensor<2>| {
        let mean = x.clone().mean() * net.w.val();
        let count = usize::from(values(&x)[0] > 0.0);
        Loss::mean(mean.clone())
            + if count > 0 {
                Loss::mean(mean)
            } else {
                Loss::mean_over(mean, 0)
            }
    };
    let (model, x) = (wrap(Scale::new(1.0, &home()), 2), column(&[4., -2.]));
    let step = model.par_backward(x.clone(), loss).unwrap();
    assert_values(&step.grads.get::<1>(model.w.id).unwrap(), &[1. + 4.]);
    let model = DataParallelConfig::new()
        .with_micro_batch(1)
        .init(model.into_inner(), mixed(1));
    assert_error(
        model.unwrap().par_backward(x, loss),
        &["return the same kind"],
    );
}
