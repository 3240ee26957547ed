//! A cost model of the `Trainer`'s step, and what it predicts for machines that we cannot time.

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::optim::GradientsParams;
use burn::prelude::*;

use crate::common::{take_turns, timed};
use crate::table::Table;
use crate::train::{SERIAL, TRAINER};

/// Times are in seconds.
#[derive(Clone, Copy)]
struct Setting {
    ranks: f64,
    bytes: f64,
    compute: f64,
    /// The bytes per second of the slowest link, each way.
    bandwidth: f64,
    /// What the one thread that issues all transfers spends on each.
    per_transfer: f64,
    /// What a collective spends on waiting for answers, and a bucket on the optimizer.
    fixed: f64,
    /// The least that a rank owns of a bucket.
    share: f64,
}

/// The two small times are read from the timeline of one step on eight hosts.
const LINKS: Setting = Setting {
    ranks: 8.0,
    bytes: 4.21e6,
    compute: 0.62,
    bandwidth: 25e6,
    per_transfer: 0.7e-3,
    fixed: 15e-3,
    share: 262_144.0,
};

impl Setting {
    fn buckets(&self) -> f64 {
        let most = (512.0 / self.ranks.powi(2)).min(8.0);
        (self.bytes / self.share / self.ranks.max(4.0))
            .min(most)
            .floor()
            .max(1.0)
    }

    /// A reduce-scatter, the optimizer and an all-gather, for this fraction of the model.
    fn bucket(&self, fraction: f64) -> f64 {
        let wire = fraction * self.bytes * (self.ranks - 1.0) / self.ranks / self.bandwidth;
        2.0 * (wire + self.ranks * (self.ranks - 1.0) * self.per_transfer) + 3.0 * self.fixed
    }

    fn step(&self, buckets: f64) -> f64 {
        let (mut ready, mut started, mut done) = (self.compute / 3.0, 0.0_f64, 0.0_f64);
        for bucket in 0..buckets as usize {
            let fraction = if bucket == 0 { 1.0 } else { 2.0 } / (2.0 * buckets - 1.0);
            // A replica on a server goes on only once its last bucket has been taken.
            ready = ready.max(started) + fraction * self.compute * 2.0 / 3.0;
            started = ready.max(done);
            done = started + self.bucket(fraction);
        }
        done
    }
}

/// Prints the model's times beside those that were measured.
pub(crate) fn check(table: &Table) {
    println!("The cost model's step time in ms, and the measured one");
    for name in [TRAINER, SERIAL] {
        print!("{name:24}");
        for &hosts in table.hosts.iter().filter(|&&hosts| hosts > 1) {
            let setting = Setting {
                ranks: hosts.into(),
                ..LINKS
            };
            let buckets = if name == SERIAL {
                1.0
            } else {
                setting.buckets()
            };
            print!(
                "{:9.0} {:<5.0}",
                setting.step(buckets) * 1e3,
                table.ms(name, hosts)
            );
        }
        println!();
    }
    println!();
}

/// The time to issue the forward and backward passes of 12 transformer layers, which are so narrow here
/// that computing them takes next to nothing.
fn issue_time(device: &Device) -> f64 {
    let device = device.clone().autodiff();
    let net = TransformerEncoderConfig::new(4, 4, 2, 12).init(&device);
    let step = move || {
        let y = net.forward(TransformerEncoderInput::new(Tensor::ones(
            [1, 2, 4],
            &device,
        )));
        drop(GradientsParams::from_grads(y.mean().backward(), &net));
        device.sync().expect("a device");
    };
    take_turns(9, vec![("step", timed(Box::new(step)))]).median("step") / 1e3
}

/// `devices` are the CPU and a worker.
pub(crate) fn print(devices: &[Device]) {
    const CORES: f64 = 32.0;
    const FLOPS: f64 = 100e12;
    let [local, remote] = [0, 1].map(|index| issue_time(&devices[index]));
    println!(
        "Measured: issuing one replica's passes takes {:.0} ms locally, and {:.0} ms to a worker",
        local * 1e3,
        remote * 1e3
    );
    println!("Predicted, in bf16 at 100 TFLOP/s per card, from a trainer with {CORES} cores:");
    for (model, weights, tokens) in [
        ("RoBERTa-base", 125e6, 32.0 * 512.0),
        ("GPT-2", 124e6, 8.0 * 1024.0),
    ] {
        let compute = 6.0 * weights * tokens / FLOPS;
        // The home's link also carries the masters, so it is as busy as in f32.
        let work = Setting {
            bytes: 4.0 * weights,
            compute,
            ..LINKS
        };
        let cards = Setting {
            bandwidth: 20e9,
            per_transfer: 25e-6,
            fixed: 0.5e-3,
            share: 2_097_152.0,
            ..work
        };
        let machines = Setting {
            ranks: 64.0,
            bandwidth: 12.5e9,
            ..work
        };
        for (name, setting, issue) in [
            ("8 cards on PCIe", cards, local),
            ("64 cards at 100 Gbit/s", machines, remote),
        ] {
            // Each replica issues on a thread of its own, and a remote one keeps a second busy.
            let threads = setting.ranks * if issue == remote { 2.0 } else { 1.0 };
            let issuing = issue * (threads / CORES).max(1.0);
            let step = Setting {
                compute: compute.max(issuing),
                ..setting
            }
            .step(setting.buckets());
            let transfers = 2.0 * setting.buckets() * setting.ranks * (setting.ranks - 1.0);
            println!(
                "{model:13}{name:24}{:5.1}x: {:5.0} ms for {:3.0} of compute; issuing takes {:4.0} for \
                 operations and {:4.0} for transfers",
                setting.ranks * compute / step,
                step * 1e3,
                compute * 1e3,
                issuing * 1e3,
                transfers * setting.per_transfer * 1e3,
            );
        }
    }
}
