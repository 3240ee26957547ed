//! A `Run` in several jobs, beside a loop on the bare module that never stops.

use std::collections::BTreeMap;

use burn::module::ParamGroup;
use burn::nn::{Dropout, DropoutConfig};
use burn::tensor::Distribution;
use burn_data_parallel::{Sharded, Whole};
use proptest::prelude::*;

use super::*;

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

/// Makes at most `count` updates, and returns them by attempt. With `End::Kill`, `kill` runs where the job is lost.
fn job<W>(
    mut run: Run<Net, (Batch, Seen), W>,
    group: &ProcessGroup,
    count: usize,
    end: End,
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
                    job(config.init(trainer, rows, warm_up()).unwrap(), &group, count, end, kill, unfreeze)
                } else {
                    let unfreeze = |trainer: &mut Trainer<Net, Whole>| {
                        let model = trainer.model_mut();
                        model.frozen = model.frozen.clone().unfreeze();
                    };
                    let run = config.init(trainer(&group, Net::new()), rows, warm_up());
                    job(run.unwrap(), &group, count, end, kill, unfreeze)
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
