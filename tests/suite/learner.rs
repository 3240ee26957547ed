//! Wrapped and bare models through burn's `Learner`.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::nn::{BatchNorm, EmbeddingConfig, Lstm, LstmConfig, LstmState};
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::checkpoint::KeepLastNCheckpoints;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{AccuracyMetric, Adaptor, LossInput, LossMetric};
use burn::train::*;
use burn_data_parallel::{Forward, Scatter, SyncBatchNorm};

use crate::common::*;

/// Makes a batch from its number of rows and a seed.
struct Make<B>(fn(usize, usize, &Device) -> B);

impl<B> Batcher<usize, B> for Make<B> {
    fn batch(&self, rows: Vec<usize>, device: &Device) -> B {
        self.0(rows.len(), rows[0], device)
    }
}

/// 19 rows in batches of 7, so that shards are uneven and so is the last batch.
fn loader<B: Send + Sync + Clone + Debug + 'static>(make: Make<B>) -> Arc<dyn DataLoader<B>> {
    let builder = DataLoaderBuilder::new(make)
        .batch_size(7)
        .set_device(flex());
    builder.build(InMemDataset::new((0..19).collect()))
}

fn fit<M, B>(
    model: M,
    make: fn(usize, usize, &Device) -> B,
    folder: Option<&Path>,
    configure: impl FnOnce(SupervisedTraining<M>) -> SupervisedTraining<M>,
) -> M
where
    M: LearnerModel + TrainStep<Input = B> + InferenceStep<Input = B>,
    B: Send + Sync + Clone + Debug + 'static,
    <M as TrainStep>::Output: Adaptor<LossInput>,
    <M as InferenceStep>::Output: Adaptor<LossInput>,
{
    let scratch = tempfile::tempdir().unwrap();
    let folder = folder.unwrap_or(scratch.path());
    let training = SupervisedTraining::new(folder, loader(Make(make)), loader(Make(make)))
        .metric_train_numeric(LossMetric::new())
        .metric_valid_numeric(LossMetric::new())
        .with_application_logger(None)
        .num_epochs(2);
    let result = configure(training).launch(Learner::new(model, AdamConfig::new().init(), 0.01));
    assert!(result.error.is_none(), "{:?}", result.error);
    result.model
}

/// Both steps, from a method `run` that returns an output with a loss.
macro_rules! steps {
    ($Model:ty, $Input:ty, $Output:ty, $run:expr $(, $optimize:item)?) => {
        impl TrainStep for $Model {
            type Input = $Input;
            type Output = $Output;

            fn step(&self, batch: $Input) -> TrainOutput<$Output> {
                let output = InferenceStep::step(self, batch);
                TrainOutput::new(self, output.loss.backward(), output)
            }

            $($optimize)?
        }

        impl InferenceStep for $Model {
            type Input = $Input;
            type Output = $Output;

            fn step(&self, batch: $Input) -> $Output {
                let run: fn(&Self, $Input) -> $Output = $run;
                run(self, batch)
            }
        }
    };
}

type Labelled = (Tensor<2>, Tensor<1, Int>);

fn classify(logits: Tensor<2>, classes: Tensor<1, Int>) -> ClassificationOutput {
    ClassificationOutput::new(
        cross_entropy(logits.clone(), classes.clone()),
        logits,
        classes,
    )
}

steps! { Mlp, Labelled, ClassificationOutput, |net, (x, y)| classify(net.logits(x), y) }
steps! { Normed<BatchNorm>, Labelled, ClassificationOutput, |net, (x, y)| classify(net.logits(x), y) }
steps! { Normed<SyncBatchNorm>, Labelled, ClassificationOutput, |net, (x, y)| classify(net.logits(x), y) }

#[test]
fn a_classifier_ends_at_the_bare_weights_and_logs_the_same_metrics() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let model = wrap(Mlp::new(&home()), 3);
    let watch = model.watch();
    let model = fit(model, batch, Some(ours.path()), |t| {
        t.metrics((AccuracyMetric::new(),))
    });
    let bare = fit(Mlp::new(&home()), batch, Some(theirs.path()), |t| {
        t.metrics((AccuracyMetric::new(),))
    });
    assert_same_state(&model, &bare);
    assert_eq!(watch.snapshot().step, 6);
    assert_eq!(state(&watch.snapshot().model), state(&model));

    let [ours, theirs] = [ours, theirs].map(|folder| {
        let metrics = LearnerSummary::new(folder.path(), &["Loss", "Accuracy"])
            .unwrap()
            .metrics;
        let entries = metrics
            .train
            .into_iter()
            .chain(metrics.valid)
            .flat_map(|m| m.entries);
        entries.map(|entry| entry.value).collect::<Vec<_>>()
    });
    assert_eq!(ours.len(), 8);
    assert_within(&ours, &theirs, TOLERANCE);
}

#[test]
fn gradient_accumulation_ends_at_the_bare_weights() {
    let model = fit(wrap(Mlp::new(&home()), 2), batch, None, |t| {
        t.grads_accumulation(2)
    });
    let bare = fit(Mlp::new(&home()), batch, None, |t| t.grads_accumulation(2));
    assert_same_state(&model, &bare);
}

#[test]
fn a_checkpoint_of_three_replicas_resumes_with_one_with_two_and_bare() {
    fn saving<M: LearnerModel>(training: SupervisedTraining<M>) -> SupervisedTraining<M> {
        let training = training.with_default_checkpointers();
        training.with_checkpointing_strategy(KeepLastNCheckpoints::new(9))
    }
    let folder = tempfile::tempdir().unwrap();
    let (folder, new) = (Some(folder.path()), || Mlp::new(&home()));
    let straight = fit(new(), batch, None, |t| t.num_epochs(3));
    fit(wrap(new(), 3), batch, folder, saving);
    for replicas in [1, 2] {
        let model = fit(wrap(new(), replicas), batch, folder, |t| {
            saving(t).checkpoint(2).num_epochs(3)
        });
        assert_same_state(&model, &straight);
    }
    let bare = fit(new(), batch, folder, |t| {
        saving(t).checkpoint(2).num_epochs(3)
    });
    assert_same_state(&bare, &straight);
}

#[test]
fn synchronised_batch_norm_ends_at_the_bare_weights_and_statistics() {
    // A bias before a batch norm has only noise for a gradient, which Adam would magnify.
    fn without_bias<N: Module>(mut net: Normed<N>) -> Normed<N> {
        net.layers.iter_mut().for_each(|layer| layer.bias = None);
        net
    }
    let model = wrap(without_bias(Normed::<SyncBatchNorm>::new(&home())), 4);
    let bare = without_bias(Normed::<BatchNorm>::new(&home()));
    assert_same_state(
        &fit(model, batch, None, |t| t),
        &fit(bare, batch, None, |t| t),
    );
}

/// Each number is a token's loss under `Scale`, and 0 is padding.
#[derive(Clone, Debug, Scatter)]
#[scatter(weight = real_tokens)]
pub(crate) struct Tokens(Tensor<2>);

fn real_tokens(batch: &Tokens) -> Tensor<1> {
    batch.0.clone().not_equal_elem(0.0).float().sum()
}

steps!(
    Scale,
    Tokens,
    RegressionOutput,
    |net, batch| {
        let y = net.forward(batch.0.clone());
        RegressionOutput::new(y.clone().sum() / real_tokens(&batch), y, batch.0)
    },
    fn optimize(self, _: &mut ModuleOptimizer, _: ModuleLearningRate, _: GradientsParams) -> Self {
        Self::new(5.0, &home())
    }
);

#[test]
fn padded_tokens_are_weighted_in_the_gradient_and_in_the_reported_loss() {
    let model = wrap(Scale::new(1.0, &home()), 2);
    for (rows, loss) in [
        ([[1., 1., 1.], [5., 0., 0.]], 2.0),
        ([[1., 3., 0.], [0., 0., 0.]], 2.0),
        ([[0.; 3]; 2], 0.0),
    ] {
        let tokens = Tokens(Tensor::from_data(rows, &home()));
        assert_values(
            &InferenceStep::step(&model.valid(), tokens.clone()).loss,
            &[loss],
        );
        let output = TrainStep::step(&model, tokens);
        assert_values(&output.item.loss, &[loss]);
        match output.grads.get::<1>(model.w.id) {
            Some(gradient) => assert_values(&gradient, &[2.0]),
            None => assert_eq!(loss, 0.0),
        }
    }
}

#[test]
fn the_models_own_optimize_runs_and_early_stopping_stops() {
    let model = wrap(Scale::new(1.0, &home()), 2);
    let watch = model.watch();
    let stop = MetricEarlyStoppingStrategy::new(
        &LossMetric::new(),
        Aggregate::Mean,
        Direction::Lowest,
        Split::Valid,
        StoppingCondition::NoImprovementSince { n_epochs: 1 },
    );
    let make = |rows, seed, device: &Device| Tokens(pattern([rows, 2], seed, device));
    let model = fit(model, make, None, |t| t.num_epochs(9).early_stopping(stop));
    assert_values(&model.w.val(), &[5.]);
    assert_eq!(watch.snapshot().step, 6);
}

#[derive(Module, Debug)]
struct Bigram {
    table: nn::Embedding,
}

#[derive(Clone, Debug, Scatter)]
#[scatter(weight = Self::real_tokens)]
struct Text {
    tokens: Tensor<2, Int>,
    #[scatter(rows)]
    lengths: Vec<usize>,
}

impl Text {
    fn new(rows: usize, seed: usize, device: &Device) -> Self {
        let lengths: Vec<_> = (0..rows)
            .map(|row| [4, 3, 1, 0, 0][(row + seed) % 5])
            .collect();
        let token = |at: usize| (1 + at as i32 % 3) * i32::from(at % 4 < lengths[at / 4]);
        let tokens = TensorData::new((0..rows * 4).map(token).collect(), [rows, 4]);
        let tokens = Tensor::from_data(tokens, device);
        Self { tokens, lengths }
    }

    fn real_tokens(&self) -> usize {
        self.lengths.iter().sum()
    }
}

steps!(Bigram, Text, SequenceOutput, |net, text| {
    let logits = net.table.forward(text.tokens.clone());
    let criterion = nn::loss::CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0]));
    let (flat, targets) = (
        logits.clone().flatten(0, 1),
        text.tokens.clone().flatten(0, 1),
    );
    let loss = criterion.init(&logits.device()).forward(flat, targets);
    SequenceOutput::new(loss, logits, None, text.tokens)
});

#[test]
fn a_padded_language_model_ends_at_the_bare_weights() {
    let net = Bigram {
        table: EmbeddingConfig::new(4, 4).init(&home()),
    };
    let model = fit(wrap(net.clone(), 4), Text::new, None, |t| t);
    assert_same_state(&model, &fit(net, Text::new, None, |t| t));
}

#[derive(Module, Debug)]
struct Recurrent {
    lstm: Lstm,
}

#[derive(Clone, Debug, Scatter)]
struct Sequences {
    steps: Tensor<3>,
    state: Option<LstmState<2>>,
    labels: Tensor<2, Int>,
}

steps!(
    Recurrent,
    Sequences,
    MultiLabelClassificationOutput,
    |net, batch| {
        let hidden = net.lstm.forward(batch.steps, batch.state).1.hidden;
        let loss = squared_error(hidden.clone(), batch.labels.clone().float());
        MultiLabelClassificationOutput::new(loss, hidden, batch.labels)
    }
);

#[test]
fn an_lstm_with_state_ends_at_the_bare_weights() {
    let make = |rows, seed, device: &Device| {
        let [cell, hidden] = [1, 2].map(|n| pattern([rows, 3], seed + n, device));
        Sequences {
            steps: pattern([rows, 3, 2], seed, device),
            labels: cell.clone().greater_elem(0.0).int(),
            state: Some(LstmState::new(cell, hidden)),
        }
    };
    let net = Recurrent {
        lstm: LstmConfig::new(2, 3, true).init(&home()),
    };
    let model = fit(wrap(net.clone(), 3), make, None, |t| t);
    assert_same_state(&model, &fit(net, make, None, |t| t));
}

#[test]
fn edits_reach_the_model_that_a_learner_passes_along() {
    let model = wrap(Mlp::new(&home()), 2);
    let watch = model.watch();
    // The second edit is made after the first step, and so follows the second.
    let later = watch.clone();
    let first = watch.edit(move |net| {
        net.head = net.head.clone().freeze();
        later.edit(|net| state(&net.hidden))
    });
    let model = fit(model, batch, None, |training| training);
    let second = first.try_recv().unwrap().unwrap();
    let mut bare = Mlp::new(&home());
    let mut optim = AdamConfig::new().init();
    for first_row in [0, 7] {
        let grads = gradients(&bare, bare.loss(batch(7, first_row, &home())));
        bare = optim.step(0.01, bare, grads);
        bare.head = bare.head.freeze();
    }
    assert_named_within(
        &second.try_recv().unwrap().unwrap(),
        &state(&bare.hidden),
        TOLERANCE,
    );
    assert_close(&model.head.weight.val(), &bare.head.weight.val());
}

/// Row `i` of a fixed batch.
struct Pick;

impl Batcher<usize, Labelled> for Pick {
    fn batch(&self, rows: Vec<usize>, device: &Device) -> Labelled {
        let (x, y) = batch(19, 0, device);
        let rows = Tensor::<1, Int>::from_data(
            &Vec::from_iter(rows.iter().map(|&row| row as i32))[..],
            device,
        );
        (x.select(0, rows.clone()), y.select(0, rows))
    }
}

#[test]
fn a_loader_feeds_it_in_a_group() {
    use burn_data_parallel::{DataParallelConfig, LoaderConfig, ProcessGroup};

    let fit = |group: ProcessGroup| {
        let config = LoaderConfig::new(7).with_shuffle(3).with_group(&group);
        let loader = || {
            Arc::new(
                config
                    .init(InMemDataset::new((0..19).collect()), Pick, &flex())
                    .unwrap(),
            )
        };
        let model = DataParallelConfig::new()
            .with_group(&group)
            .init(Mlp::new(&home()), [flex()])
            .unwrap();
        let folder = tempfile::tempdir().unwrap();
        let training = SupervisedTraining::new(folder.path(), loader(), loader())
            .with_application_logger(None);
        let result =
            training
                .num_epochs(2)
                .launch(Learner::new(model, AdamConfig::new().init(), 0.01));
        assert!(result.error.is_none(), "{:?}", result.error);
        result.model.into_inner()
    };
    let [alone, together] = [1, 3].map(|size| ProcessGroup::threads(size, fit).remove(0));
    assert_same_state(&together, &alone);
    assert_ne!(state(&alone), state(&Mlp::new(&home())));
}
