//! `par_verify` on seeded mistakes and on their right versions, in full and in half precision.

use burn::module::{ModuleMapper, Param, RunningState};
use burn::nn::{BatchNorm, DropoutConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{
    Along, DataParallel, Loss, Mean, NotWrapped, Reduce, Samples, Sum, SyncBatchNorm, all_reduce,
};

use crate::common::*;

struct Cast(DType);

impl ModuleMapper for Cast {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            old.clone()
                .cast(self.0)
                .detach()
                .set_require_grad(old.is_require_grad())
        })
    }
}

/// Runs `check` on the module in each type, with a batch of that type.
fn in_each_type<M: NotWrapped>(build: impl Fn() -> M, check: impl Fn(&DataParallel<M>, Tensor<2>)) {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        // ndarray has no half precision.
        let devices = if dtype == DType::F32 {
            mixed(3)
        } else {
            vec![flex(); 3]
        };
        let model = shard_statistics()
            .init(build().map(&mut Cast(dtype)), devices)
            .unwrap();
        let (before, watch) = (state(&model), model.watch());
        let drift = Tensor::<1, Int>::arange(0..8, &home())
            .float()
            .unsqueeze_dim(1)
            * 0.2;
        check(&model, (pattern([8, 4], 0, &home()) + drift).cast(dtype));
        assert!(state(&model) == before && state(&watch.snapshot().model) == before);
    }
}

#[test]
fn batch_norm_is_named_and_sync_batch_norm_passes() {
    in_each_type(
        || Normed::<BatchNorm>::new(&home()),
        |model, x| {
            let verdict = model.par_verify_backward(x.clone(), |net, x| {
                Loss::mean(net.logits(x.clone()).sub(x.narrow(1, 0, 3)).square().mean())
            });
            assert_error(
                verdict,
                &["is off by", "the BatchNorm `norms.0`", "`SyncBatchNorm`"],
            );
            assert_error(
                model.par_verify(x.clone(), |net, x| net.logits(x)),
                &["`output`", "BatchNorm"],
            );
            model
                .valid()
                .par_verify(x.without_autodiff(), |net, x| net.logits(x))
                .unwrap();
        },
    );
    in_each_type(
        || Normed::<SyncBatchNorm>::new(&home()),
        |model, x| {
            let verdict = model.par_verify_backward(x, |net, x| {
                let logits = net.logits(x);
                Loss::mean(logits.clone().square().mean()).with_output(logits)
            });
            verdict.unwrap();
        },
    );
}

#[test]
fn a_sum_declared_as_a_mean_is_named_and_so_is_the_reverse() {
    in_each_type(
        || Mlp::new(&home()),
        |model, x| {
            let sum = |net: &Mlp, x| net.logits(x).square().sum();
            let l2 = |net: &Mlp| net.head.weight.val().square().sum() * 4.0;
            let verdict = model.par_verify_backward(x.clone(), |net, x| Loss::mean(sum(net, x)));
            assert_error(verdict, &["`loss`", "a sum declared as a mean"]);
            let verdict = model.par_verify_backward(x.clone(), |net, x| {
                Loss::sum(sum(net, x)) + Loss::sum(l2(net))
            });
            assert_error(verdict, &["`loss`", "declared as a sum"]);
            model
                .par_verify_backward(x.clone(), |net, x| {
                    Loss::sum(sum(net, x)) + Loss::mean(l2(net))
                })
                .unwrap();

            let number = |net: &Mlp, x| sum(net, x).into_scalar::<f32>();
            let verdict = model.par_verify(x.clone(), |net, x| (x.clone(), Mean(number(net, x))));
            assert_error(verdict, &["`output.1`", "a sum declared as a mean"]);
            model.par_verify(x, |net, x| Sum(number(net, x))).unwrap();
        },
    );
}

#[test]
fn a_wrong_batch_axis_is_named_with_both_shapes() {
    in_each_type(
        || Mlp::new(&home()),
        |model, x| {
            let x = x.narrow(0, 0, 6);
            let time_major = |net: &Mlp, x| net.logits(x).unsqueeze_dim::<3>(0).repeat_dim(0, 5);
            let words = [
                "`output`",
                "[15, 2, 3]",
                "[5, 6, 3]",
                "batch axis",
                "`Along`",
            ];
            assert_error(model.par_verify(x.clone(), time_major), &words);
            model
                .par_verify(x, |net, x| Along::<1, _>(time_major(net, x)))
                .unwrap();
        },
    );

    let model = wrap(1.0_f32, 2);
    let images: Vec<_> = (1..=4)
        .map(|side| pattern([3, side, side], 0, &flex()))
        .collect();
    let brightness =
        |images: Vec<Tensor<3>>| Tensor::cat(images.into_iter().map(Tensor::mean).collect(), 0);
    let verdict = model.par_verify(images.clone(), |_, images| brightness(images));
    assert_error(verdict, &["`output`", "[8]", "[4]", "`Samples`"]);
    model
        .par_verify(Samples(images), |_, images| brightness(images.0))
        .unwrap();
}

#[test]
fn rows_that_depend_on_each_other_are_named() {
    in_each_type(
        || Mlp::new(&home()),
        |model, x| {
            let verdict = model.par_verify_backward(x.clone(), |net, x| {
                Loss::mean(net.logits(x).var_bias(0).mean())
            });
            assert_error(
                verdict,
                &[
                    "`loss`",
                    "rows depend on each other",
                    "`par_backward_gathered`",
                ],
            );
            // The loss is the same, and only its gradient shows it.
            let verdict = model.par_verify_backward(x, |net, x| {
                let y = net.logits(x.clone()) * x.mean_dim(0).narrow(1, 0, 3);
                Loss::mean((y.clone() - y.detach()).mean())
            });
            assert_error(verdict, &["`gradient of ", "rows depend on each other"]);
        },
    );
}

#[test]
fn randomness_is_told_apart() {
    in_each_type(
        || (linear(4, 64, 0, &home()), DropoutConfig::new(0.5).init()),
        |model, x| {
            let verdict = model.par_verify(x.clone(), |net, x| net.1.forward(net.0.forward(x)));
            assert_error(verdict, &["`output`", "randomness"]);
            model
                .valid()
                .par_verify(x.without_autodiff(), |net, x| {
                    net.1.forward(net.0.forward(x))
                })
                .unwrap();
        },
    );
}

#[test]
fn state_that_needs_all_reduce_is_named() {
    in_each_type(
        || vec![RunningState::new(Tensor::<1>::zeros([1], &home()))],
        |model, x| {
            let verdict = model.par_verify(x.clone(), |net, x| net[0].update(x.sum()));
            assert_error(verdict, &["`state of 0`", "`all_reduce`"]);
            model
                .par_verify(x, |net, x| net[0].update(all_reduce(x.sum(), Reduce::Sum)))
                .unwrap();
        },
    );
}

#[test]
fn a_wrong_gradient_is_seen_however_small_and_a_zero_is_no_alarm() {
    let model = wrap((Mlp::new(&home()), Scale::new(1.0, &home())), 2);
    let verdict = model.par_verify_backward(batch(6, 0, &home()), |(net, scale), (x, y)| {
        Loss::mean(net.loss((x.clone(), y)) + x.sum() * scale.w.val() * 1e-9)
    });
    assert_error(verdict, &["`gradient of 1.w`"]);

    // This mean is zero in theory, and rounding noise in each run.
    let model = wrap(Normed::<SyncBatchNorm>::new(&home()), 3);
    let mean = |net: &Normed<SyncBatchNorm>, x| {
        Mean(net.norms[0].forward(net.layers[0].forward(x)).mean_dim(0))
    };
    model.par_verify(pattern([7, 4], 0, &home()), mean).unwrap();
}
