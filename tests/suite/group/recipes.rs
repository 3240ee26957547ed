//! What real training recipes do in a group, and their usual mistakes.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::optim::{LambConfig, MuonConfig, SgdConfig};
use burn::tensor::DType;
use burn_data_parallel::{Reduce, ShardedTrainer, Sum, all_reduce};

use super::*;
use crate::common::optimizers::{Matrix, two_rows};
use crate::common::process::{child, is_child};

programs!(
    a_forgotten_group_is_refused_with_both_cures,
    all_reduce_spans_the_processes_in_evaluation,
    a_plain_batch_norm_is_refused_when_the_trainer_is_made,
    optimizers_that_need_whole_tensors_are_told_apart,
    settings_are_compared_inside_containers,
    a_backward_pass_inside_the_closure_adds_nothing_to_sharded_weights,
    visitors_and_mappers_see_the_values_of_sharded_weights,
    sharded_gradients_whose_sum_overflows_skip_the_update,
);

fn a_forgotten_group_is_refused_with_both_cures(_: &ProcessGroup) {
    let cures = ["`with_group(&group)`", "`ProcessGroup::alone()`"];
    assert_error(DataParallel::new(Net::new(), [flex()]), &cures);
    // A model that only serves needs no group, until it trains.
    let served = DataParallel::new(Net::new().valid(), [flex()]).unwrap();
    let step = served
        .train()
        .par_backward(batch(2, 0, &home()), Net::mean_loss);
    assert_error(step, &cures);

    let alone = ProcessGroup::alone();
    let config = DataParallelConfig::new().with_group(&alone);
    let model = config.init(Net::new(), [flex()]).unwrap();
    model
        .par_backward(batch(2, 0, &home()), Net::mean_loss)
        .unwrap();

    #[cfg(feature = "train")]
    {
        use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
        struct Count;
        impl Batcher<u8, usize> for Count {
            fn batch(&self, rows: Vec<u8>, _: &Device) -> usize {
                rows.len()
            }
        }
        let config = burn_data_parallel::LoaderConfig::new(2);
        let rows = || InMemDataset::new(vec![0; 4]);
        assert_error(config.init(rows(), Count, &flex()), &cures);
        config
            .with_group(&alone)
            .init(rows(), Count, &flex())
            .unwrap();
    }
}

fn all_reduce_spans_the_processes_in_evaluation(group: &ProcessGroup) {
    let model = join(group, Scale::new(1.0, &home()));
    let trainer = TrainerConfig::new().init(model, adamw()).unwrap();
    // The first batch has the rows 1 and 10, and the second the row 4.
    let own = [&[1.0, 4.0][..], &[10.0], &[]][group.rank()];
    let found = trainer.evaluate(own.iter().map(|row| column(&[*row])), |_, x| {
        let largest = all_reduce(x.clone().max(), Reduce::Max);
        Loss::mean(x.mean() / largest)
    });
    assert_within(&[found.unwrap().loss], &[(0.1 + 1.0 + 1.0) / 3.0], 1e-6);
}

fn a_plain_batch_norm_is_refused_when_the_trainer_is_made(group: &ProcessGroup) {
    let model = join(group, Normed::<burn::nn::BatchNorm>::new(&home()));
    let cures = [
        "`norms.0`",
        "`SyncBatchNorm`",
        "`with_shard_statistics(true)`",
    ];
    assert_error(TrainerConfig::new().init(model, adamw()), &cures);
}

fn optimizers_that_need_whole_tensors_are_told_apart(group: &ProcessGroup) {
    let optimizer = match group.rank() {
        1 => MuonConfig::new().init(),
        _ => LambConfig::new().init(),
    };
    let model = join(group, Matrix::new(DType::F32));
    let mut trainer = TrainerConfig::new().init(model, optimizer).unwrap();
    let update = trainer.step(RATE, two_rows(), Matrix::mean_loss);
    assert_blames(update, None, &["an optimizer for `weight`", "rank 1"]);
}

fn settings_are_compared_inside_containers(group: &ProcessGroup) {
    #[derive(Module, Debug)]
    struct Settings {
        layer: Scale,
        #[module(skip)]
        dropout: Option<f64>,
        #[module(skip)]
        weights: Vec<(usize, f32)>,
        #[module(skip)]
        note: String,
    }
    let wrap = |dropout, weight| {
        let settings = Settings {
            layer: Scale::new(1.0, &home()),
            dropout: Some(dropout),
            weights: vec![(group.rank(), 1.0), (1, weight)],
            note: format!("at {}.5 seconds", group.rank()),
        };
        config(group).init(settings, [flex()])
    };
    let own = [0.1, 0.1, 0.2][group.rank()];
    assert_blames(wrap(own, 0.5), None, &["`dropout: 0.1`", "`dropout: 0.2`"]);
    assert_blames(
        wrap(0.5, own as f32),
        None,
        &["`weights: 0.1`", "`weights: 0.2`"],
    );
    wrap(0.5, 0.5).unwrap();
}

fn sharded<M: NotWrapped>(group: &ProcessGroup, net: M) -> ShardedTrainer<M> {
    let sgd = SgdConfig::new().init();
    TrainerConfig::new()
        .init_sharded(net, group, &home(), sgd)
        .unwrap()
}

fn a_backward_pass_inside_the_closure_adds_nothing_to_sharded_weights(group: &ProcessGroup) {
    let adversarial = |net: &Matrix, x: Tensor<1>| {
        let x = x.detach().require_grad();
        let slope = x.grad(&net.loss(x.clone()).backward()).unwrap();
        net.loss(x.detach().set_require_grad(false) + 0.1 * values(&slope.sign())[0])
    };
    let mut trainer = sharded(group, Matrix::new(DType::F32));
    let update = trainer.step(RATE, two_rows(), |net, x| Loss::mean(adversarial(net, x)));
    let mut bare = Bare::new(Matrix::new(DType::F32), SgdConfig::new().init());
    let [_, norm] = bare.step(|net| adversarial(net, two_rows()));
    assert_within(&[update.unwrap().grad_norm], &[norm], TOLERANCE);
    assert_same_state(&trainer.into_model().unwrap(), &bare.net);
}

fn visitors_and_mappers_see_the_values_of_sharded_weights(group: &ProcessGroup) {
    struct Squares(Tensor<1>);
    impl ModuleVisitor for Squares {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.is_require_grad() || !param.is_autodiff() {
                self.0 = self.0.clone() + param.val().square().mean();
            }
        }
    }
    struct Prune;
    impl ModuleMapper for Prune {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| weight.clone().mask_fill(weight.abs().lower_elem(0.1), 0.0))
        }
    }
    let with_squares = |net: &Net, batch| {
        let mut squares = Squares(net.loss(batch));
        net.visit(&mut squares);
        squares.0
    };
    let losses: [fn(&Net, Batch) -> Tensor<1>; 3] = [
        with_squares,
        |net, batch| net.clone().map(&mut Prune).loss(batch),
        |net, batch| net.clone().materialize().loss(batch),
    ];
    for loss in losses {
        let mut trainer = sharded(group, Net::new());
        let mut bare = Bare::new(Net::new(), SgdConfig::new().init());
        for seed in 0..2 {
            // The first process has no rows, and so cannot see for itself what the closure does.
            let (all, own) = deal(&[0, 5, 3], group.rank(), seed);
            let update = trainer.step_over(RATE, own, |net, batch| Loss::mean(loss(net, batch)));
            let (update, expected) = (update.unwrap(), bare.step(|net| loss(net, all)));
            assert_within(&[update.loss, update.grad_norm], &expected, TOLERANCE);
        }
        assert_same_state(&trainer.into_model().unwrap(), &bare.net);
    }

    let plain = || batch(3, 0, &flex());
    let expected = values(&with_squares(&Net::new().valid(), plain()));
    let evaluate = |trainer: &ShardedTrainer<Net>| {
        let found = trainer.evaluate([plain()], |net, batch| Loss::mean(with_squares(net, batch)));
        found.map(|found| assert_within(&[found.loss], &expected, TOLERANCE))
    };
    evaluate(&sharded(group, Net::new())).unwrap();
    let once = TrainerConfig::new().with_gather_once(true);
    evaluate(&super::sharded::shard(group, once, Net::new())).unwrap();
    let found =
        sharded(group, Net::new()).infer([plain()], |net, batch| Sum(with_squares(net, batch)));
    assert_values(&found.unwrap()[0].0, &expected);

    let mut trainer = sharded(group, Net::new());
    // A teacher in validation mode, and a weight that is only looked at, need no whole weights.
    let update = trainer.step(RATE, rows(group, 0).1, |net, (x, y)| {
        let teacher = net.valid().logits(x.clone().inner()).mean();
        let size = net.expert.weight.val().detach().mean();
        Loss::mean(net.loss((x, y)) + size + values(&teacher)[0])
    });
    assert!(update.unwrap().applied);
}

/// A process prints each warning once, so this test needs a process to itself.
#[test]
fn materialize_warns_that_it_gathers_sharded_weights_unless_that_was_asked_for() {
    const BETWEEN: &str = "now without `with_gather_once`";
    fn step(group: &ProcessGroup, gathers_once: bool) {
        let config = TrainerConfig::new().with_gather_once(gathers_once);
        let mut trainer = super::sharded::shard(group, config, Net::new());
        let loss = |net: &Net, batch| net.clone().materialize().mean_loss(batch);
        trainer.step(RATE, rows(group, 0).1, loss).unwrap();
    }
    if is_child() {
        on_threads(SIZE, |group| step(group, true));
        eprintln!("{BETWEEN}");
        return on_threads(SIZE, |group| step(group, false));
    }
    let output = child(std::thread::current().name().unwrap())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}");
    let (asked, unasked) = printed.split_once(BETWEEN).unwrap();
    let warnings = |text: &str| text.matches("gathers the whole model").count();
    assert_eq!([warnings(asked), warnings(unasked)], [0, 1], "{printed}");
}

fn sharded_gradients_whose_sum_overflows_skip_the_update(group: &ProcessGroup) {
    let mut trainer = sharded(group, Matrix::new(DType::F32));
    let update = trainer.step(RATE, two_rows(), |net, _| {
        let weight = net.weight.val();
        Loss::sum((weight.clone() - weight.detach()).sum() * 2e38)
    });
    assert!(!update.unwrap().applied);
    assert_same_state(&trainer.into_model().unwrap(), &Matrix::new(DType::F32));
}
