//! Fine-tuning with sharded weights: LoRA, freezing, an average, sampling, and a new head.

use std::path::Path;
use std::time::Duration;

use burn::module::{Lora, ModuleMapper, Param, ParamGroup};
use burn::tensor::FloatDType;
use burn_data_parallel::{Exchange, NamedTensors};

use super::*;

programs!(
    verify_passes_a_sound_step_and_finds_a_wrong_loss,
    processes_sample_for_as_long_as_each_needs,
);

/// The adapters' scale is no power of two, and `first` is a small weight.
fn lora() -> Lora {
    let adapted = ParamGroup::from_any_predicates(vec!["first", "expert", "middle"]);
    Lora::new(3, 4.0).set_param_group(adapted)
}

fn in_folder(size: usize, program: fn(&ProcessGroup, &Path)) {
    let folder = tempfile::tempdir().unwrap();
    on_threads(size, move |group| program(group, folder.path()));
}

#[track_caller]
fn step_beside(group: &ProcessGroup, trainer: &mut ShardedTrainer<Net>, bare: &mut Bare<Net>) {
    let (all, own) = rows(group, trainer.steps() as usize);
    let update = trainer.step(RATE, own, Net::mean_loss).unwrap();
    let expected = bare.step(|net| net.loss(all));
    assert_within(&[update.loss, update.grad_norm], &expected, TOLERANCE);
}

#[track_caller]
fn assert_same_weights(actual: Net, oracle: &Net) {
    assert_same_state(&actual.unfreeze(), &oracle.clone().unfreeze());
}

#[test]
fn lora_trains_and_exports_as_on_the_bare_module_whenever_it_is_applied() {
    in_folder(SIZE, |group, folder| {
        let (start, export) = (folder.join("start.bpk"), folder.join("tuned"));
        let before = shard(group, TrainerConfig::new(), net().apply_lora(lora()));
        let mut after = shard(group, TrainerConfig::new(), net());
        after.apply_lora(lora()).unwrap();
        for mut trainer in [before, after] {
            trainer.save(&start).unwrap();
            let mut bare = Bare::new(net().apply_lora(lora()).load_file(&start), adamw());
            (0..3).for_each(|_| step_beside(group, &mut trainer, &mut bare));
            // The base of an adapter can train too.
            trainer.unfreeze_group(ParamGroup::from_predicate("middle"));
            bare.net = bare
                .net
                .unfreeze_group(ParamGroup::from_predicate("middle"));
            (0..2).for_each(|_| step_beside(group, &mut trainer, &mut bare));

            trainer.export_pytorch(&export).unwrap();
            let expected = bare.net.export_pytorch().unwrap();
            assert_named_within(&NamedTensors::load(&export).unwrap(), &expected, TOLERANCE);
            assert_same_weights(trainer.into_model().unwrap(), &bare.net);
        }
    });
}

struct ToHalf;

impl ModuleMapper for ToHalf {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.init_mapper(|weight| weight.cast(DType::BF16))
    }
}

#[test]
fn a_frozen_base_stays_in_bf16_under_adapters_in_f32() {
    let lora = || Lora::new(2, 4.0).set_dtype(FloatDType::F32);
    let net = Language::lazy()
        .no_grad()
        .map(&mut ToHalf)
        .apply_lora(lora());
    // Under these adapters each matrix is f32 already, so only the vectors have to be widened.
    let wide = Language::lazy().apply_lora(lora());
    let mut wide = wide.unfreeze();
    wide.set_parameters(&state(&net.clone().unfreeze()))
        .unwrap();
    let wide = wide
        .no_grad()
        .unfreeze_group(ParamGroup::from_predicate("lora"));
    for (dtype, tolerance) in [(FloatDType::F32, TOLERANCE), (FloatDType::BF16, 0.05)] {
        let mut bare = Bare::new(wide.clone(), adamw());
        let expected = [(); 3].map(|()| bare.step(|net| net.loss(tokens(None))));
        ProcessGroup::threads(SIZE, |group| {
            let config = TrainerConfig::new().with_compute_dtype(dtype);
            let mut trainer = shard(&group, config, net.clone());
            for expected in expected {
                let own = tokens(Some(group.rank()));
                let update = trainer
                    .step(RATE, own, |net, x| Loss::mean(net.loss(x)))
                    .unwrap();
                assert_within(&[update.loss, update.grad_norm], &expected, tolerance);
            }
            trainer.unfreeze_group(ParamGroup::from_predicate("again"));
            let refused = trainer.step(RATE, tokens(None), |net, x| Loss::mean(net.loss(x)));
            assert_error(refused, &["`again.weight`", "BF16", "freeze it"]);
            let found = state(&trainer.into_model().unwrap().unfreeze());
            assert_eq!(found["embedding.weight"].dtype(), DType::BF16);
        });
    }
}

#[test]
fn a_checkpoint_without_the_frozen_base_resumes_on_that_base_alone() {
    in_folder(2, |group, folder| {
        let (start, path) = (folder.join("start.bpk"), folder.join("run.bpk"));
        let config = TrainerConfig::new().with_save_frozen(false);
        let start_on = |net: Net| shard(group, config.clone(), net.apply_lora(lora()));
        shard(group, TrainerConfig::new(), net().apply_lora(lora()))
            .save(&start)
            .unwrap();
        let first = || net().apply_lora(lora()).load_file(&start);
        let mut trainer = shard(group, config.clone(), first());
        let mut bare = Bare::new(first(), adamw());
        step_beside(group, &mut trainer, &mut bare);
        trainer.save(&path).unwrap();
        let size = |path: &Path| path.metadata().unwrap().len();
        assert!(size(&path) < size(&start) / 3, "{}", size(&path));

        // A weight that has trained is saved, even if it is frozen again.
        let unused = || ParamGroup::from_predicate("frozen");
        trainer.unfreeze_group(unused());
        bare.net = bare.net.unfreeze_group(unused());
        step_beside(group, &mut trainer, &mut bare);
        trainer.freeze_group(unused());
        bare.net = bare.net.freeze_group(unused());
        trainer.save(&path).unwrap();

        let mut middle = net().middle;
        middle.weight = linear(WIDTH, WIDTH, 9, &home()).weight;
        let refused = start_on(Net { middle, ..net() }).load(&path);
        assert_error(refused, &["`middle.weight`", "`import_pytorch`"]);
        for _ in 0..2 {
            trainer = start_on(net());
            trainer.load(&path).unwrap();
            step_beside(group, &mut trainer, &mut bare);
            trainer.save(&path).unwrap();
        }
        assert_same_weights(trainer.into_model().unwrap(), &bare.net);
    });
}

#[test]
fn the_average_follows_through_freezing_and_passes_between_both_trainers() {
    // One of four processes has no part of a weight.
    in_folder(4, |group, folder| {
        let (path, config) = (folder.join("run.bpk"), TrainerConfig::new().with_ema(0.6));
        let mut trainer = shard(group, config.clone(), net());
        let mut bare = Bare::new(net(), adamw());
        let all = |net: &Net| state(&net.clone().unfreeze());
        let mut average = all(&bare.net);
        let middle = || ParamGroup::from_predicate("middle");
        for round in 0..6 {
            if round == 2 {
                trainer.freeze_group(middle());
                bare.net = bare.net.freeze_group(middle());
            } else if round == 4 {
                trainer.save(&path).unwrap();
                let mut whole = config.init(join(group, net()), adamw()).unwrap();
                whole.load(&path).and_then(|()| whole.save(&path)).unwrap();
                assert_named_within(&all(&whole.ema().unwrap()), &average, TOLERANCE);
                trainer = shard(group, config.clone(), net().freeze_group(middle()));
                trainer.load(&path).unwrap();
                trainer.unfreeze_group(middle());
                bare.net = bare.net.unfreeze_group(middle());
            }
            let (rows, own) = deal(&[4, 1, 7, 2], group.rank(), round);
            trainer.step_over(RATE, own, Net::mean_loss).unwrap();
            bare.step(|net| net.loss(rows));
            let weights = all(&bare.net);
            let fold = |(name, old): (&String, &TensorData)| {
                let pairs = old.iter::<f64>().zip(weights[name].iter::<f64>());
                let new = pairs.map(|(old, new)| 0.6 * old + 0.4 * new).collect();
                (name.clone(), TensorData::new(new, old.shape().clone()))
            };
            average = average.iter().map(fold).collect();
            let found = trainer.ema().unwrap().unwrap().into_model().unwrap();
            assert_named_within(&all(&found), &average, TOLERANCE);
        }
        assert_same_weights(trainer.into_model().unwrap(), &bare.net);
    });
}

fn verify_passes_a_sound_step_and_finds_a_wrong_loss(group: &ProcessGroup) {
    let (mut trainer, own) = (shard(group, TrainerConfig::new(), net()), rows(group, 0).1);
    trainer.verify(own.clone(), Net::mean_loss).unwrap();
    let wrong = trainer.verify(own, |net, batch| Loss::sum(net.loss(batch)));
    assert_error(wrong, &["loss", "Loss::mean"]);
    step_beside(group, &mut trainer, &mut Bare::new(net(), adamw()));
}

fn processes_sample_for_as_long_as_each_needs(group: &ProcessGroup) {
    let trainer = shard(group, TrainerConfig::new(), net());
    let sample = |net: &Net, x: Tensor<2>| {
        let next = |x: Tensor<2>, _| net.logits(x).narrow(1, 0, 4).tanh();
        (0..1 + 2 * group.rank()).fold(x, next)
    };
    let prompts = Vec::from_iter((0..group.rank()).map(|seed| pattern([2, 4], seed, &flex())));
    let found = trainer.infer(prompts.clone(), sample).unwrap();
    assert_eq!(found.len(), prompts.len());
    for (found, prompt) in found.iter().zip(prompts) {
        assert_close(found, &sample(&net().valid(), prompt));
    }
}

#[test]
fn the_bits_do_not_depend_on_which_process_is_slow() {
    let train = |slow: usize| {
        ProcessGroup::threads(SIZE, |group| {
            let mut trainer = shard(&group, TrainerConfig::new(), net());
            for seed in 0..3 {
                let batches =
                    (0..=group.rank()).map(|at| batch(3, seed + 5 * at + group.rank(), &home()));
                let loss = |net: &Net, batch| {
                    std::thread::sleep(Duration::from_millis(u64::from(group.rank() == slow) * 20));
                    net.mean_loss(batch)
                };
                trainer.step_over(RATE, batches, loss).unwrap();
            }
            state(&trainer.into_model().unwrap())
        })
    };
    assert!(train(0) == train(2));
}

#[test]
fn a_process_that_stalls_is_named_after_the_timeout() {
    on_threads(2, |group| {
        let config = TrainerConfig::new().with_timeout(Duration::from_secs(3));
        assert_error(
            config.init(join(group, net()), adamw()),
            &["`DataParallelConfig`"],
        );
        let mut trainer = shard(group, config, Net::new());
        let stalled = trainer.step(RATE, rows(group, 0).1, |net, batch| {
            std::thread::sleep(Duration::from_secs(7 * group.rank() as u64));
            net.mean_loss(batch)
        });
        assert_blames(stalled, Some(1), &["timeout"]);
    });
}

#[test]
fn a_file_is_renamed_on_its_way_in_and_out_and_a_head_is_left_out() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    let theirs = Net::normed().export_pytorch().unwrap();
    let theirs = theirs.rename(|name| format!("backbone.{name}")).unwrap();
    theirs.save(file("in")).unwrap();
    ProcessGroup::threads(2, |group| {
        let middle = linear(WIDTH, WIDTH, 9, &home());
        let mut trainer = shard(&group, TrainerConfig::new(), Net { middle, ..net() });
        let unmatched = trainer.import_pytorch_with(file("in"), |name| {
            Some(name.replace("backbone.first", "first"))
        });
        assert_error(
            unmatched,
            &[
                "only 2 of",
                "`backbone.expert.bias`",
                "nearest known name is `expert.bias`",
            ],
        );
        let short = |name: &str| name.strip_prefix("backbone.").map(str::to_owned);
        assert_error(
            trainer.import_pytorch_with(file("in"), short),
            &["`frozen.weight`", "shape", "leave it out"],
        );
        assert_error(
            trainer.import_pytorch_with(file("in"), |_| Some("x".into())),
            &["both become `x`"],
        );

        let is_new = |name: &String| name.starts_with("frozen") || name.starts_with("unused");
        let imported =
            trainer.import_pytorch_with(file("in"), |name| short(name).filter(|it| !is_new(it)));
        assert!(imported.unwrap().missing.iter().all(is_new));
        let rename = |name: &str| (!name.starts_with("unused")).then(|| format!("model.{name}"));
        trainer
            .export_pytorch_with(file("out"), Some(FloatDType::BF16), rename)
            .unwrap();
    });
    let expected = net().export_pytorch().unwrap();
    let kept = expected
        .iter()
        .filter(|(name, _)| !name.starts_with("unused"));
    let half = |(name, data): (&String, &TensorData)| {
        (
            format!("model.{name}"),
            data.clone().convert_dtype(DType::BF16),
        )
    };
    assert!(NamedTensors::load(file("out")).unwrap() == kept.map(half).collect());
}

#[test]
fn an_export_that_would_overflow_its_type_is_refused() {
    in_folder(1, |group, folder| {
        let weight = Param::from_tensor(Tensor::<2>::full([64, 64], 1e6, &home()));
        let trainer = shard(group, TrainerConfig::new(), Linear { weight, bias: None });
        let refused =
            trainer.export_pytorch_with(folder.join("out"), Some(FloatDType::F16), |it| {
                Some(it.into())
            });
        assert_error(refused, &["`weight`", "too large", "bf16"]);
        assert!(!folder.join("out").exists());
    });
}

#[test]
fn a_mapper_in_the_closure_sees_real_weights_in_inference_and_evaluation() {
    struct Halve;
    impl ModuleMapper for Halve {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| weight * 0.5)
        }
    }
    let halved = |net: &Net, batch| net.clone().map(&mut Halve).loss(batch);
    let as_loss = |net: &Net, batch| Loss::mean(halved(net, batch));
    ProcessGroup::threads(2, |group| {
        let (all, own) = rows(&group, 0);
        let start = || shard(&group, TrainerConfig::new(), Net::new());
        let as_output = |net: &Net, batch| burn_data_parallel::Mean(halved(net, batch));
        let inferred = start().infer([all.clone()], as_output).unwrap();
        let expected = values(&halved(&Net::new(), all.clone()));
        assert_within(&values(&inferred[0].0), &expected, TOLERANCE);

        let found = start().evaluate([own.clone()], as_loss).unwrap();
        assert_within(&[found.loss], &expected, TOLERANCE);

        // Only the main process has a second batch, and only that batch runs the mapper.
        let batches = [(all.clone(), None), (all.clone(), Some(()))];
        let batches = batches.into_iter().take(1 + usize::from(group.is_main()));
        let found = start().evaluate(batches, |net, (batch, maps)| match maps {
            Some(()) => as_loss(net, batch),
            None => Loss::mean(net.loss(batch)),
        });
        let plain = values(&Net::new().loss(all))[0];
        let mean = (2.0 * plain + expected[0]) / 3.0;
        assert_within(&[found.unwrap().loss], &[mean], TOLERANCE);

        let trainer = start();
        let with_rows = || {
            let names = burn_data_parallel::Rows(vec![(); own.0.dims()[0]]);
            trainer.evaluate([(own.clone(), names)], |net, (batch, _)| {
                as_loss(net, batch)
            })
        };
        assert_error(with_rows(), &["`Rows`", "again"]);
        assert_within(&[with_rows().unwrap().loss], &expected, TOLERANCE);
    });
}
