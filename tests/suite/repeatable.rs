//! Seeded runs. Each has a process to itself, since burn's generator is shared.

use std::time::Duration;

use burn::nn::{Dropout, DropoutConfig};
use burn_data_parallel::{DataParallelConfig, Exchange, Loss, Rows, SyncBatchNorm};

use crate::common::process::alone;
use crate::common::*;

/// The masks and the gradients of a step in which the replica with row `slow` is the slowest.
fn run(
    config: &DataParallelConfig,
    slow: usize,
    syncs: bool,
) -> (Vec<f64>, burn_data_parallel::NamedTensors) {
    let net = (
        Normed::<SyncBatchNorm>::new(&home()),
        DropoutConfig::new(0.5).init(),
    );
    let (model, input) = match syncs {
        true => (config.init(net, vec![flex(); 3]).unwrap(), 7),
        false => {
            let plain = Normed {
                norms: Vec::new(),
                ..net.0
            };
            (config.init((plain, net.1), vec![flex(); 3]).unwrap(), 13)
        }
    };
    flex().seed(3);
    let input = (pattern([input, 4], 0, &home()), Rows((0..input).collect()));
    let step = model.par_backward(
        input,
        |(net, dropout): &(Normed<SyncBatchNorm>, Dropout), (x, rows)| {
            let dawdle =
                || std::thread::sleep(Duration::from_millis(20 * u64::from(rows.contains(&slow))));
            dawdle();
            let x = dropout.forward(x);
            let y = if syncs {
                net.logits(x.clone())
            } else {
                net.layers[0].forward(x.clone())
            };
            dawdle();
            let y = dropout.forward(y).square();
            (Loss::mean(y.clone().mean()) + Loss::mean_over(y.mean(), 1 + rows[0])).with_output(x)
        },
    );
    let step = step.unwrap();
    (
        values(&step.output),
        model.named_gradients(&step.grads).unwrap(),
    )
}

#[test]
fn a_seed_gives_the_same_bits_whichever_replica_is_slower() {
    alone(&[], || {
        let config = DataParallelConfig::new().with_repeatable(true);
        for (config, syncs) in [(config.clone(), true), (config.with_micro_batch(2), false)] {
            let first = run(&config, 0, syncs);
            assert!(first.0.contains(&0.0));
            assert!(run(&config, 3, syncs) == first && run(&config, 6, syncs) == first);
        }
        let racing = DataParallelConfig::new();
        assert_ne!(run(&racing, 0, true).0, run(&racing, 6, true).0);
    });
}

#[test]
fn a_panic_leaves_nobody_waiting_for_a_turn_and_adaptive_shares_are_refused() {
    let config = DataParallelConfig::new().with_repeatable(true);
    let model = config.init(1.0_f32, mixed(3)).unwrap();
    for bad in 0..3 {
        let output = model.par_run(Rows(vec![0, 1, 2]), |_, rows| {
            assert!(rows[0] != bad, "bad row")
        });
        assert_error(output, &["bad row"]);
    }
    let both = config.with_adaptive_shares(true).init(1.0_f32, mixed(2));
    assert_error(both, &["`with_repeatable`", "`with_shares`"]);
}
