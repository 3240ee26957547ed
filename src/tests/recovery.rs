//! Training through the loss and return of workers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use burn::tensor::FloatDType;

use super::trainer::{Lopsided, RATE, oracle, start, step};
use super::*;
use crate::tests::fake::Fault;
use crate::{Trainer, TrainerConfig};

const COLUMNS: usize = 400;

fn recovering() -> TrainerConfig {
    TrainerConfig::new().with_recovery(true)
}

/// A trainer on the home and so many workers, after its first update.
fn running(
    wrapper: &DataParallelConfig,
    config: &TrainerConfig,
    workers: usize,
) -> (Trainer<Lopsided>, Arc<Fake>) {
    let (mut trainer, fake) = start(wrapper, config, COLUMNS, devices(Kind::Remote, workers + 1));
    step(&mut trainer, &fake).unwrap();
    (trainer, fake)
}

fn ids(trainer: &Trainer<Lopsided>) -> Vec<usize> {
    let endpoints = trainer.model().mesh().endpoints().iter();
    endpoints.map(number).collect()
}

#[track_caller]
fn assert_exact(trainer: &Trainer<Lopsided>) {
    assert_close(&state(trainer.model()), &oracle(COLUMNS, trainer.steps()));
}

fn train_until_back(trainer: &mut Trainer<Lopsided>, fake: &Fake, replicas: usize) {
    while ids(trainer).len() < replicas {
        assert!(trainer.steps() < 100);
        std::thread::sleep(Duration::from_millis(100));
        assert!(step(trainer, fake).unwrap().lost.is_empty());
    }
}

#[test]
fn a_worker_may_die_or_stop_at_any_moment_of_a_step() {
    let expected = oracle(COLUMNS, 3);
    let patient = DataParallelConfig::new().with_timeout(Duration::from_secs(10));
    let ringed = patient.clone().with_bucket_bytes(2048);
    let hasty = ringed.clone().with_timeout(Duration::from_millis(300));
    for (wrapper, victim, fault, stride) in [
        (&ringed, 2, Fault::Dead, 1),
        (&patient, 4, Fault::Dead, 1),
        (&hasty, 3, Fault::Silent, 17),
    ] {
        for moment in (0..).step_by(stride) {
            let (mut trainer, fake) = running(wrapper, &recovering(), 3);
            fake.fail_after(moment, victim, fault);
            let first = step(&mut trainer, &fake).unwrap();
            if fake.world.lock().countdown.is_some() {
                assert!(moment > 10);
                break;
            }
            let second = step(&mut trainer, &fake).unwrap();
            assert_eq!(
                (first.lost.len() + second.lost.len(), trainer.steps()),
                (1, 3)
            );
            assert!(
                ids(&trainer)
                    .into_iter()
                    .eq((1..=4).filter(|id| *id != victim))
            );
            assert_close(&state(trainer.model()), &expected);
            fake.assert_sound();
        }
    }
}

#[test]
fn a_second_worker_may_die_at_any_moment_of_the_recovery() {
    let expected = oracle(COLUMNS, 3);
    for moment in (0..60).step_by(2) {
        let (mut trainer, fake) = running(&DataParallelConfig::new(), &recovering(), 4);
        fake.fail(2, Fault::Dead);
        fake.fail_after(moment, 4, Fault::Dead);
        (0..2).for_each(|_| drop(step(&mut trainer, &fake).unwrap()));
        assert_close(&state(trainer.model()), &expected);
    }
}

#[test]
fn workers_go_one_after_another_and_come_back_with_their_shares() {
    let shares = vec![1.0, 5.0, 4.0, 7.0];
    let wrapper = DataParallelConfig::new()
        .with_shares(shares)
        .with_report(true);
    let (mut trainer, fake) = running(&wrapper, &recovering().with_clip_norm(1e3), 3);
    for victim in [3, 2, 4] {
        fake.fail(victim, Fault::Dead);
        assert_eq!(step(&mut trainer, &fake).unwrap().lost.len(), 1);
    }
    assert_eq!(ids(&trainer), [1]);
    fake.restart();
    train_until_back(&mut trainer, &fake, 4);
    let report = trainer.model().take_report().unwrap();
    assert!(
        report
            .replicas
            .iter()
            .map(|replica| replica.rows)
            .eq([1, 5, 4, 7])
    );
    fake.fail(ids(&trainer)[2], Fault::Dead);
    step(&mut trainer, &fake).unwrap();
    assert_exact(&trainer);
}

#[test]
fn in_bf16_a_loss_changes_the_run_by_rounding_alone() {
    let config = recovering().with_compute_dtype(FloatDType::BF16);
    let weights = |victim: Option<usize>| {
        let (mut trainer, fake) = running(&ring(), &config, 3);
        step(&mut trainer, &fake).unwrap();
        victim.inspect(|&victim| fake.fail(victim, Fault::Dead));
        step(&mut trainer, &fake).unwrap();
        trainer.model().1.weight.val().without_autodiff()
    };
    let gap: f64 = (weights(Some(3)) - weights(None))
        .abs()
        .mean()
        .into_scalar();
    assert!(gap < RATE / 100.0, "{gap}");
}

#[test]
fn a_checkpoint_is_whole_though_a_worker_has_died_since_the_last_step() {
    let folder = tempfile::tempdir().unwrap();
    let (trainer, fake) = running(&ring(), &recovering(), 3);
    fake.fail(3, Fault::Dead);
    trainer.save(folder.path().join("run")).unwrap();
    let (mut trainer, fake) = running(&ring(), &recovering(), 1);
    trainer.load(folder.path().join("run")).unwrap();
    step(&mut trainer, &fake).unwrap();
    assert_exact(&trainer);
}

#[test]
fn a_loss_after_a_checkpoint_was_loaded_is_survived() {
    let folder = tempfile::tempdir().unwrap();
    let (mut trainer, fake) = running(&ring(), &recovering(), 3);
    trainer.save(folder.path().join("run")).unwrap();
    (0..2).for_each(|_| drop(step(&mut trainer, &fake).unwrap()));
    trainer.load(folder.path().join("run")).unwrap();
    step(&mut trainer, &fake).unwrap();
    fake.fail(3, Fault::Dead);
    step(&mut trainer, &fake).unwrap();
    assert_exact(&trainer);
}

#[test]
fn any_number_of_workers_may_die_at_once() {
    for survivor in 1..=4 {
        let (mut trainer, fake) = running(&ring(), &recovering(), 3);
        let victims = Vec::from_iter((2..=4).filter(|id| *id != survivor));
        victims
            .iter()
            .for_each(|&victim| fake.fail(victim, Fault::Dead));
        assert_eq!(step(&mut trainer, &fake).unwrap().lost.len(), victims.len());
        step(&mut trainer, &fake).unwrap();
        assert_exact(&trainer);
    }
}

#[test]
fn a_card_may_die_unless_it_is_the_home() {
    let (mut trainer, fake) = start(&ring(), &recovering(), COLUMNS, devices(Kind::Cuda, 3));
    step(&mut trainer, &fake).unwrap();
    fake.fail(3, Fault::Dead);
    assert_eq!(step(&mut trainer, &fake).unwrap().lost.len(), 1);
    assert_exact(&trainer);
    fake.fail(1, Fault::Dead);
    let message = step(&mut trainer, &fake).unwrap_err().to_string();
    assert!(
        message.contains("home") && message.contains("checkpoint"),
        "{message}"
    );
}

#[test]
fn a_mistake_is_not_a_loss_and_is_not_tried_again() {
    let (mut trainer, fake) = running(&ring(), &recovering(), 2);
    let calls = AtomicUsize::new(0);
    let mut run = |mistake: &(dyn Fn() + Sync)| {
        calls.store(0, Relaxed);
        let outcome = trainer.step(RATE, pattern([6, WIDTH], 0), |net, x| {
            calls.fetch_add(1, Relaxed);
            mistake();
            Loss::mean(net.1.forward(x).mean())
        });
        assert_eq!(calls.load(Relaxed), 3);
        outcome.unwrap_err().to_string()
    };
    assert!(run(&|| panic!("my bug")).contains("my bug"));
    assert!(run(&|| fake.fail(2, Fault::OutOfMemory)).contains("out of memory"));
    fake.heal();
    assert!(run(&|| fake.fail(2, Fault::Panicked)).contains("the worker's log"));
    fake.restart();
    step(&mut trainer, &fake).unwrap();
    train_until_back(&mut trainer, &fake, 3);
    assert_exact(&trainer);
}
