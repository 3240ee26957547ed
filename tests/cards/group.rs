//! Training in a group of processes on NCCL. Where there is one card they share it, under `one-card`.

use burn::module::{Lora, Param};
use burn::optim::{ModuleOptimizer, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn_data_parallel::{
    DataParallelConfig, Loss, ProcessGroup, Reduce, Trainer, TrainerConfig, all_reduce,
};

use crate::common::launch::passes;
use crate::common::*;
use crate::{cards, nccl};

pub(crate) type Net = Vec<Param<Tensor<1>>>;

/// Two processes on one card or two, and otherwise one fewer than there are cards, so that one has two.
pub(crate) fn size() -> usize {
    (cards().len() - 1).max(2)
}

pub(crate) fn devices(group: &ProcessGroup) -> Vec<Device> {
    if cards().len() == 1 {
        cards()
    } else {
        group.devices()
    }
}

/// The large tensors do not divide evenly among the cards, the small ones are not cut, and the last is not used.
fn net(device: &Device) -> Net {
    let layer =
        |(seed, len)| Param::from_tensor((pattern([len], seed, device) * 0.3 + 1.0).detach());
    [20_011, 20_011, 1, 20_011, 1, 50]
        .into_iter()
        .enumerate()
        .map(layer)
        .collect()
}

/// This loss has no matrix product, whose rounding on a card would hide a small error.
#[allow(clippy::ptr_arg, reason = "it is the module")]
pub(crate) fn loss(net: &Net, x: Tensor<2>) -> Tensor<1> {
    let layer = |x: Tensor<2>, weight: &Param<Tensor<1>>| (x * weight.val().unsqueeze()).tanh();
    let y = net[..5].iter().fold(x, layer);
    (y - 0.2).square().sum_dim(1).mean() * 0.01
}

fn optimizer() -> ModuleOptimizer {
    SgdConfig::new()
        .with_momentum(Some(MomentumConfig::new()))
        .init()
}

/// A trainer, and the bare model on the CPU that it must keep up with.
pub(crate) struct Run {
    pub(crate) trainer: Trainer<Net>,
    bare: Bare<Net>,
    rank: usize,
    home: Device,
}

impl Run {
    pub(crate) fn new(
        group: &ProcessGroup,
        devices: Vec<Device>,
        options: fn(DataParallelConfig) -> DataParallelConfig,
    ) -> Self {
        let config = DataParallelConfig::new()
            .with_group(group)
            .with_bucket_bytes(80_000)
            .with_report(true);
        let card = devices[0].clone().autodiff();
        let model = options(config).init(net(&card), devices).unwrap();
        Self {
            trainer: TrainerConfig::new().init(model, optimizer()).unwrap(),
            bare: Bare::new(net(&home()), optimizer()),
            rank: group.rank(),
            home: card,
        }
    }

    /// This process's part of a batch of which each has so many `rows`.
    pub(crate) fn own_rows(&self, rows: &[usize]) -> Option<Tensor<2>> {
        let (all, start) = (
            pattern([rows.iter().sum(), 1], 0, &self.home),
            rows[..self.rank].iter().sum::<usize>(),
        );
        (rows[self.rank] > 0).then(|| all.narrow(0, start, rows[self.rank]))
    }

    #[track_caller]
    pub(crate) fn step(&mut self, rows: &[usize]) {
        let own = self.own_rows(rows);
        let update = self
            .trainer
            .step_over(RATE, own, |net, x| Loss::mean(loss(net, x)));
        assert!(update.unwrap().applied);
        self.bare
            .step(|net| loss(net, pattern([rows.iter().sum(), 1], 0, &home())));
        assert_named_within(&state(self.trainer.model()), &state(&self.bare.net), 1e-5);
    }
}

#[test]
fn a_trainer_has_the_bare_weights_whatever_rows_the_processes_have() {
    passes(size(), &[], |group| {
        let mut run = Run::new(group, devices(group), |config| config);
        for first in [2, 2, 5, 0, 1, 2] {
            let mut rows = vec![2; group.size()];
            rows[0] = first;
            run.step(&rows);
        }
        assert_eq!(run.trainer.model().take_report().unwrap().warnings, [""; 0]);
    });
}

#[test]
fn par_backward_gives_the_bare_gradients() {
    passes(size(), &[], |group| {
        let run = Run::new(group, devices(group), |config| config);
        let (rows, bare) = (Vec::from_iter(2..2 + group.size()), net(&home()));
        let (own, model) = (run.own_rows(&rows).unwrap(), run.trainer.into_model());
        for _ in 0..2 {
            let step = model.par_backward(own.clone(), |net, x| Loss::mean(loss(net, x)));
            let oracle = loss(&bare, pattern([rows.iter().sum(), 1], 0, &home()));
            assert_gradients(&model, &step.unwrap().grads, &bare, oracle);
        }
    });
}

#[test]
fn statistics_are_those_of_all_rows() {
    passes(size(), &[], |group| {
        nccl::share_statistics(group, devices(group))
    });
}

#[test]
fn sharded_weights_train_as_the_bare_ones_whatever_branches_the_processes_take() {
    passes(size(), &[], |group| {
        type Matrices = Vec<Param<Tensor<2>>>;
        let matrices = |device: &Device| {
            let matrix =
                |seed| Param::from_tensor((pattern([101, 203], seed, device) * 0.3 + 1.0).detach());
            Vec::from_iter((0..3).map(matrix))
        };
        // A row above 0.5 skips the second layer. The maximum is an exchange among the weights' collectives.
        let loss = |net: &Matrices, row: f32, largest: Tensor<1>| {
            let layers = net
                .iter()
                .enumerate()
                .filter(|(at, _)| *at != 1 || row < 0.5);
            let y = layers.fold(largest.reshape([1, 1]) * row, |x, (_, weight)| {
                (x * weight.val()).tanh()
            });
            (y - 0.2).square().sum() * 0.01
        };
        let (card, folder) = (
            devices(group).remove(0).autodiff(),
            tempfile::tempdir().unwrap(),
        );
        let config = TrainerConfig::new().with_ema(0.0);
        let mut trainer = config
            .init_sharded(matrices(&card), group, &card, optimizer())
            .unwrap();
        let mut bare = Bare::new(matrices(&home()), optimizer());
        let path = folder.path().join("run.bpk");
        for (step, rows) in [
            [0.3, 0.4],
            [0.3, 0.7],
            [0.8, 0.2],
            [0.3, 0.0],
            [0.3, 0.7],
            [0.3, 0.4],
        ]
        .iter()
        .enumerate()
        {
            if step == 4 {
                trainer.apply_lora(Lora::new(2, 4.0)).unwrap();
                let start = trainer.ema().unwrap().unwrap().into_model().unwrap();
                bare.net = bare
                    .net
                    .apply_lora(Lora::new(2, 4.0))
                    .load_record(start.into_record());
                trainer
                    .save(&path)
                    .and_then(|()| trainer.load(&path))
                    .unwrap();
            }
            // A process whose row is 0 has no batch.
            let rows = Vec::from_iter(rows.iter().copied().filter(|row| *row > 0.0));
            let own = rows.get(group.rank()).copied();
            let batch = own.map(|row| Tensor::<1>::from_floats([row], &card));
            let f =
                |net: &Matrices, x| Loss::mean(loss(net, own.unwrap(), all_reduce(x, Reduce::Max)));
            assert!(trainer.step_over(RATE, batch, f).unwrap().applied);
            let largest = Tensor::from_floats([rows.iter().copied().fold(0.0, f32::max)], &home());
            bare.step(|net| {
                Tensor::cat(
                    rows.iter()
                        .map(|&row| loss(net, row, largest.clone()))
                        .collect(),
                    0,
                )
                .mean()
            });
        }
        let [found, expected] =
            [trainer.into_model().unwrap(), bare.net].map(|net| state(&net.unfreeze()));
        assert_named_within(&found, &expected, for_products(1e-4));
    });
}
