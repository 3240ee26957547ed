//! Whatever goes wrong in one process is an error in all, and nothing changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use burn::optim::SgdConfig;
use burn_data_parallel::{FaultKind, Reduce, all_reduce};

use super::*;

programs![
    a_failure_in_one_process_names_it_and_the_next_step_works,
    an_optimizer_that_fails_in_one_process_changes_no_weight_in_any,
    what_differs_between_processes_is_named
];

fn a_failure_in_one_process_names_it_and_the_next_step_works(group: &ProcessGroup) {
    for net in [Net::new, Net::normed] {
        let (mut trainer, mut bare) = (trainer(group, net()), Bare::new(net(), adamw()));
        for culprit in [0, 1, 2, SIZE, 2, 0] {
            let (all, own) = rows(group, culprit);
            let result = trainer.step(RATE, own.clone(), |net, batch| {
                let loss = net.mean_loss(batch);
                assert!(group.rank() != culprit, "bad data");
                loss
            });
            match culprit {
                // Nobody fails, so that the later calls overlap.
                SIZE => drop(bare.step(|net| net.loss(all))),
                _ => assert_blames(result, Some(culprit), &["bad data"]),
            }
            assert_same_state(trainer.model(), &bare.net);
        }
        let own = rows(group, 0).1;
        let lr = if group.rank() == 1 { f64::NAN } else { RATE };
        assert_blames(
            trainer.step(lr, own.clone(), Net::mean_loss),
            Some(1),
            &["learning rate is NaN"],
        );
        let labels = if group.rank() == 2 {
            own.1.clone().narrow(0, 0, 1)
        } else {
            own.1
        };
        assert_blames(
            trainer.step(RATE, (own.0, labels), Net::mean_loss),
            Some(2),
            &["cannot split"],
        );
        let ended = trainer.step_over(RATE, [], Net::mean_loss);
        assert!(matches!(ended, Err(Error::NoBatch)));
        assert_blames(
            trainer.save("Cargo.toml/run.bpk"),
            Some(0),
            &["Cargo.toml/run.bpk"],
        );
        assert_blames(
            trainer.load("/no/such/folder/run.bpk"),
            Some(0),
            &["/no/such/folder"],
        );
        step(group, &mut trainer, &mut bare);
    }
}

fn an_optimizer_that_fails_in_one_process_changes_no_weight_in_any(group: &ProcessGroup) {
    let is_broken = Arc::new(AtomicBool::new(false));
    let flag = is_broken.clone();
    let optimizer =
        optimizers::watched_descent(move |_, _| assert!(!flag.load(Relaxed), "bad optimizer"));
    let model = config(group).init(Net::new(), [flex()]).unwrap();
    let mut trainer = TrainerConfig::new().init(model, optimizer).unwrap();
    let mut bare = Bare::new(Net::new(), SgdConfig::new().init());
    for fails in [false, false, true, false] {
        let (all, own) = rows(group, 0);
        let result = trainer.step(RATE, own, |net, batch| {
            is_broken.store(fails && group.rank() == 1, Relaxed);
            net.mean_loss(batch)
        });
        is_broken.store(false, Relaxed);
        match fails {
            true => assert_blames(result, Some(1), &["bad optimizer"]),
            false => drop(bare.step(|net| net.loss(all))),
        }
        assert_same_state(trainer.model(), &bare.net);
    }
}

fn what_differs_between_processes_is_named(group: &ProcessGroup) {
    let is_odd = group.rank() == 2;
    let differs = |result: Result<(), Error>, words: &[&str]| {
        assert_blames(result, None, &[words, &["rank 2"]].concat())
    };
    let init = |config: DataParallelConfig, net| config.init(net, [flex()]).map(drop);
    let width = if is_odd { 7 } else { 6 };
    differs(
        init(config(group), Mlp::wide(width, &home())),
        &["`hidden.weight`", "[4, 6]", "[4, 7]"],
    );
    differs(
        init(config(group).with_micro_batch(width), Mlp::new(&home())),
        &["with_micro_batch"],
    );

    let dropout = burn::nn::DropoutConfig::new(width as f64 / 10.0).init();
    differs(
        config(group).init(dropout, [flex()]).map(drop),
        &["`prob: 0.6`", "`prob: 0.7`"],
    );

    let own = || rows(group, 0).1;
    let try_step = |config: TrainerConfig, optimizer, lr: f64| {
        let mut trainer = config.init(join(group, Net::new()), optimizer).unwrap();
        let result = trainer.step(lr, own(), Net::mean_loss).map(drop);
        assert_eq!(state(trainer.model()), state(&Net::new()));
        result
    };
    let (plain, number) = (TrainerConfig::new, width as f64);
    differs(
        try_step(plain(), adamw(), number),
        &["learning rate 6", "learning rate 7"],
    );
    differs(
        try_step(plain().with_clip_norm(number), adamw(), RATE),
        &["with_clip_norm"],
    );
    let decay = AdamWConfig::new()
        .with_weight_decay(width as f32 / 100.0)
        .init();
    differs(try_step(plain(), decay, RATE), &["the same optimizer"]);

    let (mut trainer, mut bare) = (trainer(group, Net::new()), Bare::new(Net::new(), adamw()));
    step(group, &mut trainer, &mut bare);
    let folder = tempfile::tempdir().unwrap();
    let result = match is_odd {
        true => trainer.save(folder.path().join("run.bpk")),
        false => trainer.step(RATE, own(), Net::mean_loss).map(drop),
    };
    differs(result, &["`step`", "`save`"]);
    let terms = |net: &Net, batch| {
        if is_odd {
            net.two_terms(batch)
        } else {
            net.mean_loss(batch)
        }
    };
    differs(trainer.step(RATE, own(), terms).map(drop), &["2 terms"]);
    // From its second call on it overlaps, and the others are at their gradients when one stops.
    for stops in [false, true] {
        let result = trainer.step(0.0, own(), |net, batch| {
            if is_odd && stops {
                drop(all_reduce(batch.0.clone().max(), Reduce::Max));
            }
            net.mean_loss(batch)
        });
        if stops {
            differs(result.map(drop), &["`all_reduce`"]);
        }
    }

    let middle = trainer.model().middle.clone();
    let nudged = middle
        .weight
        .clone()
        .map(|all| all.slice_fill([3..4, 5..6], 9.0).detach().require_grad());
    let changes = [
        (middle.clone().freeze(), "frozen"),
        (
            Linear {
                weight: nudged,
                ..middle.clone()
            },
            "checksum",
        ),
    ];
    for (changed, word) in changes {
        if is_odd {
            trainer.model_mut().middle = changed;
        }
        differs(
            trainer.step(RATE, own(), Net::mean_loss).map(drop),
            &["`middle.weight`", word],
        );
    }
    trainer.model_mut().middle = middle;
    assert!(trainer.step(RATE, own(), Net::mean_loss).unwrap().applied);

    let [model, other] = [(); 2].map(|()| join(group, Net::new()));
    differs(
        [&model, &other][usize::from(is_odd)]
            .par_backward(own(), Net::mean_loss)
            .map(drop),
        &["wrapped in"],
    );
    let grads = model.par_backward(own(), Net::mean_loss).unwrap().grads;
    let model = SgdConfig::new().init().step(number / 1e3, model, grads);
    differs(
        model.par_backward(own(), Net::mean_loss).map(drop),
        &["checksum", "learning rate"],
    );
}

/// The last process returns after one step.
pub(super) fn leave_early(group: &ProcessGroup) {
    let (mut trainer, mut bare) = (trainer(group, Net::new()), Bare::new(Net::new(), adamw()));
    step(group, &mut trainer, &mut bare);
    let last = group.size() - 1;
    if group.rank() != last {
        assert_blames(
            trainer.step(RATE, rows(group, 0).1, Net::mean_loss),
            Some(last),
            &["has left"],
        );
        assert_blames(group.barrier(), Some(last), &["has left"]);
        assert_same_state(trainer.model(), &bare.net);
    }
}

#[test]
fn a_process_that_returns_early_is_named() {
    on_threads(SIZE, leave_early);
}

#[test]
fn a_panic_outside_a_call_ends_the_others_and_is_passed_on() {
    let program = |group: ProcessGroup| {
        assert!(group.rank() != 1, "the first cause");
        group.barrier().unwrap();
    };
    let panic = std::panic::catch_unwind(|| ProcessGroup::threads(SIZE, program)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"the first cause"));
}

/// The last process is in `freeze` when the others reach their timeout.
pub(super) fn wait_for_the_frozen(group: &ProcessGroup, freeze: impl Fn() + Sync) {
    let config = config(group).with_timeout(Duration::from_secs(5));
    let mut trainer = TrainerConfig::new()
        .init(config.init(Net::normed(), [flex()]).unwrap(), adamw())
        .unwrap();
    // The first process has no batch, and waits for the second, which is not at fault.
    let result = trainer.step_over(RATE, deal(&[0, 2, 2], group.rank(), 0).1, |net, batch| {
        if group.rank() == 2 {
            freeze();
        }
        net.mean_loss(batch)
    });
    assert!(
        matches!(
            result,
            Err(Error::Group {
                kind: Some(FaultKind::Lost),
                ..
            })
        ),
        "{result:?}"
    );
    if group.rank() != 2 {
        assert_blames(result, Some(2), &["did not answer", "with_timeout"]);
        assert_blames(group.barrier(), Some(2), &["did not answer"]);
    }
    assert_eq!(state(trainer.model()), state(&Net::normed()));
}

#[test]
fn a_frozen_process_is_named_after_the_timeout() {
    let others_are_done = std::sync::Barrier::new(SIZE);
    on_threads(SIZE, move |group| {
        wait_for_the_frozen(group, || _ = others_are_done.wait());
        if group.rank() != 2 {
            others_are_done.wait();
        }
    });
}
