//! What `SyncBatchNorm`, repeatable runs, adaptive shares and a gathered loss cost or gain.

use std::time::Instant;

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss};

use crate::common::{Cnn, Job, Transformer, Workload, cross_entropy};
use crate::common::{bare_step, on_threads, take_turns, timed, wrapped_step};
use crate::{home, wrap};

const ROUNDS: usize = 21;

pub(crate) fn sync_batch_norm() {
    let (config, data) = (crate::common::config(), || Cnn::data(Cnn::ROWS, &home()));
    let wrapped = |net| timed(wrapped_step(wrap(&config, net), data()));
    let times = take_turns(
        ROUNDS,
        vec![
            (
                "bare",
                timed(on_threads(1, bare_step(Cnn::new(&home()), data()))),
            ),
            ("plain", wrapped(Cnn::new(&home()))),
            ("sync", wrapped(Cnn::new(&home()).synchronised())),
        ],
    );
    let (to_plain, to_bare) = (times.speed("sync", "plain"), times.speed("sync", "bare"));
    println!(
        "cnn with SyncBatchNorm: {to_plain} of its speed with BatchNorm, {to_bare} of one core"
    );
}

pub(crate) fn repeatable() {
    let wrapped = |repeatable| {
        let model = wrap(
            &DataParallelConfig::new().with_repeatable(repeatable),
            Transformer::new(&home()),
        );
        timed(wrapped_step(
            model,
            Transformer::data(Transformer::ROWS, &home()),
        ))
    };
    let times = take_turns(
        ROUNDS,
        vec![("plain", wrapped(false)), ("repeatable", wrapped(true))],
    );
    println!(
        "transformer with `with_repeatable`: {} of its speed without",
        times.speed("repeatable", "plain")
    );
}

/// A training step in which the second of two replicas takes three times as long as it needs.
fn lopsided(config: &DataParallelConfig) -> Job {
    let devices = [Device::flex(), Device::flex()];
    let model = config
        .init(Transformer::new(&home()), devices)
        .expect("a wrapper");
    let slow = model
        .par_each(|_, _, _| std::thread::current().id())
        .expect("threads")[1];
    let data = Transformer::data(Transformer::ROWS, &home());
    Box::new(move || {
        let step = model.par_backward(data.clone(), |net, data| {
            // Two more forward and backward passes, whose results are dropped.
            let extra = if std::thread::current().id() == slow {
                2
            } else {
                0
            };
            (0..extra).for_each(|_| drop(net.loss(data.clone()).backward()));
            Loss::mean(net.loss(data))
        });
        step.expect("a step");
    })
}

pub(crate) fn adaptive_shares() {
    let splits = [
        ("16:16", 16.0),
        ("22:10", 22.0),
        ("23:9", 23.0),
        ("24:8", 24.0),
        ("25:7", 25.0),
        ("26:6", 26.0),
    ];
    let fixed = |fast| lopsided(&DataParallelConfig::new().with_shares(vec![fast, 32.0 - fast]));
    let mut contenders = Vec::from(splits.map(|(name, fast)| (name, timed(fixed(fast)))));
    let mut adaptive = lopsided(&DataParallelConfig::new().with_adaptive_shares(true));
    let start = Instant::now();
    (0..14).for_each(|_| adaptive());
    let learning = start.elapsed();
    contenders.push(("adaptive", timed(adaptive)));

    let times = take_turns(ROUNDS, contenders);
    let by_time = |a: &&str, b: &&str| times.median(a).total_cmp(&times.median(b));
    let best = splits
        .map(|(name, _)| name)
        .into_iter()
        .min_by(by_time)
        .expect("a split");
    println!(
        "with one replica three times slower, after 14 calls ({learning:.1?}) adaptive shares run at \
         {} of the best fixed split ({best}), and {} of an equal one",
        times.speed("adaptive", best),
        times.speed("adaptive", "16:16"),
    );
}

fn contrastive(embeddings: Tensor<2>) -> Tensor<1> {
    let rows = Tensor::arange(0..embeddings.dims()[0] as i64, &embeddings.device());
    cross_entropy(embeddings.clone().matmul(embeddings.transpose()), rows)
}

pub(crate) fn coupled_loss() {
    type Model = DataParallel<Transformer>;
    fn one_graph(model: &Model, output: Tensor<2>) -> GradientsParams {
        GradientsParams::from_grads(contrastive(output).backward(), model)
    }
    let job = |gradients: fn(&Model, Tensor<2>) -> GradientsParams| -> Job {
        let mut model = wrap(&DataParallelConfig::new(), Transformer::new(&home()));
        let (x, mut optim) = (
            Transformer::data(Transformer::ROWS, &home()).0,
            AdamConfig::new().init(),
        );
        Box::new(move || model = optim.step(1e-4, model.clone(), gradients(&model, x.clone())))
    };
    let bare = job(|model, x| one_graph(model, model.logits(x)));
    let joined = job(|model, x| {
        one_graph(
            model,
            model.par_run(x, Transformer::logits).expect("logits"),
        )
    });
    let gathered = job(|model, x| {
        let step = model.par_backward_gathered(x, Transformer::logits, |_, z| contrastive(z));
        step.expect("a step").grads
    });
    let jobs = [
        ("bare", on_threads(1, bare)),
        ("joined", joined),
        ("gathered", gathered),
    ];
    let times = take_turns(ROUNDS, jobs.map(|(name, job)| (name, timed(job))).into());
    println!(
        "transformer with a contrastive loss, over one core: par_backward_gathered {}, par_run {}",
        times.speed("gathered", "bare"),
        times.speed("joined", "bare"),
    );
}
