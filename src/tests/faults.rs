//! A fault on each device, at each moment of a step in turn.

use std::time::Duration;

use super::*;
use crate::runtime::fake::Fault;

/// Runs `check` with the outcome of a step in which `victim` gets `fault`, at every `stride`th moment.
/// Servers are tried with inboxes, and then without.
fn at_every_moment(
    kind: Kind,
    (victim, fault): (usize, Fault),
    path: Path,
    stride: usize,
    check: impl Fn(Result<NamedTensors, Error>),
) {
    let config = ring().with_timeout(Duration::from_millis(if fault == Fault::Silent {
        40
    } else {
        10_000
    }));
    let mut refuses_inboxes = false;
    let mut moments = (0..).step_by(stride);
    while let Some(moment) = moments.next() {
        let (model, fake) = wrap(&config, Net::new(), devices(kind, 4));
        fake.world.lock().refuses_inboxes = refuses_inboxes;
        let before = state(&model);
        fake.fail_after(moment, victim, fault);
        let outcome = gradients(&model, &fake, path);
        fake.assert_sound();
        if !fake.heal() {
            assert!(moment > 10);
            if kind != Kind::Remote || std::mem::replace(&mut refuses_inboxes, true) {
                return;
            }
            moments = (0..).step_by(stride);
            continue;
        }
        let oracle = Net::new();
        let oracle = oracle
            .named_gradients(&bare_gradients(&oracle, batch(&model)))
            .unwrap();
        let outcome = outcome.map(|grads| model.named_gradients(&grads).unwrap());
        match &outcome {
            // The fault came when the device had done its part.
            Ok(grads) => assert_close(grads, &oracle),
            Err(_) => {
                assert_eq!(state(&model), before);
                let retried = gradients(&model, &fake, path).unwrap();
                assert_close(&model.named_gradients(&retried).unwrap(), &oracle);
            }
        }
        check(outcome);
    }
}

fn fails_with(words: &'static [&str]) -> impl Fn(Result<NamedTensors, Error>) {
    move |outcome| {
        let Err(error) = outcome else { return };
        assert!(matches!(error, Error::Device { .. }), "{error}");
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
        at_every_moment(
            Kind::Cuda,
            (victim, Fault::OutOfMemory),
            path,
            1,
            fails_with(words),
        );
    }
}

#[test]
fn a_card_that_never_answers_is_an_error_within_the_timeout() {
    at_every_moment(
        Kind::Cuda,
        (3, Fault::Silent),
        Path::Separate,
        4,
        fails_with(&["within 40ms"]),
    );
}

/// Only the dead server's own reads say that its connection is closed.
#[test]
fn a_dead_server_is_named_and_takes_no_other_with_it() {
    for victim in 2..=4 {
        let words = &["the connection is closed"];
        at_every_moment(
            Kind::Remote,
            (victim, Fault::Dead),
            Path::Separate,
            1,
            fails_with(words),
        );
    }
}

#[test]
fn a_stopped_server_is_an_error_within_the_timeout() {
    at_every_moment(
        Kind::Remote,
        (3, Fault::Silent),
        Path::Separate,
        4,
        fails_with(&["within 40ms"]),
    );
}

#[test]
fn a_missed_request_is_made_up_for() {
    let succeeds = |outcome: Result<_, _>| drop(outcome.unwrap());
    at_every_moment(
        Kind::Remote,
        (3, Fault::LostWakeup),
        Path::Separate,
        6,
        succeeds,
    );
}

#[test]
fn a_slow_server_changes_no_bit() {
    let run = |slow: usize| {
        let (model, fake) = wrap(&ring(), Net::new(), devices(Kind::Remote, 4));
        fake.fail_after(0, slow, Fault::Slow(Duration::from_millis(2)));
        model
            .named_gradients(&gradients(&model, &fake, Path::Separate).unwrap())
            .unwrap()
    };
    assert!(run(2) == run(3) && run(3) == run(4));
}
