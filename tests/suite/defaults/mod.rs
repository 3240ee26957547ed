//! What could go wrong without a word, under the default options.

mod coupling;
#[cfg(feature = "train")]
mod learner;

use std::cell::{Cell, RefCell};

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNormConfig, DropoutConfig, LayerNormConfig, Linear};
use burn::optim::{AdamWConfig, SgdConfig};
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Expose, Forward, Loss, Shared, SyncBatchNorm, TrainerConfig,
};

use crate::common::process::with_deadline;
use crate::common::*;

const PAD: usize = 0;

#[test]
fn cross_entropy_takes_its_denominator_from_the_criterion() {
    let targets = Tensor::<1, Int>::from_ints([1, 2, 2, 1, 0, 2, 0, 0, 0], &home());
    let x = pattern([9, 4], 0, &home());
    for options in 0..8 {
        let criterion = CrossEntropyLossConfig::new()
            .with_pad_tokens((options & 1 > 0).then(|| vec![PAD]))
            .with_weights((options & 2 > 0).then(|| vec![1.0, 5.0, 0.2]))
            .with_smoothing((options & 4 > 0).then_some(0.2))
            .init(&home());
        let (model, bare) = (wrap(Mlp::new(&home()), 3), Mlp::new(&home()));
        let step = model.par_backward((x.clone(), targets.clone()), |net, (x, y)| {
            Loss::cross_entropy(&criterion, net.logits(x), y)
        });
        let (step, oracle) = (
            step.unwrap(),
            criterion.forward(bare.logits(x.clone()), targets.clone()),
        );
        assert_close(&step.loss, &oracle);
        assert_gradients(&model, &step.grads, &bare, oracle);
    }
}

#[test]
fn a_tracked_tensor_anywhere_in_shared_is_refused() {
    with_deadline(|| {
        let model = wrap(Scale::new(2.0, &home()), 2);
        let train = |penalty: Tensor<1>| {
            let input = (column(&[1., 2.]), Shared([penalty]));
            model.par_backward(input, |net, (x, Shared([penalty]))| {
                Loss::mean(net.forward(x).mean() + penalty)
            })
        };
        train(Tensor::ones([1], &home())).unwrap();
        assert_error(
            train(model.w.val().square()),
            &["tracked tensor from outside"],
        );
    });
}

#[test]
fn an_expert_that_only_padding_reaches_still_decays() {
    type Experts = (Scale, Scale);
    let experts = || (Scale::new(1.0, &home()), Scale::new(1.0, &home()));
    // Rows above 0 are real and go to the first expert. The sum of the real rows' outputs, and their number.
    let real = |(first, second): &Experts, x: Tensor<2>| {
        let is_real = x.clone().greater_elem(0.0).float();
        let count = is_real.clone().sum().into_scalar::<f32>() as usize;
        let mut y = first.forward(x.clone());
        if count < x.dims()[0] {
            y = y + second.forward(x) * (1.0_f32 - is_real.clone());
        }
        ((y * is_real).sum(), count)
    };
    let adamw = || AdamWConfig::new().with_weight_decay(10.0).init();
    for has_two_terms in [false, true] {
        let x = column(&[1., 2., -1., -1.]);
        let mut trainer = TrainerConfig::new()
            .init(wrap(experts(), 2), adamw())
            .unwrap();
        let update = trainer.step(RATE, x.clone(), |net, x| {
            match (real(net, x), has_two_terms) {
                ((sum, count), false) => Loss::mean_over(sum / count as f32, count),
                ((sum, count), true) => {
                    Loss::mean_over(sum / count.max(1) as f32, count)
                        + Loss::mean(net.0.w.val() * 0.0)
                }
            }
        });
        assert!(update.unwrap().applied);
        let mut bare = Bare::new(experts(), adamw());
        bare.step(|net| real(net, x).0 / 2.0);
        assert_values(&bare.net.1.w.val(), &[0.9]);
        assert_same_state(trainer.model(), &bare.net);
    }
}

#[test]
fn two_threads_train_through_par_run_with_heads_of_their_own() {
    with_deadline(|| {
        let (model, bare) = (wrap(Mlp::new(&home()), 2), Mlp::new(&home()));
        let x = pattern([6, 4], 0, &home());
        let train = |seed| {
            let head = linear(3, 2, seed, &home());
            let loss = || {
                head.forward(model.par_run(x.clone(), Mlp::logits).unwrap())
                    .square()
                    .mean()
            };
            (0..300).map(|_| gradients(&model, loss())).last().unwrap()
        };
        let (first, _) = std::thread::scope(|scope| {
            let (model, x) = (model.clone(), x.clone());
            let other = scope.spawn(move || {
                let head = linear(3, 2, 8, &home());
                (0..300).for_each(|_| {
                    drop(
                        head.forward(model.par_run(x.clone(), Mlp::logits).unwrap())
                            .mean()
                            .backward(),
                    )
                });
            });
            (train(7), other.join().unwrap())
        });
        let oracle = linear(3, 2, 7, &home())
            .forward(bare.logits(x))
            .square()
            .mean();
        assert_gradients(&model, &first, &bare, oracle);
    });
}

#[test]
fn a_write_to_a_cell_is_refused() {
    #[derive(Module, Debug)]
    struct Counting {
        scale: Scale,
        #[module(skip)]
        calls: Cell<u32>,
        #[module(skip)]
        seen: RefCell<Vec<usize>>,
    }
    let model = wrap(
        Counting {
            scale: Scale::new(1.0, &flex()),
            calls: Cell::new(3),
            seen: RefCell::default(),
        },
        2,
    );
    let x = || Tensor::<2>::ones([4, 1], &flex());
    assert_values(
        &model.par_run(x(), |net, x| x * net.calls.get()).unwrap(),
        &[3.0; 4],
    );
    assert_error(
        model.par_run(x(), |net, _| net.calls.set(4)),
        &["`calls`", "`Arc`"],
    );
    assert_error(
        model.par_run(x(), |net, _| net.seen.borrow_mut().push(1)),
        &["`seen`", "`Arc`"],
    );
}

#[cfg(target_os = "linux")]
#[test]
fn serving_inputs_from_an_autodiff_device_takes_flat_memory() {
    use crate::common::process::{alone, status};
    alone(&[], || {
        let deep = Vec::from_iter((0..8).map(|seed| linear(4, 4, seed, &home())));
        let (model, x) = (wrap(deep, 2).valid(), pattern([2, 4], 0, &home()));
        let serve = |requests| {
            for _ in 0..requests {
                let y = model.par_run(x.clone(), |net, x| {
                    net.iter().fold(x, |x, layer| layer.forward(x).tanh())
                });
                assert!(y.unwrap().is_autodiff());
            }
            status("VmRSS")
        };
        let (before, after) = (serve(100), serve(500));
        assert!(after < before + 2000, "{before} kB, and then {after}");
    });
}

#[test]
fn an_outside_tensor_with_sync_batch_norm_is_refused_at_once() {
    with_deadline(|| {
        let norm = SyncBatchNorm::from(BatchNormConfig::new(1).init(&home()));
        // The backward passes meet at the norm only if a weight comes before it.
        let model = DataParallel::new((Scale::new(1.0, &home()), norm), vec![flex(); 2]).unwrap();
        for outside in [model.1.gamma.val(), model.1.gamma.val() * 2.0] {
            let step = model.par_backward(column(&[1., 2., 3., 5.]), |net, x| {
                Loss::mean(net.1.forward(net.0.forward(x)).square().mean() * outside.clone())
            });
            assert_error(step, &["tracked tensor from outside"]);
        }
    });
}

#[test]
fn the_hundredth_skipped_update_in_a_row_is_an_error() {
    let mut trainer = TrainerConfig::new()
        .init(wrap(Scale::new(1.0, &home()), 2), SgdConfig::new().init())
        .unwrap();
    let mut step = |row| {
        trainer.step(RATE, column(&[row, 1.]), |net, x| {
            Loss::mean(net.forward(x).mean())
        })
    };
    for row in [[f32::NAN; 99].as_slice(), &[1.0], &[f32::NAN; 99]].concat() {
        assert_eq!(step(row).unwrap().applied, row == 1.0);
    }
    assert_error(step(f32::NAN), &["100 updates in a row", "not finite"]);
    assert!(step(1.0).unwrap().applied);
}

#[test]
fn loading_a_checkpoint_forgets_the_skipped_updates() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut trainer = TrainerConfig::new()
        .init(wrap(Scale::new(1.0, &home()), 2), SgdConfig::new().init())
        .unwrap();
    trainer.save(&file).unwrap();
    for _ in 0..2 {
        for _ in 0..60 {
            let update = trainer.step(RATE, column(&[f32::NAN, 1.]), |net, x| {
                Loss::mean(net.forward(x).mean())
            });
            assert!(!update.unwrap().applied);
        }
        trainer.load(&file).unwrap();
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    #[derive(Module, Debug, Expose)]
    struct Net {
        #[expose(nested)]
        dropout: nn::Dropout,
        #[expose(nested)]
        layer: nn::LayerNorm,
        #[expose(nested)]
        batch: nn::BatchNorm,
        pub gain: f32,
        pub limit: Option<f32>,
    }
    let mut net = Net {
        dropout: DropoutConfig::new(0.5).init(),
        layer: LayerNormConfig::new(1).init(&flex()),
        batch: BatchNormConfig::new(1).init(&flex()),
        gain: 1.0,
        limit: None,
    };
    let before = format!("{net:?}");
    let probabilities = ["1.5", "1", "-0.5", "NaN"].map(|text| ("dropout.prob", text));
    let others = [
        ("layer.epsilon", "-1"),
        ("batch.epsilon", "0"),
        ("batch.momentum", "2"),
        ("gain", "1e39"),
        ("limit", "-1e39"),
    ];
    for (path, text) in probabilities.into_iter().chain(others) {
        assert_error(net.parse_field(path, text), &[path, text, "give a"]);
    }
    assert_error(
        net.set_field("dropout.prob", 1.0_f64),
        &["dropout.prob", "below 1"],
    );
    assert_eq!(format!("{net:?}"), before);
    net.parse_field("gain", "inf").unwrap();
    net.parse_field("dropout.prob", "0").unwrap();
    assert_eq!((net.gain, net.dropout.prob), (f32::INFINITY, 0.0));
}
