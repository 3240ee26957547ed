//! The folder of a `Run`: which checkpoints it writes, keeps and opens.

use burn::optim::{AdamConfig, momentum::MomentumConfig};

use super::*;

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
