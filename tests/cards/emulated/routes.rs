//! Which way tensors take between cards.

use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Loss, ProcessGroup, TrainerConfig};

use super::{COUNTING, cost_of, counters};
use crate::common::process::alone;
use crate::common::*;
use crate::{cards, nccl};

/// Trains for two steps, and gives the report's warnings.
fn train(group: &ProcessGroup, devices: Vec<Device>) -> Vec<String> {
    let (rows, home) = (devices.len(), devices[0].clone().autodiff());
    let config = DataParallelConfig::new()
        .with_group(group)
        .with_report(true);
    let model = config.init(Scale::new(1.0, &home), devices).unwrap();
    let sgd = SgdConfig::new().init();
    let mut trainer = TrainerConfig::new().init(model, sgd).unwrap();
    for _ in 0..2 {
        let x = Tensor::<1>::ones([rows], &home);
        let loss = |net: &Scale, x: Tensor<1>| Loss::mean((net.w.val() * x).mean());
        trainer.step(0.25, x, loss).unwrap();
    }
    assert_eq!(values(&trainer.model().w.val()), [0.5]);
    trainer.model().take_report().unwrap().warnings
}

/// Checks that training takes the host's route, and that the one warning has these `words`.
#[track_caller]
fn assert_through_the_host(group: &ProcessGroup, devices: Vec<Device>, words: &[&str]) {
    let warnings = train(group, devices);
    let has_words = |warning: &String| words.iter().all(|word| warning.contains(word));
    assert!(
        warnings.len() == 1 && has_words(&warnings[0]),
        "{warnings:?}"
    );
    assert!(counters().iter().all(|card| card["nccl_bytes"] == 0));
}

/// burn's transfer between two cards, which uses NCCL's send and receive, can hang when a card is full.
#[test]
fn models_on_the_same_cards_share_a_communicator_and_never_use_burns_transfer() {
    alone(&[COUNTING], || {
        for _ in 0..2 {
            assert_eq!(train(&ProcessGroup::alone(), cards()), [""; 0]);
        }
        for card in counters() {
            // The trial, and the gradients and the weights of four steps.
            assert_eq!(
                [card["nccl_starts"], card["nccl_jobs"], card["nccl_pairs"]],
                [1, 9, 0]
            );
        }
    });
}

fn assert_statistics_stay_on_the_cards(group: &ProcessGroup, devices: Vec<Device>) {
    nccl::share_statistics(group, devices.clone());
    let cost = cost_of(|| nccl::share_statistics(group, devices));
    // Three calls of `all_reduce`, and a `SyncBatchNorm` takes two forward and one backward.
    assert!(cost.iter().all(|card| card["all_reduces"] == 6), "{cost:?}");
}

#[test]
fn statistics_stay_on_the_cards_of_one_process() {
    alone(&[COUNTING], || {
        assert_statistics_stay_on_the_cards(&ProcessGroup::alone(), cards())
    });
}

#[test]
fn a_stalled_call_is_an_error_and_the_next_one_works() {
    // The trial has six calls, and a step two.
    alone(&[COUNTING, ("EMULATED_NCCL_STALLS", "10")], || {
        train(&ProcessGroup::alone(), cards());
        let home = cards()[0].clone().autodiff();
        let config = DataParallelConfig::new().with_timeout(std::time::Duration::from_secs(10));
        let model = config.init(Scale::new(1.0, &home), cards()).unwrap();
        let x = Tensor::<1>::ones([cards().len()], &home);
        let step = || model.par_backward(x.clone(), |net, x| Loss::mean((net.w.val() * x).mean()));
        let error = assert_error(
            step(),
            &[
                "NCCL did not finish within 10s",
                "BURN_DATA_PARALLEL_NO_NCCL",
            ],
        );
        assert!(matches!(error, burn_data_parallel::Error::Nccl { .. }));
        assert_eq!(
            values(&step().unwrap().grads.get::<1>(model.w.id).unwrap()),
            [1.0]
        );
        assert_eq!(counters()[0]["nccl_starts"], 2);
    });
}

#[test]
fn a_variable_turns_nccl_off() {
    alone(&[COUNTING, ("BURN_DATA_PARALLEL_NO_NCCL", "1")], || {
        assert_through_the_host(
            &ProcessGroup::alone(),
            cards(),
            &["BURN_DATA_PARALLEL_NO_NCCL"],
        );
    });
}

#[test]
#[ignore = "it needs cards without NCCL"]
fn without_nccl_the_report_says_so_with_the_cure() {
    alone(&[COUNTING], || {
        assert_through_the_host(
            &ProcessGroup::alone(),
            cards(),
            &["`libnccl.so.2`", "library path"],
        );
    });
}

#[cfg(feature = "mpi")]
mod in_a_group {
    use super::*;
    use crate::common::launch::{launch, passes, text};

    #[test]
    fn statistics_stay_on_the_cards() {
        passes(cards().len(), &[COUNTING], |group| {
            assert_statistics_stay_on_the_cards(group, group.devices())
        });
    }

    #[test]
    fn all_take_the_host_and_say_why_once_if_nccl_fails_to_start_in_one() {
        let variables = [COUNTING, ("EMULATED_NCCL_FAILS", "1")];
        let output = launch(2, &variables, |group| {
            for _ in 0..2 {
                let card = vec![cards().remove(group.rank())];
                assert_through_the_host(group, card, &["in rank 1", "NCCL_DEBUG"]);
            }
        });
        if let Some(output) = output {
            let text = text(&output);
            assert!(
                output.status.success() && text.matches("through the host: in rank 1").count() == 2,
                "{text}"
            );
        }
    }

    #[test]
    fn cards_beside_a_cpu_take_the_host() {
        passes(2, &[COUNTING], |group| {
            let devices = [cards(), vec![flex()]];
            assert_eq!(train(group, devices[group.rank()].clone()), [""; 0]);
            assert!(group.rank() == 1 || counters().iter().all(|card| card["nccl_starts"] == 0));
        });
    }
}
