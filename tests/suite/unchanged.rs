//! Only what has changed moves, and whatever has changed does.

use burn::module::{Lora, Param, ParamGroup, Quantizer};
use burn::nn::Linear;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::quantization::{Calibration, QuantScheme};
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, NotWrapped, ShardedOptimizer, Shared,
};

use crate::common::*;

const WIDTH: usize = 16;
const BASE: u64 = 4 * (WIDTH * WIDTH + WIDTH) as u64;
const ADAPTER: u64 = 4 * (2 * WIDTH + 2) as u64;

#[derive(Module, Debug)]
struct Tuned {
    base: Linear,
    adapter: Linear,
    temperature: f32,
}

impl Tuned {
    fn new(device: &Device) -> Self {
        Self {
            base: linear(WIDTH, WIDTH, 0, device).freeze(),
            adapter: linear(WIDTH, 2, 1, device),
            temperature: 1.0,
        }
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        self.adapter.forward(self.base.forward(x).tanh()) / self.temperature
    }

    fn loss(&self, x: Tensor<2>) -> Loss {
        Loss::mean(self.logits(x).square().mean())
    }
}

/// A home on each back end, since the CPU's own has a short cut for comparing tensors.
fn homes() -> [Device; 2] {
    [home(), ndarray().autodiff()]
}

fn measured<M: NotWrapped>(module: M) -> DataParallel<M> {
    let config = DataParallelConfig::new().with_report(true);
    config.init(module, mixed(2)).unwrap()
}

fn x(device: &Device) -> Tensor<2> {
    pattern([4, WIDTH], 0, device)
}

/// The bytes of weights that have moved since this was last asked.
fn moved(model: &DataParallel<impl Module>) -> u64 {
    let traffic = model.take_report().unwrap().traffic;
    traffic.first().map_or(0, |home| home.weight_bytes)
}

/// What a call moves. Its output is checked against that of the module at home.
#[track_caller]
fn moved_by_call(model: &DataParallel<Tuned>) -> u64 {
    let x = x(&model.base.weight.device());
    assert_close(
        &model.par_run(x.clone(), Tuned::logits).unwrap(),
        &model.logits(x),
    );
    moved(model)
}

#[test]
fn a_lora_step_moves_only_what_trains() {
    let lora = || Lora::new(2, 4.0).set_param_group(ParamGroup::from_predicate("weight"));
    for device in homes() {
        let mut model = measured(linear(WIDTH, WIDTH, 0, &device).apply_lora(lora()));
        let mut optim = AdamConfig::new().init();
        let adapters = 4 * 2 * 2 * WIDTH as u64;
        for expected in [BASE + adapters, adapters, adapters] {
            let step = model.par_backward(x(&device), |net, x| Loss::mean(net.forward(x).mean()));
            model = optim.step(0.1, model, step.unwrap().grads);
            assert_eq!(moved(&model), expected);
        }
    }
}

#[test]
fn frozen_weights_stay_with_a_sharded_optimizer_and_in_one_graph() {
    for device in homes() {
        let mut model = measured(Tuned::new(&device));
        let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
        for expected in [BASE + 2 * ADAPTER, ADAPTER, ADAPTER] {
            let grads = model.par_backward(x(&device), Tuned::loss).unwrap().grads;
            optim.step(0.1, &mut model, grads).unwrap();
            assert_eq!(moved(&model), expected);
        }
        assert_eq!(moved_by_call(&model.valid()), 0);
        assert_eq!([(); 2].map(|()| moved_by_call(&model)), [ADAPTER; 2]);
    }
}

#[test]
fn a_plain_field_and_a_validation_copy_move_nothing_and_a_swapped_adapter_moves_itself() {
    for device in homes() {
        let training = measured(Tuned::new(&device));
        let mut model = training.valid();
        assert_eq!(moved_by_call(&model), BASE + ADAPTER);
        model.temperature = 0.5;
        assert_eq!(moved_by_call(&model), 0);
        assert_eq!(moved_by_call(&training.valid()), 0);
        model.adapter = linear(WIDTH, 2, 7, &device).valid();
        assert_eq!(moved_by_call(&model), ADAPTER);
        model.set_devices([ndarray(), flex(), flex()]).unwrap();
        assert_eq!(moved_by_call(&model), 0);
    }
}

#[test]
fn the_smallest_change_reaches_every_replica() {
    let bits = |net: &Scale| net.w.to_data().into_bytes().to_vec();
    for device in homes() {
        let mut model = measured(Scale::new(1.0, &device).freeze());
        for value in [
            1.0 + f32::EPSILON,
            0.0,
            -0.0,
            f32::INFINITY,
            f32::MAX,
            1e-45,
            0.0,
        ] {
            // The same id, so that only the value tells.
            model.w = model.w.clone().map(|_| Tensor::from_data([value], &device));
            assert_eq!(
                model.par_each(|net, _, _| bits(net)).unwrap(),
                vec![bits(&model); 2]
            );
        }
    }
}

#[test]
fn int_and_quantized_parameters_are_kept_too() {
    let mut quantizer = Quantizer::new(Calibration::MinMax, QuantScheme::default());
    let layer = linear(WIDTH, WIDTH, 0, &flex()).quantize_weights(&mut quantizer);
    let ids = |end| Param::initialized(7.into(), Tensor::<1, Int>::arange(end - 4..end, &flex()));
    let mut model = measured((layer, ids(4), 1.0_f32));
    let check = |model: &DataParallel<(Linear, Param<Tensor<1, Int>>, f32)>| {
        let look = |net: &(Linear, Param<Tensor<1, Int>>, f32)| {
            (values(&net.0.weight.val().dequantize()), values(&net.1))
        };
        assert_eq!(
            model.par_each(|net, _, _| look(net)).unwrap(),
            vec![look(model); 2]
        );
        moved(model)
    };
    assert!(check(&model) > (WIDTH * WIDTH) as u64);
    model.2 = 0.5;
    assert_eq!(check(&model), 0);
    model.1 = ids(5);
    assert_eq!(check(&model), 4 * model.1.dtype().size() as u64);
}

#[test]
fn a_shared_input_is_sent_once_and_again_when_it_changes() {
    for device in homes() {
        let model = measured(Scale::new(1.0, &device).valid());
        let plain = device.clone().without_autodiff();
        let call = |teacher: &Linear, mask: &Tensor<2>| {
            let input = (x(&plain), Shared(teacher.clone()), Shared(mask.clone()));
            let output = model.par_run(input, |_, (x, teacher, mask)| teacher.forward(x) * mask.0);
            assert_close(
                &output.unwrap(),
                &(teacher.forward(x(&plain)) * mask.clone()),
            );
            moved(&model)
        };
        let [first, second] = [0, 1].map(|seed| linear(WIDTH, WIDTH, seed, &plain));
        let [mask, other] = [0, 1].map(|seed| pattern([1, WIDTH], seed, &plain));
        let mask_bytes = 4 * WIDTH as u64;
        assert_eq!(call(&first, &mask), 4 + BASE + mask_bytes);
        assert_eq!(call(&first, &mask), 0);
        assert_eq!(call(&first, &other), mask_bytes);
        assert_eq!(call(&second, &other), BASE);
    }
}

#[test]
fn a_panic_costs_no_copy() {
    let model = measured(Tuned::new(&flex()));
    assert_eq!(moved_by_call(&model), BASE + ADAPTER);
    assert_error(
        model.par_run(x(&flex()), |_, _| -> () { panic!("bad request") }),
        &["bad request"],
    );
    assert_eq!(moved_by_call(&model), 0);
}

#[test]
fn threads_that_make_the_first_call_at_once_make_one_copy() {
    for _ in 0..20 {
        let (model, start) = (measured(Tuned::new(&flex())), std::sync::Barrier::new(8));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    model.par_run(x(&flex()), Tuned::logits).unwrap();
                });
            }
        });
        assert_eq!(moved(&model), BASE + ADAPTER);
    }
}

#[cfg(feature = "remote")]
#[test]
#[ignore = "it needs 8 GB of memory, and `--release`"]
fn a_parameter_of_over_a_gibibyte_trains_on_a_server() {
    let server = crate::remote_faults::Server::start(1, None);
    let w = Param::from_tensor(Tensor::<1>::full([275_000_000], 2.0, &home()));
    // With a bucket that would not cut it.
    let config = DataParallelConfig::new().with_bucket_bytes(usize::MAX);
    for config in [DataParallelConfig::new(), config] {
        let model = config
            .init(Scale { w: w.clone() }, server.devices())
            .unwrap();
        let step = model.par_backward(column(&[3.0]), |net, x| {
            Loss::sum(net.w.val().slice(-1..) * x.sum())
        });
        let step = step.unwrap();
        let grad = step.grads.get::<1>(model.w.id).unwrap();
        assert_values(
            &Tensor::cat(vec![step.loss, grad.clone().slice(-2..), grad.sum()], 0),
            &[6., 0., 3., 3.],
        );
    }
}
