//! Outputs, gradients, steps and state.

use burn::nn::{BatchNorm, BatchNormConfig, Embedding};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, Mean, Rows, Shared, Sum, TrainerConfig,
};

use super::{Setup, assert_placed, setups};
use crate::common::*;

#[test]
fn each_shard_runs_on_its_own_device_and_the_output_comes_home() {
    for setup in setups() {
        let (model, rows) = (setup.wrap(Mlp::new).valid(), setup.replicas.len());
        let x = |device: &Device| batch(rows, 0, &device.clone().without_autodiff()).0;
        let output = model.par_run(x(&setup.home), |net, x| {
            assert_placed(net, &x);
            (Rows(vec![x.device()]), net.logits(x))
        });
        let (devices, logits) = output.unwrap();
        assert_eq!(*devices, setup.replicas);
        setup.assert_home(&[logits.device()]);
        assert_close(&logits, &Mlp::new(&flex()).logits(x(&flex())));
    }
}

type Path = fn(&DataParallel<Mlp>, Tensor<2>, Tensor<1, Int>) -> (Tensor<1>, GradientsParams);

fn placed_logits(net: &Mlp, x: Tensor<2>) -> Tensor<2> {
    assert_placed(net, &x);
    net.logits(x)
}

fn check_steps(path: Path) {
    for setup in setups() {
        let (mut model, mut bare) = (setup.wrap(Mlp::new), Mlp::new(&home()));
        let [mut optim, mut bare_optim] = [(); 2].map(|()| AdamConfig::new().init());
        for seed in 0..3 {
            let (x, y) = batch(setup.rows(), seed, &setup.home);
            let (loss, grads) = path(&model, x, y);
            let grad = grads.get::<2>(model.head.weight.id).unwrap();
            setup.assert_home(&[loss.device(), grad.device()]);

            let oracle = || bare.loss(batch(setup.rows(), seed, &home()));
            assert_close(&loss, &oracle());
            assert_gradients(&model, &grads, &bare, oracle());
            let bare_grads = gradients(&bare, oracle());
            model = optim.step(0.01, model, grads);
            bare = bare_optim.step(0.01, bare, bare_grads);
        }
        assert_same_state(&model, &bare);
        setup.assert_home(&model.devices());
    }
}

#[test]
fn steps_with_one_graph_per_replica() {
    check_steps(|model, x, y| {
        let loss = |net: &Mlp, (x, y)| Loss::mean(cross_entropy(placed_logits(net, x), y));
        let step = model.par_backward((x, y), loss).unwrap();
        (step.loss, step.grads)
    });
}

#[test]
fn steps_with_one_graph() {
    check_steps(|model, x, y| {
        let loss = cross_entropy(model.par_run(x, placed_logits).unwrap(), y);
        (loss.clone(), gradients(model, loss))
    });
}

#[test]
fn steps_with_a_gathered_loss() {
    check_steps(|model, x, y| {
        let step = model.par_backward_gathered(x, placed_logits, |_, z| cross_entropy(z, y));
        let step = step.unwrap();
        (step.loss, step.grads)
    });
}

#[test]
fn batch_norm_statistics_come_home_and_serve_inference() {
    for setup in setups() {
        let norm = |device: &Device| BatchNormConfig::new(4).init(device);
        let (model, bare) = (setup.wrap(norm), norm(&home()));
        let x = |seed, device: &Device| batch(setup.rows(), seed, device).0 + 3.0;
        model
            .par_run(x(0, &setup.home), BatchNorm::forward)
            .unwrap();
        let loss = |net: &BatchNorm, x| Loss::sum(net.forward(x).sum());
        model.par_backward(x(1, &setup.home), loss).unwrap();
        let _ = [0, 1].map(|seed| bare.forward(x(seed, &home())));
        assert_close(&model.running_mean.value(), &bare.running_mean.value_sync());
        setup.assert_home(&model.devices());

        let (model, x) = (model.valid(), x(2, &setup.home).without_autodiff());
        let output = model.par_run(x.clone(), BatchNorm::forward).unwrap();
        assert_close(&output, &BatchNorm::forward(&model, x));
    }
}

#[test]
fn int_bool_and_shared_inputs() {
    let table = |device: &Device| Embedding {
        weight: linear(3, 4, 0, device).weight,
    };
    let input = |rows, device: &Device| {
        let (x, ids) = batch(rows, 0, device);
        (ids, x.greater_elem(0.0), Shared(linear(4, 2, 1, device)))
    };
    let run =
        |net: &Embedding,
         (ids, mask, head): (Tensor<1, Int>, Tensor<2, Bool>, Shared<nn::Linear>)| {
            let x = net.forward(ids.clone().unsqueeze_dim(1)).squeeze_dim(1);
            let y = head.forward(x.mask_fill(mask.clone(), 0.0));
            let summary = (Mean(y.clone().mean()), Sum(mask.clone().int().sum()));
            (y.square().mean(), (ids, mask, summary))
        };
    for setup in setups() {
        let (model, bare) = (setup.wrap(table), table(&home()));
        let step = model.par_backward(input(setup.rows(), &setup.home), |net, input| {
            let (loss, output) = run(net, input);
            Loss::mean(loss).with_output(output)
        });
        let (step, (loss, oracle)) = (step.unwrap(), run(&bare, input(setup.rows(), &home())));
        let (ids, mask, (mean, count)) = step.output;
        setup.assert_home(&[ids.device(), mask.device(), mean.device(), count.device()]);
        assert_close(&ids, &oracle.0);
        assert_close(&mask, &oracle.1);
        assert_close(&mean, &oracle.2.0);
        assert_close(&count, &oracle.2.1);
        assert_gradients(&model, &step.grads, &bare, loss);
    }
}

#[test]
fn a_panic_names_its_device_and_the_next_call_works() {
    for setup in setups() {
        let model = setup.wrap(Mlp::new);
        let last = setup.replicas.len() - 1;
        let result = model.par_each(|_, index, _| assert_ne!(index, last, "on purpose"));
        assert_eq!(
            assert_error(result, &["on purpose"]).device(),
            setup.replicas.last()
        );
        let step = model.par_backward(batch(setup.rows(), 0, &setup.home), Mlp::mean_loss);
        assert_eq!(step.unwrap().grads.len(), 4);
    }
}

/// Trains beside the bare model, with gradients clipped to `clip`, and resumes from a checkpoint midway.
fn check_trainer(setup: &Setup, wrapper: DataParallelConfig, clip: f64) {
    let folder = tempfile::tempdir().unwrap();
    let (adam, net) = (AdamConfig::new().init(), |on: &Device| Mlp::wide(150, on));
    let config = TrainerConfig::new().with_clip_norm(clip);
    let mut trainer = config
        .init(setup.wrap_with(wrapper, net), adam.clone())
        .unwrap();
    let mut bare = Bare::new(net(&home()), adam);
    bare.clip = clip;
    for seed in 0..3 {
        let data = |on: &Device| batch(setup.rows(), seed, on);
        let update = trainer
            .step(RATE, data(&setup.home), Mlp::mean_loss)
            .unwrap();
        let expected = bare.step(|net| net.loss(data(&home())));
        assert_within(
            &[update.loss, update.grad_norm],
            &expected,
            for_products(1e-3),
        );
        if seed == 1 {
            trainer.save(folder.path().join("run")).unwrap();
            trainer.load(folder.path().join("run")).unwrap();
        }
    }
    setup.assert_home(&trainer.model().devices());
    assert_trained_alike(&state(trainer.model()), &state(&bare.net), 1e-3);
}

#[test]
fn a_trainer_clips_resumes_and_ends_at_the_bare_weights() {
    for setup in setups() {
        check_trainer(&setup, DataParallelConfig::new(), 0.5);
    }
}

/// With CUDA cards or workers beside the home, these buckets are stepped on during the backward pass.
#[test]
fn a_trainer_with_small_buckets_ends_at_the_bare_weights() {
    for setup in setups() {
        check_trainer(
            &setup,
            DataParallelConfig::new().with_bucket_bytes(1024),
            1e6,
        );
    }
}
