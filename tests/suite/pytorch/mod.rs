//! PyTorch's names and layout, and a real PyTorch party.

mod checkpoints;
mod hub;
mod layers;

use std::path::{Path, PathBuf};
use std::process::Command;

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{Exchange, Loss, NamedTensors, SyncBatchNorm};

use crate::common::*;

/// A file that `make.py` in its folder has written with PyTorch.
fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/pytorch")
        .join(name)
}

fn prefixed(named: &NamedTensors, prefix: &str) -> NamedTensors {
    let rename = |(name, data): (_, &TensorData)| (format!("{prefix}{name}"), data.clone());
    named.iter().map(rename).collect()
}

#[test]
fn names_and_layout_are_pytorchs_and_convert_back() {
    let model = wrap(Normed::<SyncBatchNorm>::new(&home()), 2);
    let theirs = state(&model).to_pytorch(&model).unwrap();
    let norm = theirs
        .names()
        .filter_map(|name| name.strip_prefix("norms.0."));
    assert!(norm.eq(["bias", "running_mean", "running_var", "weight"]));
    assert_eq!(
        theirs["layers.1.weight"],
        model.layers[1].weight.val().transpose().into_data()
    );
    assert_eq!(theirs.from_pytorch(&model).unwrap(), state(&model));

    let mut both = theirs;
    both.extend(state(&model));
    assert_error(both.from_pytorch(&model), &["`norms.0.gamma`", "both"]);
}

#[test]
fn files_as_people_save_them_load_to_the_same_result() {
    let net = Normed::<BatchNorm>::new(&flex());
    for prefix in ["", "module.", "module.module.", "module._orig_mod."] {
        for (dtype, tolerance) in [(DType::F32, 0.0), (DType::F16, 1e-3), (DType::BF16, 1e-2)] {
            let mut file = state(&net).to_pytorch(&net).unwrap();
            file.iter_mut()
                .for_each(|(_, data)| *data = data.clone().convert_dtype(dtype));
            file.insert(
                "norms.0.num_batches_tracked",
                TensorData::new(vec![9_i64], [0_usize; 0]),
            );
            let file = NamedTensors::from_bytes(&prefixed(&file, prefix).to_bytes().unwrap());

            let mut loaded = Normed::<BatchNorm>::new(&flex());
            loaded.layers[1] = linear(5, 5, 9, &flex());
            loaded
                .set_parameters(&file.unwrap().from_pytorch(&loaded).unwrap())
                .unwrap();
            assert_named_within(&state(&loaded), &state(&net), tolerance);
        }
    }
}

#[derive(Module, Debug)]
struct HasModule {
    module: Scale,
    other: Option<Scale>,
}

#[test]
fn a_field_that_is_really_called_module_survives() {
    for other in [None, Some(Scale::new(2.0, &flex()))] {
        let net = HasModule {
            module: Scale::new(1.0, &flex()),
            other,
        };
        for prefix in ["", "module.", "module.module."] {
            assert_eq!(
                prefixed(&state(&net), prefix).from_pytorch(&net).unwrap(),
                state(&net)
            );
        }
    }
}

/// The twin of `Net` in `tests/torch_party.py`.
#[derive(Module, Debug)]
struct Party {
    conv: Conv2d,
    norm: SyncBatchNorm,
    square: Linear,
    layer_norm: LayerNorm,
    head: Linear,
}

impl Party {
    fn new() -> Self {
        Self {
            conv: Conv2dConfig::new([1, 2], [3, 3]).init(&home()),
            norm: BatchNormConfig::new(2).init(&home()).into(),
            square: LinearConfig::new(8, 8).init(&home()),
            layer_norm: LayerNormConfig::new(8).init(&home()),
            head: LinearConfig::new(8, 3).init(&home()),
        }
    }

    fn loss(&self, (x, y): (Tensor<4>, Tensor<1, Int>)) -> Tensor<1> {
        let x = self.norm.forward(self.conv.forward(x)).tanh().flatten(1, 3);
        cross_entropy(
            self.head
                .forward(self.layer_norm.forward(self.square.forward(x))),
            y,
        )
    }
}

#[test]
#[ignore = "needs DP_TEST_PYTHON to name a Python with torch and safetensors"]
fn a_pytorch_party_and_a_rust_party_agree() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(format!("{name}.safetensors"));
    let mut model = wrap(Party::new(), 2);
    let (x, y) = (pattern([7, 1, 4, 4], 0, &home()), batch(7, 0, &home()).1);
    let step = model.par_backward((x.clone(), y.clone()), |net, b| Loss::mean(net.loss(b)));
    let grads = model.named_gradients(&step.unwrap().grads).unwrap();

    let send = |name, named: &NamedTensors| named.to_pytorch(&model).unwrap().save(file(name));
    send("weights", &model.named_parameters().unwrap()).unwrap();
    send("rust_gradients", &grads).unwrap();
    NamedTensors::from([("x", x.into_data()), ("y", y.into_data())])
        .save(file("batch"))
        .unwrap();
    let python = std::env::var("DP_TEST_PYTHON").expect("DP_TEST_PYTHON is not set");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/torch_party.py");
    assert!(
        Command::new(python)
            .arg(script)
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );

    let receive = |name| {
        NamedTensors::load(file(name))
            .unwrap()
            .from_pytorch(&model)
            .unwrap()
    };
    let (their_grads, their_state) = (receive("torch_gradients"), receive("state_dict"));
    assert_named_gradients(&their_grads, &grads, 1e-5);

    // Each party has now stepped with the other's gradients.
    let grads = model.gradients_from(&their_grads).unwrap();
    model = SgdConfig::new().init().step(0.1, model, grads);
    let mut twin = Party::new();
    twin.set_parameters(&their_state).unwrap();
    let [ours, theirs] = [model.named_parameters(), twin.named_parameters()].map(Result::unwrap);
    assert_named_within(&theirs, &ours, 1e-5);
    let means = [&model.norm, &twin.norm].map(|norm| values(&norm.running_mean.value()));
    assert_within(&means[0], &means[1], 1e-5);
}
