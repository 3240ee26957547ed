//! Which rows a `Loader` gives to whom, and what it reads for that.

use std::sync::{Arc, Mutex};

use burn::data::dataloader::{DataLoader, batcher::Batcher};
use burn::data::dataset::{Dataset, DatasetError};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{
    DataParallelConfig, Error, Loader, LoaderConfig, Loss, ProcessGroup, TrainerConfig,
};
use proptest::prelude::*;

use crate::common::process::with_deadline;
use crate::common::*;

/// Each row is its own number. It notes which have been read.
#[derive(Clone, Default)]
struct Numbers {
    len: usize,
    broken: Option<usize>,
    read: Arc<Mutex<Vec<usize>>>,
}

fn numbers(len: usize) -> Numbers {
    Numbers {
        len,
        ..Numbers::default()
    }
}

impl Dataset<usize> for Numbers {
    fn get(&self, row: usize) -> Result<usize, DatasetError> {
        self.read.lock().unwrap().push(row);
        match self.broken == Some(row) {
            true => Err(DatasetError::new(std::io::Error::other("no such image"))),
            false => Ok(row),
        }
    }

    fn len(&self) -> usize {
        self.len
    }
}

struct Same;

impl Batcher<usize, Vec<usize>> for Same {
    fn batch(&self, rows: Vec<usize>, _: &Device) -> Vec<usize> {
        assert!(!rows.contains(&666), "a bad number");
        rows
    }
}

fn load(config: LoaderConfig, rows: &Numbers) -> Loader<Vec<usize>> {
    config.init(rows.clone(), Same, &flex()).unwrap()
}

fn rows(loader: &Loader<Vec<usize>>, updates: impl std::ops::RangeBounds<u64>) -> Vec<Vec<usize>> {
    loader
        .updates(updates)
        .map(|batches| batches.unwrap().concat())
        .collect()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn an_update_has_the_same_rows_however_it_is_divided_and_an_epoch_has_each_once(
        (len, batch_size, seed) in (1..70_usize, 1..20_usize, any::<u64>()),
        (size, piece, threads) in (1..5_usize, 1..6_usize, 1..4_usize),
    ) {
        let config = LoaderConfig::new(batch_size).with_shuffle(seed);
        let alone = load(config.clone(), &numbers(len));
        let per_epoch = alone.updates_per_epoch();
        let expected = rows(&alone, ..2 * per_epoch);
        for epoch in expected.chunks(per_epoch as usize) {
            let mut all = epoch.concat();
            all.sort_unstable();
            prop_assert_eq!(all, Vec::from_iter(0..len));
        }
        let shares = ProcessGroup::threads(size, |group| {
            let data = numbers(len);
            let loader = load(config.clone().with_group(&group).with_piece(piece).with_threads(threads), &data);
            let own = Vec::from_iter(loader.updates(1..2 * per_epoch).map(Result::unwrap));
            assert!(own.iter().flatten().all(|batch| (1..=piece).contains(&batch.len())));
            let mut both = [own.concat().concat(), data.read.lock().unwrap().clone()];
            both.iter_mut().for_each(|rows| rows.sort_unstable());
            assert_eq!(both[0], both[1]);
            own
        });
        for (at, expected) in expected[1..].iter().enumerate() {
            prop_assert_eq!(&Vec::from_iter(shares.iter().flat_map(|own| own[at].concat())), expected);
        }
    }
}

/// Stored runs go on in this order.
#[test]
fn the_order_never_changes_and_needs_no_list() {
    let shuffled = |len| load(LoaderConfig::new(4).with_shuffle(7), &numbers(len));
    assert_eq!(
        format!("{:?}", rows(&shuffled(6), 0..=2)),
        "[[5, 2, 1, 3], [4, 0], [5, 4, 0, 2]]"
    );
    assert_eq!(
        format!("{:?}", rows(&shuffled(1_000_000_000), u64::MAX..)),
        "[[422221772, 159436572, 245136501, 879305786]]"
    );
    let plain = load(LoaderConfig::new(4), &numbers(6));
    assert_eq!(rows(&plain, 1..3), [&[4, 5][..], &[0, 1, 2, 3]]);
    assert!(rows(&plain, ..0).is_empty());
}

#[test]
fn it_reads_a_little_ahead_and_its_threads_end_with_the_iterator() {
    with_deadline(|| {
        let data = numbers(100);
        let updates = load(LoaderConfig::new(1), &data).updates(50..);
        while data.read.lock().unwrap().len() < 2 {
            std::thread::yield_now();
        }
        drop(updates);
        while Arc::strong_count(&data.read) > 1 {
            std::thread::yield_now();
        }
        assert_eq!(data.read.lock().unwrap().iter().sum::<usize>(), 50 + 51);
    });
}

#[test]
fn a_row_that_fails_in_one_process_is_named_in_all_and_they_can_go_on() {
    let program = |group: ProcessGroup| {
        let model = DataParallelConfig::new()
            .with_group(&group)
            .init(Scale::new(1.0, &home()), [flex()]);
        let mut trainer = TrainerConfig::new()
            .init(model.unwrap(), SgdConfig::new().init())
            .unwrap();
        let loader = load(
            LoaderConfig::new(6).with_group(&group),
            &Numbers {
                broken: Some(9),
                ..numbers(18)
            },
        );
        let tensor = |rows: Vec<usize>| column(&vec![1.0; rows.len()]);
        let loss = |net: &Scale, x: Tensor<2>| Loss::mean(x.mean() * net.w.val());
        let step = |batches: Result<Vec<_>, Error>| {
            trainer.step_over(RATE, batches?.into_iter().map(tensor), loss)
        };
        let mut results = Vec::from_iter(loader.updates(..3).map(step));
        assert_error(results.remove(1), &["rank 1", "row 9", "no such image"]);
        assert!(results.iter().all(Result::is_ok));
        // Also while `evaluate` is drawing from it.
        let batches = loader.updates(..3).map_while(Result::ok).flatten();
        assert_error(trainer.evaluate(batches.map(tensor), loss), &["row 9"]);
    };
    with_deadline(move || drop(ProcessGroup::threads(3, program)));
}

#[test]
fn bad_input_is_named() {
    let init = |config: LoaderConfig, len| config.init(numbers(len), Same, &flex());
    assert_error(init(LoaderConfig::new(0), 1), &["LoaderConfig::new", "0"]);
    assert_error(init(LoaderConfig::new(1).with_piece(0), 1), &["with_piece"]);
    assert_error(
        init(LoaderConfig::new(1).with_threads(0), 1),
        &["with_threads"],
    );
    assert_error(init(LoaderConfig::new(1), 0), &["empty"]);
    let panicked = init(LoaderConfig::new(2), 700)
        .unwrap()
        .updates(333..)
        .next();
    assert_error(panicked.unwrap(), &["[666, 667]", "a bad number"]);
    ProcessGroup::threads(2, |group| {
        assert_error(
            init(LoaderConfig::new(2).with_group(&group), 5 + group.rank()),
            &["5 rows", "6 rows"],
        );
    });
}

#[test]
fn for_learner_every_process_has_a_batch_in_every_step() {
    let epochs = ProcessGroup::threads(3, |group| {
        let config = LoaderConfig::new(4).with_shuffle(1).with_group(&group);
        let loader = load(config.clone(), &numbers(10)).to_device(&flex());
        let too_few = load(config, &numbers(2));
        assert!(
            too_few
                .iter()
                .next()
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("3 processes")
        );
        [(); 2].map(|()| Vec::from_iter(loader.iter().map(Result::unwrap)))
    });
    assert_ne!(epochs[0][0], epochs[0][1]);
    for epoch in 0..2 {
        assert!(epochs.iter().all(|own| own[epoch].len() == 2));
        let mut all = Vec::from_iter(epochs.iter().flat_map(|own| own[epoch].concat()));
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..10));
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn with_blocks_an_epoch_has_each_row_once_but_for_those_that_are_dropped(
        (len, block, seed) in (20..90_usize, 1..100_usize, any::<u64>()),
        (batch_size, drop_last, threads) in (1..20_usize, any::<bool>(), 1..4_usize),
    ) {
        let config = LoaderConfig::new(batch_size).with_shuffle(seed).with_block(block);
        let loader = load(config.with_drop_last(drop_last).with_threads(threads), &numbers(len));
        let per_epoch = loader.updates_per_epoch();
        let epoch = rows(&loader, per_epoch..2 * per_epoch);
        prop_assert_eq!(&epoch[1..], rows(&loader, per_epoch + 1..2 * per_epoch));
        let distinct = std::collections::BTreeSet::from_iter(epoch.concat());
        let kept = if drop_last { len - len % batch_size } else { len };
        prop_assert_eq!([distinct.len(), epoch.concat().len()], [kept; 2]);
        prop_assert!(distinct.last() < Some(&len));
    }
}

#[test]
fn with_blocks_few_files_are_open_at_a_time_and_the_rows_are_still_mixed() {
    let changes = |rows: &[usize]| {
        rows.windows(2)
            .filter(|it| it[0] / 32 != it[1] / 32)
            .count()
    };
    let all = numbers(640);
    let loader = load(LoaderConfig::new(10).with_block(32), &all);
    let epoch = rows(&loader, ..loader.updates_per_epoch()).concat();
    let read = changes(&all.read.lock().unwrap());
    assert!(read < 48 && changes(&epoch) > 380, "{read}");
    assert_ne!(rows(&loader, ..1), rows(&loader, 64..65));

    let broken = Numbers {
        broken: Some(epoch[15]),
        ..numbers(640)
    };
    let loader = load(LoaderConfig::new(10).with_block(32), &broken);
    let are_read = Vec::from_iter(loader.updates(..3).map(|update| update.is_ok()));
    assert_eq!(are_read, [true, false, true]);
}

/// A resumed run relies on both, so these numbers never change.
#[test]
fn the_order_of_blocks_and_the_seeds_of_rows_are_stored_data() {
    struct Seeded;
    impl Batcher<(usize, u64), Vec<(usize, u64)>> for Seeded {
        fn batch(&self, rows: Vec<(usize, u64)>, _: &Device) -> Vec<(usize, u64)> {
            rows
        }
    }
    let config = LoaderConfig::new(22).with_shuffle(7).with_block(3);
    assert_eq!(
        rows(&load(config.clone(), &numbers(22)), 1..2)[0],
        [
            16, 12, 1, 17, 8, 2, 7, 13, 0, 15, 6, 14, 20, 10, 9, 5, 11, 3, 19, 18, 21, 4
        ]
    );
    let seed_of_first = |config: LoaderConfig, update| {
        let loader = config.init_seeded(numbers(22), Seeded, &flex()).unwrap();
        let all = loader.updates(update..).next().unwrap().unwrap().concat();
        all.into_iter().find(|(row, _)| *row == 0).unwrap().1
    };
    assert_eq!(
        [0, 1].map(|epoch| seed_of_first(config.clone(), epoch)),
        [12035550249420947055, 6791897765849424158]
    );
    assert_eq!(
        seed_of_first(LoaderConfig::new(1), 22),
        seed_of_first(config, 1)
    );
    let too_few = LoaderConfig::new(9)
        .with_drop_last(true)
        .init(numbers(8), Same, &flex());
    assert_error(too_few, &["8 rows", "`with_drop_last`"]);
}
