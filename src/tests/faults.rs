//! A fault on each device, at each moment of a step in turn.

use std::time::Duration;

use super::*;
use crate::FaultKind;
use crate::tests::fake::Fault;

/// Makes a step in which `victim` gets `fault`, at every `stride`th moment, and gives the errors. Each must
/// name the victim and leave the model as it was. Workers are tried with inboxes, and then without.
fn at_every_moment(
    kind: Kind,
    victim: usize,
    fault: Fault,
    path: Path,
    stride: usize,
) -> Vec<Error> {
    // Sound replicas wait for each other by this clock too, and a busy machine holds them up.
    let config = ring().with_timeout(Duration::from_millis(if fault == Fault::Silent {
        500
    } else {
        10_000
    }));
    let (mut refuses_inboxes, mut errors) = (false, Vec::new());
    let mut moments = (0..).step_by(stride);
    loop {
        let moment = moments.next().unwrap();
        let (model, fake) = wrap(&config, Net::new(), devices(kind, 4));
        fake.world.lock().refuses_inboxes = refuses_inboxes;
        let before = state(&model);
        fake.fail_after(moment, victim, fault);
        let outcome = gradients(&model, &fake, path);
        fake.assert_sound();
        if !fake.heal() {
            assert!(moment > 10);
            if kind != Kind::Remote || std::mem::replace(&mut refuses_inboxes, true) {
                return errors;
            }
            moments = (0..).step_by(stride);
            continue;
        }
        let oracle = Net::new();
        let oracle = oracle
            .named_gradients(&bare_gradients(&oracle, batch(&model)))
            .unwrap();
        let outcome = outcome.map(|grads| model.named_gradients(&grads).unwrap());
        match outcome {
            // The fault came after the device had finished its work.
            Ok(grads) => assert_close(&grads, &oracle),
            Err(error) => {
                let is_named = matches!(&error, Error::Device { name, .. } if name.ends_with(&format!("fake:{victim}")));
                assert!(is_named, "{error}");
                errors.push(error);
                assert_eq!(state(&model), before);
                let retried = gradients(&model, &fake, path).unwrap();
                assert_close(&model.named_gradients(&retried).unwrap(), &oracle);
            }
        }
    }
}

#[track_caller]
fn assert_all(errors: &[Error], expected: FaultKind, words: &[&str]) {
    assert!(!errors.is_empty());
    for error in errors {
        assert!(
            matches!(error, Error::Device { kind, .. } if *kind == expected),
            "{error}"
        );
        assert!(
            words.iter().all(|word| error.to_string().contains(word)),
            "{error}"
        );
    }
}

#[test]
fn a_full_card_is_an_error_with_its_cure_and_leaves_nobody_waiting() {
    let words = &["out of memory", "`with_micro_batch`", "`with_shares`"];
    for (victim, path) in [1, 2, 4]
        .into_iter()
        .zip(PATHS)
        .chain([(3, Path::Separate)])
    {
        let errors = at_every_moment(Kind::Cuda, victim, Fault::OutOfMemory, path, 1);
        assert_all(&errors, FaultKind::OutOfMemory, words);
    }
}

#[test]
fn a_card_or_a_worker_that_never_answers_is_lost_within_the_timeout() {
    for kind in [Kind::Cuda, Kind::Remote] {
        let errors = at_every_moment(kind, 3, Fault::Silent, Path::Separate, 4);
        assert_all(&errors, FaultKind::Lost, &["within 500ms"]);
    }
}

#[test]
fn a_dead_worker_is_named_and_takes_no_other_with_it() {
    for victim in 2..=4 {
        let errors = at_every_moment(Kind::Remote, victim, Fault::Dead, Path::Separate, 1);
        assert_all(&errors, FaultKind::Lost, &["the connection is closed"]);
    }
}

#[test]
fn a_worker_whose_operation_panics_is_not_lost() {
    let errors = at_every_moment(Kind::Remote, 3, Fault::Panicked, Path::Separate, 8);
    assert_all(&errors, FaultKind::Panicked, &["the worker's log"]);
}

#[test]
fn a_missed_request_is_made_up_for() {
    let errors = at_every_moment(Kind::Remote, 3, Fault::LostWakeup, Path::Separate, 6);
    assert!(errors.is_empty(), "{errors:?}");
}

#[test]
fn a_sharded_optimizer_loses_no_state_at_any_moment() {
    let run = |moment: Option<usize>| {
        let (mut model, fake) = wrap(&ring(), Net::new(), devices(Kind::Cuda, 3));
        let (mut sharded, mut has_failed) =
            (ShardedOptimizer::new(AdamConfig::new().init()), false);
        for step in 0..3 {
            let named = model
                .named_gradients(&gradients(&model, &fake, Path::Separate).unwrap())
                .unwrap();
            let [first, again] = [(); 2].map(|()| model.gradients_from(&named).unwrap());
            moment
                .filter(|_| step == 1)
                .inspect(|&at| fake.fail_after(at, 2, Fault::OutOfMemory));
            let outcome = sharded.step(0.01, &mut model, first);
            fake.heal();
            if outcome.is_err() {
                has_failed = true;
                sharded.step(0.01, &mut model, again).unwrap();
            }
        }
        (state(&model), has_failed)
    };
    let (calm, mut failures) = (run(None).0, 0);
    for (weights, has_failed) in (0..24).map(Some).map(run) {
        assert_close(&weights, &calm);
        failures += usize::from(has_failed);
    }
    assert!((4..24).contains(&failures), "{failures}");
}

#[test]
fn a_slow_worker_changes_no_bit() {
    let run = |slow: usize| {
        let (model, fake) = wrap(&ring(), Net::new(), devices(Kind::Remote, 4));
        fake.fail_after(0, slow, Fault::Slow(Duration::from_millis(2)));
        model
            .named_gradients(&gradients(&model, &fake, Path::Separate).unwrap())
            .unwrap()
    };
    assert!(run(2) == run(3) && run(3) == run(4));
}
