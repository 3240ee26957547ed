//! A cost model of the `Trainer`'s step on CUDA cards in bf16, and what it predicts for machines that we cannot time.
//!
//! The counts are those of a step on emulated cards, and only the cost of a message is measured here. Times are in seconds.

use std::time::Instant;

use burn_data_parallel::ProcessGroup;

/// NCCL's bus bandwidth between A100 cards over PCIe, from <https://github.com/NVIDIA/nccl-tests/issues/178>.
const PCIE: f64 = 20e9;
/// NCCL's bus bandwidth between A100 cards over NVLink, from <https://github.com/NVIDIA/nccl-tests/issues/149>.
const NVLINK: f64 = 200e9;
/// NCCL's bus bandwidth between A100 cards over InfiniBand, from <https://github.com/NVIDIA/nccl-tests/issues/119>.
/// That run had three machines, and more may reach less.
const INFINIBAND: f64 = 96e9;

/// The model assumes a card's speed, its memory's bandwidth, and the times of one hop of NCCL's ring and of one wait for a card.
const FLOPS: f64 = 100e12;
const MEMORY_BANDWIDTH: f64 = 1.5e12;
const HOP: f64 = 3e-6;
const WAIT: f64 = 100e-6;

/// The host waits for the loss, the norm and the optimizer, and twice in each of the two jobs of NCCL that nothing hides.
const WAITS: f64 = 7.0;
/// The group's exchanges that nothing hides: the opening, the cards, their owners, the last bucket, the
/// losses, the norm, the list of new weights and the vote.
const EXCHANGES: f64 = 8.0;

struct Setting {
    cards: f64,
    processes: f64,
    bandwidth: f64,
    weights: f64,
    /// The time of one batch's forward and backward passes.
    compute: f64,
}

impl Setting {
    /// The time in which so many bytes of each weight go once around the ring.
    fn lap(&self, bytes: f64) -> f64 {
        (self.cards - 1.0) * (bytes * self.weights / self.cards / self.bandwidth + HOP)
    }

    /// How long the gradients take beyond the backward pass, which makes one bucket after another.
    fn gradients(&self) -> f64 {
        let buckets = match self.processes {
            1.0 => 8.0,
            processes => (1024.0 / processes).clamp(4.0, 16.0).floor(),
        };
        let backward = self.compute * 2.0 / 3.0;
        let ready = |bucket: u32| backward * f64::from(bucket) / buckets;
        let send = |free: f64, bucket| ready(bucket).max(free) + self.lap(2.0 / buckets);
        (1..=buckets as u32).fold(0.0, send) - backward
    }

    /// Adam reads and writes 28 bytes for each weight of a card's share, and the cast to bf16 six for every weight.
    fn update(&self) -> f64 {
        (28.0 / self.cards + 6.0) * self.weights / MEMORY_BANDWIDTH + WAITS * WAIT
    }

    fn print(&self, model: &str, per_message: f64) {
        let control = EXCHANGES * (self.processes - 1.0) * per_message;
        let costs = [self.gradients(), self.lap(4.0), self.update(), control];
        let share = |batches: f64| {
            let compute = batches * self.compute;
            100.0 * compute / (compute + costs.iter().sum::<f64>())
        };
        let [gradients, weights, update, control] = costs.map(|cost| cost * 1e3);
        println!(
            "{model:13}{:4} cards,{:4} processes,{:4} GB/s:{:3.0}% of linear, or{:3.0}% with 16 batches; ms of compute \
             {:.0}, gradients {gradients:.1}, weights {weights:.1}, update {update:.1}, control {control:.1}",
            self.cards,
            self.processes,
            self.bandwidth / 1e9,
            share(1.0),
            share(16.0),
            self.compute * 1e3,
        );
    }
}

/// Prints a core's time to send one message and to receive one, from barriers among so many processes that the cores
/// are never idle.
pub(crate) fn measure_messages(group: &ProcessGroup) {
    let mut times = [(); 15].map(|()| {
        let start = Instant::now();
        (0..20).for_each(|_| group.barrier().expect("a barrier"));
        start.elapsed() / 20
    });
    times.sort();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let messages = group.size() * (group.size() - 1);
    if group.is_main() {
        println!(
            "{}",
            times[times.len() / 2].as_secs_f64() * cores as f64 / messages as f64
        );
    }
}

pub(crate) fn print(per_message: f64) {
    println!(
        "Measured: {:.0} µs per message. All else is predicted.",
        per_message * 1e6
    );
    for (model, weights, tokens) in [
        ("RoBERTa-base", 125e6, 32.0 * 512.0),
        ("GPT-2", 124e6, 8.0 * 1024.0),
    ] {
        for (cards, processes, bandwidth) in [
            (8.0, 1.0, PCIE),
            (8.0, 1.0, NVLINK),
            (64.0, 8.0, INFINIBAND),
            (64.0, 64.0, INFINIBAND),
            (512.0, 64.0, INFINIBAND),
            (512.0, 512.0, INFINIBAND),
        ] {
            let setting = Setting {
                cards,
                processes,
                bandwidth,
                weights,
                compute: 6.0 * weights * tokens / FLOPS,
            };
            setting.print(model, per_message);
        }
    }
}
