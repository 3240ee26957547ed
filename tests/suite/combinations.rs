//! A model, a loss, devices and options, all drawn together.

use burn::module::RunningState;
use burn::nn::{BatchNormConfig, Linear};
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Loss, Reduce, SyncBatchNorm, all_reduce};
use proptest::prelude::*;

use crate::common::*;

#[derive(Module, Debug)]
struct Net {
    layers: Vec<Linear>,
    norm: Option<SyncBatchNorm>,
    highest: Option<RunningState<Tensor<1>>>,
}

impl Net {
    /// Each layer is frozen or not. The last one always trains.
    fn new(frozen: &[bool], has_norm: bool, has_observer: bool) -> Self {
        let layer = |(seed, &is_frozen): (usize, &bool)| match linear(4, 4, seed, &home()) {
            layer if is_frozen => layer.freeze(),
            layer => layer,
        };
        Self {
            layers: frozen
                .iter()
                .chain(&[false])
                .enumerate()
                .map(layer)
                .collect(),
            norm: has_norm.then(|| {
                BatchNormConfig::new(4)
                    .with_epsilon(0.1)
                    .init(&home())
                    .into()
            }),
            highest: has_observer
                .then(|| RunningState::new(Tensor::full([1], f32::NEG_INFINITY, &home()))),
        }
    }

    /// Each term with its declaration.
    fn terms(&self, (x, mask): (Tensor<2>, Tensor<2>), kinds: &[u8]) -> Vec<(Tensor<1>, Loss)> {
        let mut y = (self.layers.iter()).fold(x, |x, layer| layer.forward(x).tanh());
        if let Some(norm) = &self.norm {
            y = norm.forward(y);
        }
        if let Some(highest) = &self.highest {
            highest.update(
                highest
                    .value_sync()
                    .max_pair(all_reduce(y.clone().max().detach(), Reduce::Max)),
            );
        }
        let (count, y) = (mask.clone().sum(), (y + 0.5).exp());
        let masked = || (y.clone() * mask.clone()).sum() / count.clone().clamp_min(1.0);
        let term = |kind: &u8| {
            let value = match kind {
                0 => y.clone().mean(),
                1 => y.clone().sum() * 0.1,
                2 | 3 => masked(),
                _ => self.layers.last().unwrap().weight.val().square().sum(),
            };
            (
                value.clone(),
                match kind {
                    1 => Loss::sum(value),
                    2 => Loss::mean_over(value, count.clone().into_scalar::<f32>() as usize),
                    3 => Loss::weighted(value, count.clone()),
                    _ => Loss::mean(value),
                },
            )
        };
        kinds.iter().map(term).collect()
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn any_combination_gives_the_bare_modules_answer(
        (frozen, has_norm, has_observer) in (prop::collection::vec(any::<bool>(), 0..3), any::<bool>(), any::<bool>()),
        kinds in prop::collection::vec(0..5_u8, 1..4),
        replicas in prop::collection::vec((any::<bool>(), 1..4_u8), 1..6),
        mut counted in prop::collection::vec(any::<bool>(), 3..12),
        (micro_batch, min_shard, repeatable, bucket) in (1..6_usize, 1..4_usize, any::<bool>(), 1..200_usize),
    ) {
        counted[1] = true;
        let mut config = DataParallelConfig::new()
            .with_shares(replicas.iter().map(|replica| replica.1.into()).collect())
            .with_min_shard(min_shard)
            .with_repeatable(repeatable)
            .with_bucket_bytes(bucket);
        if !has_norm && !has_observer {
            config = config.with_micro_batch(micro_batch);
        }
        let devices = replicas.iter().map(|replica| if replica.0 { flex() } else { ndarray() });
        let bare = Net::new(&frozen, has_norm, has_observer);
        let model = config.init(Net::new(&frozen, has_norm, has_observer), devices).unwrap();

        let mask = column(&Vec::from_iter(counted.iter().map(|&is| f32::from(is)))).repeat_dim(1, 4);
        let input = (pattern([counted.len(), 4], 0, &home()), mask);
        let loss = |net: &Net, input| net.terms(input, &kinds).into_iter().map(|t| t.1).reduce(|a, b| a + b).unwrap();
        model.par_verify_backward(input.clone(), loss).unwrap();
        let step = model.par_backward(input.clone(), loss).unwrap();

        let oracle = bare.terms(input, &kinds).into_iter().map(|t| t.0).reduce(Tensor::add).unwrap();
        assert_close(&step.loss, &oracle);
        assert_gradients(&model, &step.grads, &bare, oracle);
        assert_same_state(&model, &bare);
    }
}
