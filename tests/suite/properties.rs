//! Any number of rows on any number of replicas gives the answer of one device.

use burn::optim::{SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn_data_parallel::{Along, DataParallelConfig, Loss, Rows, gather, scatter};
use proptest::prelude::*;

use crate::common::*;

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn gather_undoes_scatter(rows in 1..=40_usize, replicas in 1..=8_usize) {
        let (x, classes) = batch(rows, 0, &flex());
        let (mask, turned) = (x.clone().greater_elem(0.0), Along::<1, _>(x.clone().transpose()));
        let input = (x, classes, mask, turned, Rows((0..rows).collect()));
        let shards = scatter(input.clone(), &mixed(replicas)).unwrap();
        prop_assert_eq!(shards.len(), replicas.min(rows));
        prop_assert!(shards[0].rows - shards[shards.len() - 1].rows <= 1);

        let output = gather(shards, &flex()).unwrap();
        prop_assert_eq!(output.0.into_data(), input.0.into_data());
        prop_assert_eq!(values(&output.1), values(&input.1));
        prop_assert_eq!(output.2.into_data(), input.2.into_data());
        prop_assert_eq!(output.3.to_data(), input.3.to_data());
        prop_assert_eq!(output.4, input.4);
    }

    #[test]
    fn training_equals_the_bare_module(
        rows in 1..=40_usize,
        replicas in 1..=8_usize,
        one_graph: bool,
    ) {
        let (mut model, mut bare) = (wrap(Mlp::new(&home()), replicas), Mlp::new(&home()));
        let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        let (mut optim, mut bare_optim) = (sgd.init(), sgd.init());
        for seed in 0..3 {
            let (x, y) = batch(rows, seed, &home());
            let (logits, loss, grads) = if one_graph {
                let logits = model.par_run(x.clone(), Mlp::logits).unwrap();
                let loss = cross_entropy(logits.clone(), y.clone());
                (logits, loss.clone(), gradients(&model, loss))
            } else {
                let step = model.par_backward((x.clone(), y.clone()), |net, (x, y)| {
                    net.mean_loss((x.clone(), y)).with_output(net.logits(x))
                }).unwrap();
                (step.output, step.loss, step.grads)
            };
            let oracle = || bare.loss((x.clone(), y.clone()));
            assert_close(&logits, &bare.logits(x.clone()));
            assert_close(&loss, &oracle());
            assert_gradients(&model, &grads, &bare, oracle());

            let bare_grads = gradients(&bare, oracle());
            model = optim.step(0.1, model, grads);
            bare = bare_optim.step(0.1, bare, bare_grads);
        }
        assert_same_state(&model, &bare);
    }

    #[test]
    fn shares_and_micro_batches_do_not_change_the_gradient(
        rows in 1..=40_usize,
        shares in prop::collection::vec(prop_oneof![Just(0.0), 0.01..10.0], 1..=8)
            .prop_filter("one share is positive", |shares| shares.iter().any(|&s| s > 0.0)),
        micro_batch in 1..=12_usize,
        min_shard in 1..=4_usize,
        bucket_bytes in 1..200_usize,
    ) {
        let model = DataParallelConfig::new()
            .with_shares(shares.clone())
            .with_micro_batch(micro_batch)
            .with_min_shard(min_shard)
            .with_bucket_bytes(bucket_bytes)
            .init(Mlp::new(&home()), mixed(shares.len()))
            .unwrap();
        let (bare, (x, y)) = (Mlp::new(&home()), batch(rows, 1, &home()));

        // Row 0 is of class 1, which counts; rows of class 2 stand for padding.
        let token_loss = |net: &Mlp, (x, y): (Tensor<2>, Tensor<1, Int>)| {
            let real = y.not_equal_elem(2).float();
            let losses = net.logits(x).square().sum_dim(1).flatten::<1>(0, 1);
            ((losses * real.clone()).sum() / real.clone().sum(), real.sum())
        };
        let step = model.par_backward((x.clone(), y.clone()), |net, shard| {
            assert!(shard.0.dims()[0] <= micro_batch);
            let (loss, count) = token_loss(net, shard);
            Loss::weighted(loss, count)
        }).unwrap();
        let (oracle, _) = token_loss(&bare, (x.clone(), y.clone()));
        assert_close(&step.loss, &oracle);
        assert_gradients(&model, &step.grads, &bare, oracle);

        let loss = |_: &Mlp, logits| cross_entropy(logits, y.clone());
        let step = model.par_backward_gathered(x.clone(), Mlp::logits, loss).unwrap();
        assert_gradients(&model, &step.grads, &bare, bare.loss((x, y)));
    }
}
