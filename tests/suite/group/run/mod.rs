//! A `Run`: its steps, its evaluation and its options, and the data that all its tests train on.

mod folder;
mod resume;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::SgdConfig;
use burn_data_parallel::{Loader, LoaderConfig, Rows, Run, RunConfig, Sum};

use super::*;

/// Each row is its own index.
struct Indices {
    len: usize,
    broken: Option<usize>,
}

impl Dataset<usize> for Indices {
    fn get(&self, row: usize) -> Result<usize, DatasetError> {
        match self.broken == Some(row) {
            true => Err(DatasetError::new(std::io::Error::other("no such image"))),
            false => Ok(row),
        }
    }

    fn len(&self) -> usize {
        self.len
    }
}

/// Rows with their seeds.
type Seen = Rows<(usize, u64)>;

/// A batcher that makes a row's features from its seed, as an augmentation would.
struct Augment;

impl Batcher<(usize, u64), (Batch, Seen)> for Augment {
    fn batch(&self, rows: Vec<(usize, u64)>, device: &Device) -> (Batch, Seen) {
        let row = |(_, seed): &(usize, u64)| batch(1, (seed % 97) as usize, device);
        let (x, y) = rows.iter().map(row).unzip();
        ((Tensor::cat(x, 0), Tensor::cat(y, 0)), Rows(rows))
    }
}

fn loader(
    group: &ProcessGroup,
    config: &LoaderConfig,
    len: usize,
    broken: Option<usize>,
) -> Loader<(Batch, Seen)> {
    let config = config.clone().with_group(group);
    config
        .init_seeded(Indices { len, broken }, Augment, &home())
        .unwrap()
}

fn loss(net: &Net, (batch, seen): (Batch, Seen)) -> Loss<Seen> {
    net.mean_loss(batch).with_output(seen)
}

fn warm_up() -> ModuleLrScheduler {
    LinearLrSchedulerConfig::new(1e-4, 0.05, 8).init().unwrap()
}

/// A run of `Net` in one process, on `len` rows.
fn start(
    config: &RunConfig,
    data: &LoaderConfig,
    len: usize,
) -> Result<Run<Net, (Batch, Seen)>, Error> {
    let group = &ProcessGroup::alone();
    config.init(
        trainer(group, Net::new()),
        loader(group, data, len, None),
        RATE,
    )
}

/// The rows of the next updates of `run`, of which it makes at most `count`.
fn train<W>(run: &mut Run<Net, (Batch, Seen), W>, count: usize) -> Vec<usize> {
    let updates = std::iter::from_fn(|| run.step(loss).unwrap()).take(count);
    let seen = updates
        .flat_map(|update| update.output)
        .flat_map(|seen| seen.0);
    seen.map(|(row, _)| row).collect()
}

fn files(folder: &Path) -> Vec<String> {
    let names = folder
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| name != ".lock"));
    names.sort();
    names
}

#[test]
fn a_panic_in_the_closure_passes_over_no_row() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = start(&RunConfig::new(&folder), &LoaderConfig::new(2), 8).unwrap();
    assert_error(run.step(|_, _| -> Loss { panic!("my bug") }), &["my bug"]);
    assert_eq!(train(&mut run, 1), [0, 1]);
}

#[test]
fn evaluation_spans_the_processes_and_the_best_is_kept_across_jobs() {
    let folder = tempfile::tempdir().unwrap();
    let all = loader(&ProcessGroup::alone(), &LoaderConfig::new(7), 7, None);
    let expected = values(&Net::new().loss(all.updates(..1).next().unwrap().unwrap().remove(0).0));
    ProcessGroup::threads(SIZE, |group| {
        let held_out = |broken| loader(&group, &LoaderConfig::new(5), 7, broken);
        let start = || {
            RunConfig::new(&folder)
                .init(trainer(&group, Net::new()), held_out(None), RATE)
                .unwrap()
        };
        let counted = |net: &Net, (batch, seen): (Batch, Seen)| {
            net.mean_loss(batch).with_output(Sum(seen.0.len()))
        };
        let mut run = start();
        let found = run.evaluate(&held_out(None), counted).unwrap();
        assert_within(&[found.loss], &expected, TOLERANCE);
        let count = group.sum(found.output.iter().map(|count| count.0 as f64));
        assert_eq!((found.rows, count.unwrap()), (7, 7.0));
        assert_error(run.evaluate(&held_out(Some(6)), counted), &["row 6"]);

        assert_eq!(
            [2.0, f64::NAN, 3.0].map(|loss| run.keep_if_best(loss).unwrap()),
            [true, false, false]
        );
        train(&mut run, 1);
        assert!(run.keep_if_best(1.0).unwrap());
        assert_same_state(
            &Net::new().load_file(folder.path().join("best.bpk")),
            run.trainer().model(),
        );
        drop(run);
        assert_eq!(
            [1.5, 0.5].map(|loss| start().keep_if_best(loss).unwrap()),
            [false, true]
        );
    });
}

#[test]
fn evaluation_in_one_process_fails_on_a_row_that_cannot_be_read() {
    let (folder, data) = (tempfile::tempdir().unwrap(), LoaderConfig::new(2));
    let run = start(&RunConfig::new(&folder), &data, 8).unwrap();
    let held_out = loader(&ProcessGroup::alone(), &data, 8, Some(5));
    assert_error(run.evaluate(&held_out, loss), &["row 5"]);
}

#[test]
fn the_schedule_follows_a_trainer_that_loads_an_earlier_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let model = wrap(Scale::new(1.0, &home()), 1);
    let trainer = TrainerConfig::new().init(model, SgdConfig::new().init());
    let rows = loader(&ProcessGroup::alone(), &LoaderConfig::new(1), 8, None);
    let config = RunConfig::new(&folder).with_save_every(1).with_keep_last(9);
    let mut run = config.init(trainer.unwrap(), rows, warm_up()).unwrap();
    let step = |run: &mut Run<Scale, _>| {
        run.step(|net, _| Loss::mean(net.w.val())).unwrap();
        values(&run.trainer().model().w.val())
    };
    let weights = [(); 4].map(|()| step(&mut run));
    let first = folder.path().join("update-00000001.bpk");
    run.trainer_mut().load(first).unwrap();
    assert_eq!(step(&mut run), weights[1]);
}

#[test]
fn bad_options_are_refused() {
    let (folder, data) = (tempfile::tempdir().unwrap(), LoaderConfig::new(2));
    let config = RunConfig::new(&folder);
    assert_error(
        start(&config.clone().with_save_every(0), &data, 8),
        &["`with_save_every`"],
    );
    assert_error(
        start(&config.clone().with_keep_last(0), &data, 8),
        &["`with_keep_last`"],
    );
    ProcessGroup::threads(2, |group| {
        let rows = || loader(&group, &data, 8, None);
        let alone = loader(&ProcessGroup::alone(), &data, 8, None);
        assert_error(
            config.init(trainer(&group, Net::new()), alone, RATE),
            &["different groups"],
        );
        let longer = config.clone().with_updates(1 + group.rank() as u64);
        assert_error(
            longer.init(trainer(&group, Net::new()), rows(), RATE),
            &["`with_updates`"],
        );
    });
}
