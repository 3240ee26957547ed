//! A `Run` in several jobs, beside a loop on the bare module that never stops.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::ParamGroup;
use burn::nn::{Dropout, DropoutConfig};
use burn::optim::{AdamConfig, SgdConfig, momentum::MomentumConfig};
use burn::tensor::Distribution;
use burn_data_parallel::{Loader, LoaderConfig, Rows, Run, RunConfig, Sharded, Sum, Whole};
use proptest::prelude::*;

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

const UPDATES: u64 = 9;
const LEN: usize = 14;
/// The loop unfreezes a layer once the trainer has made so many attempts.
const UNFREEZE_AT: u64 = 4;

#[derive(Clone, Copy, Debug)]
enum End {
    /// The last process sets the flag.
    Stop,
    /// The job is lost with all that it has not put on disk.
    Kill,
}

/// What one process has seen of an update: the rows of all, and its own with their seeds.
type Log = BTreeMap<u64, (u64, Vec<(usize, u64)>)>;

/// Makes at most `count` updates. It gives them by attempt, and calls `kill` where a kill would end the job.
fn job<W>(
    mut run: Run<Net, (Batch, Seen), W>,
    group: &ProcessGroup,
    (count, end): (usize, End),
    kill: impl Fn(),
    unfreeze: fn(&mut Trainer<Net, W>),
) -> Log {
    let mut log = Log::new();
    for _ in 0..count {
        match run.step(loss) {
            Ok(None) => return log,
            Err(error) => assert!(error.to_string().contains("no such image"), "{error}"),
            Ok(Some(update)) => {
                let (attempts, seen) = (run.trainer().attempts(), update.output.into_iter());
                log.insert(
                    attempts,
                    (update.rows, seen.flat_map(|seen| seen.0).collect()),
                );
                if matches!(end, End::Kill) && log.len() == count {
                    break;
                }
                if attempts == UNFREEZE_AT {
                    unfreeze(run.trainer_mut());
                }
            }
        }
    }
    match end {
        End::Kill => kill(),
        End::Stop => {
            run.stop_flag()
                .store(group.rank() + 1 == group.size(), Relaxed);
            assert!(run.step(loss).unwrap().is_none());
        }
    }
    log
}

fn frozen() -> ParamGroup {
    ParamGroup::from_predicate("frozen")
}

proptest! {
    #![proptest_config(seeded(10))]

    #[test]
    fn jobs_that_are_cut_at_random_train_as_one_loop(
        jobs in prop::collection::vec((1..4_usize, any::<bool>(), 1..6_usize, prop_oneof![Just(End::Stop), Just(End::Kill)]), 2..5),
        (batch_size, save_every, broken) in (3..7_usize, 1..4_u64, prop::option::of(0..LEN)),
        (seed, drop_last, block) in (any::<u64>(), any::<bool>(), prop::option::of(1..4_usize)),
    ) {
        let data = LoaderConfig::new(batch_size).with_shuffle(seed).with_drop_last(drop_last).with_piece(2);
        let data = block.into_iter().fold(data, LoaderConfig::with_block);

        let (mut net, mut optimizer, mut schedule) = (Net::new(), adamw(), warm_up());
        let mut expected = Log::new();
        let whole = loader(&ProcessGroup::alone(), &data.clone().with_piece(LEN), LEN, broken);
        for (batch, Rows(seen)) in whole.updates(..UPDATES).flatten().flatten() {
            let grads = gradients(&net, net.loss(batch));
            net = optimizer.step(schedule.step(), net, grads);
            expected.insert(expected.len() as u64 + 1, (seen.len() as u64, seen));
            if expected.len() as u64 == UNFREEZE_AT {
                net = net.unfreeze_group(frozen());
            }
        }

        let (mut folder, mut found) = (tempfile::tempdir().unwrap(), Log::new());
        for (size, is_sharded, count, end) in jobs.into_iter().chain([(2, false, 99, End::Stop)]) {
            let config = RunConfig::new(&folder).with_updates(UPDATES).with_save_every(save_every);
            let after_kill = tempfile::tempdir().unwrap();
            let logs = ProcessGroup::threads(size, |group| {
                let kill = || {
                    for name in files(folder.path()).iter().filter(|name| group.is_main() && name.ends_with("bpk")) {
                        // An old checkpoint may be deleted meanwhile, once a newer one is there.
                        let _ = std::fs::copy(folder.path().join(name), after_kill.path().join(name));
                    }
                };
                let rows = loader(&group, &data, LEN, broken);
                if is_sharded {
                    let trainer = sharded::shard(&group, TrainerConfig::new(), Net::new());
                    let unfreeze = |trainer: &mut Trainer<Net, Sharded>| trainer.unfreeze_group(frozen());
                    job(config.init(trainer, rows, warm_up()).unwrap(), &group, (count, end), kill, unfreeze)
                } else {
                    let unfreeze = |trainer: &mut Trainer<Net, Whole>| {
                        let model = trainer.model_mut();
                        model.frozen = model.frozen.clone().unfreeze();
                    };
                    let run = config.init(trainer(&group, Net::new()), rows, warm_up());
                    job(run.unwrap(), &group, (count, end), kill, unfreeze)
                }
            });
            for (attempt, (rows, _)) in &logs[0] {
                let update = (*rows, logs.iter().flat_map(|log| log[attempt].1.clone()).collect());
                prop_assert_eq!(&update, &expected[attempt]);
                found.insert(*attempt, update);
            }
            if matches!(end, End::Kill) {
                folder = after_kill;
            }
        }
        prop_assert_eq!(found, expected);
        let last = Net::new().load_file(folder.path().join("update-00000009.bpk"));
        assert_same_state(&last.unfreeze(), &net.unfreeze());
    }
}

#[test]
fn another_batch_size_goes_on_with_the_next_row_and_other_data_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let config = RunConfig::new(&folder).with_epochs(1).with_save_every(6);
    let data = |batch_size| LoaderConfig::new(batch_size).with_shuffle(1);
    let mut rows = train(&mut start(&config, &data(4), 64).unwrap(), 6);
    assert_error(
        start(&config, &data(4), 65),
        &["64 rows", "65 rows", "`with_new_data(true)`"],
    );
    assert_error(
        start(&config, &data(4).with_shuffle(2), 64),
        &["Some(1)", "Some(2)"],
    );
    let mut anew = start(
        &config.clone().with_new_data(true).with_save_every(99),
        &data(4),
        10,
    )
    .unwrap();
    assert_eq!((train(&mut anew, 3).len(), anew.trainer().steps()), (10, 9));
    drop(anew);

    rows.extend(train(&mut start(&config, &data(7), 64).unwrap(), 99));
    rows.sort_unstable();
    assert_eq!(rows, Vec::from_iter(0..64));
    assert_eq!(
        files(folder.path()),
        ["update-00000006.bpk", "update-00000012.bpk"]
    );
}

#[test]
fn a_damaged_checkpoint_is_set_aside_and_none_is_deleted_for_it() {
    let (folder, data) = (tempfile::tempdir().unwrap(), LoaderConfig::new(2));
    let config = RunConfig::new(&folder).with_save_every(2);
    let cut = |name| {
        std::fs::File::options()
            .write(true)
            .open(folder.path().join(name))
            .unwrap()
            .set_len(999)
            .unwrap()
    };
    train(&mut start(&config, &data, 64).unwrap(), 6);
    assert_eq!(
        files(folder.path()),
        ["update-00000004.bpk", "update-00000006.bpk"]
    );
    cut("update-00000006.bpk");
    assert_eq!(
        train(
            &mut start(&config.clone().with_save_every(1), &data, 64).unwrap(),
            1
        ),
        [8, 9]
    );
    assert_eq!(
        files(folder.path()),
        [
            "update-00000004.bpk",
            "update-00000005.bpk",
            "update-00000006.damaged"
        ]
    );
    cut("update-00000004.bpk");
    cut("update-00000005.bpk");
    assert_error(start(&config, &data, 64), &["damaged", "no earlier one"]);
}

#[test]
fn two_jobs_cannot_share_a_folder() {
    let (folder, data) = (tempfile::tempdir().unwrap(), LoaderConfig::new(2));
    let config = RunConfig::new(&folder).with_updates(1);
    let mut first = start(&config, &data, 8).unwrap();
    assert_error(start(&config, &data, 8), &["another job"]);
    // A job on another node may not see the lock.
    std::fs::write(folder.path().join(".lock"), "its token").unwrap();
    train(&mut first, 1);
    assert_error(first.step(loss), &["another job"]);
    assert_eq!(files(folder.path()), [""; 0]);
}

#[test]
fn a_failed_write_is_an_error_from_the_next_step_in_every_process_and_training_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    // A link that leads to itself cannot be written.
    let blocked = folder.path().join("update-00000002.bpk");
    ProcessGroup::threads(2, |group| {
        let config = RunConfig::new(&folder).with_updates(3).with_save_every(2);
        let rows = loader(&group, &LoaderConfig::new(2), 8, None);
        let mut run = config
            .init(trainer(&group, Net::new()), rows, RATE)
            .unwrap();
        if group.is_main() {
            std::os::unix::fs::symlink(&blocked, &blocked).unwrap();
        }
        assert_eq!(train(&mut run, 2).len(), 2);
        assert_blames(run.step(loss), Some(0), &["update-00000002.bpk"]);
        assert_eq!(train(&mut run, 9), [4 + group.rank()]);
        let mut reader = run.into_trainer();
        reader
            .load(folder.path().join("update-00000003.bpk"))
            .unwrap();
    });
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
fn checkpoints_of_earlier_formats_go_on_at_their_attempt() {
    for (format, attempts) in [(1, 1), (2, 5), (3, 1)] {
        let (folder, fixtures) = (
            tempfile::tempdir().unwrap(),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"),
        );
        std::fs::copy(
            fixtures.join(format!("trainer-{format}/run.bpk")),
            folder.path().join("run.bpk"),
        )
        .unwrap();
        let sgd = SgdConfig::new()
            .with_momentum(Some(MomentumConfig::new()))
            .init();
        let optimizer = if format == 3 {
            sgd
        } else {
            AdamConfig::new().init()
        };
        let trainer = TrainerConfig::new()
            .init(wrap(Scale::new(7.0, &home()), 1), optimizer)
            .unwrap();
        let rows = loader(&ProcessGroup::alone(), &LoaderConfig::new(1), 8, None);
        let mut run = RunConfig::new(&folder)
            .with_keep_last(1)
            .with_save_every(1)
            .init(trainer, rows, RATE)
            .unwrap();
        let update = run
            .step(|net, (_, seen)| Loss::mean(net.w.val()).with_output(seen))
            .unwrap()
            .unwrap();
        assert!(
            update.output[0].0[0].0 == attempts && update.loss < 3.0,
            "{format}"
        );
        drop(run);
        assert!(files(folder.path()).contains(&"run.bpk".to_owned()));
    }
}

/// The file never changes. Its run has made 3 updates of 3 rows out of 5, at a rate of 0.5, and has frozen the second
/// of two weights after the first. Both began at 1, and the loss is their sum.
#[test]
fn a_stored_run_goes_on_at_its_row_with_its_frozen_layers() {
    let folder = tempfile::tempdir().unwrap();
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/run-1/update-00000003.bpk");
    let start = || {
        let net = (Scale::new(1.0, &home()), Scale::new(1.0, &home()));
        let trainer = TrainerConfig::new().init(wrap(net, 1), SgdConfig::new().init());
        let rows = loader(
            &ProcessGroup::alone(),
            &LoaderConfig::new(3).with_shuffle(7),
            5,
            None,
        );
        RunConfig::new(&folder)
            .with_save_every(3)
            .init(trainer.unwrap(), rows, 0.5)
            .unwrap()
    };
    let sum = |net: &(Scale, Scale), _| Loss::mean(net.0.w.val() + net.1.w.val());
    std::fs::copy(&fixture, folder.path().join(fixture.file_name().unwrap())).unwrap();
    let mut run = start();
    let updates = [(); 2].map(|()| run.step(sum).unwrap().unwrap());
    assert_eq!(
        updates.map(|update| (update.rows, update.loss)),
        [(2, 0.0), (3, -0.5)]
    );
}

#[test]
fn a_resumed_run_draws_the_noise_of_an_unbroken_one_with_either_kind_of_trainer() {
    type Noisy = (Net, Dropout);
    fn draw<W>(trainer: Trainer<Noisy, W>, folder: &Path, count: usize) -> Vec<f64> {
        let rows = loader(&ProcessGroup::alone(), &LoaderConfig::new(3), 8, None);
        let mut run = RunConfig::new(folder)
            .with_save_every(1)
            .init(trainer, rows, RATE)
            .unwrap();
        let step = |_| {
            let between = values(&Tensor::<1>::random([1], Distribution::Default, &flex()))[0];
            let update = run.step(|net, ((x, y), _)| net.0.mean_loss((net.1.forward(x), y)));
            [between, update.unwrap().unwrap().loss]
        };
        (0..count).flat_map(step).collect()
    }
    process::alone(&[], || {
        let (config, net) = (TrainerConfig::new().with_seed(5), || {
            (Net::new(), DropoutConfig::new(0.5).init())
        });
        let whole = || config.init(wrap(net(), 1), adamw()).unwrap();
        let [unbroken, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let expected = draw(whole(), unbroken.path(), 4);
        let mut found = draw(
            sharded::shard(&ProcessGroup::alone(), config.clone(), net()),
            broken.path(),
            2,
        );
        found.extend(draw(whole(), broken.path(), 2));
        assert_within(&found, &expected, TOLERANCE);
        assert!(expected[0] != expected[2] && expected[2] != expected[4]);
    });
}

#[test]
fn a_stop_saves_and_so_does_a_save_that_a_change_of_the_trainer_has_put_off() {
    let (folder, data) = (tempfile::tempdir().unwrap(), LoaderConfig::new(2));
    let config = RunConfig::new(&folder).with_save_every(2);
    let mut run = start(&config, &data, 64).unwrap();
    train(&mut run, 2);
    run.trainer_mut();
    train(&mut run, 1);
    run.stop_flag().store(true, Relaxed);
    assert!(run.step(loss).unwrap().is_none());
    assert_eq!(
        files(folder.path()),
        ["update-00000002.bpk", "update-00000003.bpk"]
    );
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
fn a_change_of_freezing_outlasts_a_job_that_began_with_it() {
    let folder = tempfile::tempdir().unwrap();
    let job = |net: Net, unfreezes| {
        let group = &ProcessGroup::alone();
        let rows = loader(group, &LoaderConfig::new(2), 8, None);
        let config = RunConfig::new(&folder).with_save_every(1);
        let mut run = config.init(trainer(group, net), rows, RATE).unwrap();
        if unfreezes {
            let model = run.trainer_mut().model_mut();
            model.frozen = model.frozen.clone().unfreeze();
        }
        train(&mut run, 1);
        run.trainer().model().frozen.weight.is_require_grad()
    };
    let unfrozen = Net::new().unfreeze_group(frozen());
    assert!(job(Net::new(), true) && job(unfrozen, false) && job(Net::new(), false));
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
