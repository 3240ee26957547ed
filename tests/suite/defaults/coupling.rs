//! Batch norm and running state, which tie a batch's rows together.

use burn::module::RunningState;
use burn::nn::BatchNorm;
use burn_data_parallel::{Kept, Reduce, Rows, all_reduce};

use super::*;

fn reporting<M: burn_data_parallel::NotWrapped>(net: M, replicas: usize) -> DataParallel<M> {
    DataParallelConfig::new()
        .with_report(true)
        .init(net, mixed(replicas))
        .unwrap()
}

/// How many replicas have had rows since the last call of this, and the warnings.
fn spread(model: &DataParallel<impl Module>) -> (usize, String) {
    let report = model.take_report().unwrap();
    (
        report
            .replicas
            .iter()
            .filter(|replica| replica.rows > 0)
            .count(),
        report.warnings.concat(),
    )
}

#[track_caller]
fn assert_ran_whole(model: &DataParallel<impl Module>, words: [&str; 2]) {
    let (replicas, warning) = spread(model);
    let mut words = words.into_iter().chain(["with_shard_statistics(true)"]);
    assert!(
        replicas == 1 && words.all(|word| warning.contains(word)),
        "{replicas} {warning}"
    );
}

#[test]
fn plain_batch_norm_trains_whole_and_is_otherwise_split() {
    let net = || Normed::<BatchNorm>::new(&home());
    let (mut model, bare, data) = (reporting(net(), 4), net(), batch(32, 0, &home()));
    let step = model
        .par_backward(data.clone(), |net, batch| Loss::mean(net.loss(batch)))
        .unwrap();
    assert_gradients(&model, &step.grads, &bare, bare.loss(data.clone()));
    assert_close(
        &model
            .par_run(data.0.clone(), |net, x| net.logits(x))
            .unwrap(),
        &bare.logits(data.0.clone()),
    );
    assert_same_state(&model, &bare);
    assert_ran_whole(&model, ["`norms.0`", "`SyncBatchNorm`"]);

    model
        .valid()
        .par_run(data.0.clone(), |net, x| net.logits(x))
        .unwrap();
    assert_eq!(spread(&model), (4, String::new()));
    model.norms = model.norms.clone().freeze();
    model
        .par_backward(data, |net, batch| Loss::mean(net.loss(batch)))
        .unwrap();
    assert_eq!(spread(&model), (4, String::new()));
}

#[test]
fn so_does_one_in_a_shared_model_or_in_a_skipped_field() {
    let (generator, critic) = (
        || linear(4, 4, 0, &home()),
        || Normed::<BatchNorm>::new(&home()),
    );
    let (model, bare, x) = (
        reporting(generator(), 4),
        generator(),
        pattern([32, 4], 0, &home()),
    );
    let loss =
        |net: &Linear, x, critic: &Normed<BatchNorm>| critic.logits(net.forward(x)).square().mean();
    let step = model.par_backward((x.clone(), Shared(critic())), |net, (x, critic)| {
        Loss::mean(loss(net, x, &critic))
    });
    assert_gradients(
        &model,
        &step.unwrap().grads,
        &bare,
        loss(&bare, x.clone(), &critic()),
    );
    assert_ran_whole(&model, ["`norms.0` of a `Shared` model", "`SyncBatchNorm`"]);

    #[derive(Module, Debug)]
    struct Hiding {
        layer: Linear,
        #[module(skip)]
        norm: BatchNorm,
    }
    let model = reporting(
        Hiding {
            layer: generator(),
            norm: BatchNormConfig::new(4).init(&home()),
        },
        2,
    );
    model
        .par_run(x, |net, x| net.norm.forward(net.layer.forward(x)))
        .unwrap();
    assert_ran_whole(&model, ["skipped field", "`SyncBatchNorm`"]);
}

#[derive(Module, Debug)]
struct Extremes {
    scale: Scale,
    least: RunningState<Tensor<1>>,
    most: RunningState<Tensor<1>>,
    rows: RunningState<Tensor<1>>,
}

impl Extremes {
    fn new() -> Self {
        let [least, most, rows] = [(); 3].map(|()| RunningState::new(Tensor::zeros([1], &home())));
        Self {
            scale: Scale::new(1.0, &home()),
            least,
            most,
            rows,
        }
    }

    fn count(&self, rows: Tensor<1>) {
        self.rows.update(self.rows.value_sync() + rows);
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.least
            .update(self.least.value_sync().min_pair(x.clone().min()));
        self.most
            .update(self.most.value_sync().max_pair(x.clone().max()));
        self.count(x.ones_like().sum());
        self.scale.forward(x)
    }

    fn values(&self) -> [f32; 3] {
        [&self.least, &self.most, &self.rows].map(|state| state.value().into_scalar())
    }
}

fn rows() -> Tensor<2> {
    column(&[-8., 1., -2., 9.])
}

#[test]
fn state_that_a_call_changes_by_its_own_rows_is_exact_on_every_path() {
    let mean = |net: &Extremes, x| Loss::mean(net.forward(x).mean());
    type Path<'a> = &'a dyn Fn(&DataParallel<Extremes>);
    let paths: [Path<'_>; _] = [
        &|model| drop(model.par_run(rows(), Extremes::forward).unwrap()),
        &|model| {
            drop(
                model
                    .par_run((rows(), Rows(vec![(); 4])), |net, (x, _)| net.forward(x))
                    .unwrap(),
            )
        },
        &|model| drop(model.par_backward(rows(), mean).unwrap()),
        &|model| {
            drop(
                model
                    .par_backward_gathered(rows(), Extremes::forward, |_, y| y.mean())
                    .unwrap(),
            )
        },
        &|model| {
            let mut trainer = TrainerConfig::new()
                .init(model.clone(), SgdConfig::new().init())
                .unwrap();
            trainer.step(RATE, rows(), mean).unwrap();
        },
    ];
    for path in paths {
        let model = reporting(Extremes::new(), 2);
        for count in [4.0, 8.0] {
            path(&model);
            assert_eq!(model.values(), [-8.0, 9.0, count]);
        }
        assert_ran_whole(&model, ["`least`", "`all_reduce`"]);
    }
}

#[test]
fn state_that_is_read_or_comes_from_all_reduce_stays_split() {
    let model = reporting(Extremes::new(), 2);
    model
        .par_run(rows(), |net, x| x + net.most.value().unsqueeze())
        .unwrap();
    assert_eq!(spread(&model), (2, String::new()));
    let count =
        |net: &Extremes, x: Tensor<2>| net.count(all_reduce(x.ones_like().sum(), Reduce::Sum));
    model.par_run(rows(), count).unwrap();
    assert_eq!(
        (spread(&model), model.values()),
        ((2, String::new()), [0.0, 0.0, 4.0])
    );

    // One `all_reduce` does not vouch for other state.
    let in_part = |net: &Extremes, x: Tensor<2>| {
        net.most.update(x.clone().max());
        count(net, x);
    };
    model.par_run(rows(), in_part).unwrap();
    assert_eq!(model.values(), [0.0, 9.0, 8.0]);
    assert_ran_whole(&model, ["`most`", "`all_reduce`"]);
}

#[test]
fn what_cannot_run_whole_is_refused_with_the_same_cures() {
    let pieces = DataParallelConfig::new().with_micro_batch(2);
    let model = pieces.init(Extremes::new(), [flex()]).unwrap();
    assert_error(
        model.par_run(rows(), Extremes::forward),
        &["`least`", "`all_reduce`", "with_shard_statistics(true)"],
    );
    assert_eq!(model.values(), [0.0; 3]);
    let model = pieces
        .init(Normed::<BatchNorm>::new(&home()), [flex()])
        .unwrap();
    assert_error(
        model.par_run(pattern([4, 4], 0, &home()), |net, x| net.logits(x)),
        &["`norms.0`", "SyncBatchNorm"],
    );

    let model = wrap(Extremes::new(), 2);
    let kept = model.par_run(rows(), |_, x| Kept::new(x)).unwrap();
    assert_error(
        model.par_run(kept, |net, x| net.forward(x.into_inner())),
        &["`least`", "`Kept`"],
    );
}

#[test]
fn a_change_to_state_that_is_in_two_fields_names_both() {
    for replicas in [1, 2] {
        let net = Extremes::new();
        let model = wrap(
            Extremes {
                rows: net.least.clone(),
                ..net
            },
            replicas,
        );
        model
            .par_run(rows(), |net, x| x + net.rows.value().unsqueeze())
            .unwrap();
        assert_error(
            model.par_run(rows(), |net, x| net.count(x.ones_like().mean())),
            &["`least` and `rows`", "one field"],
        );
    }
}
