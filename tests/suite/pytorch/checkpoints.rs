//! Whole checkpoints, in the files and under the names that PyTorch's tools give them.

use burn::module::{Param, ParamId};
use burn::nn::norm::Normalization;

use super::*;

/// The twin of `Net` in `make.py`.
#[derive(Module, Debug)]
struct Net {
    encoder: Linear,
    norm: Normalization,
    gain: Param<Tensor<1>>,
    order: Param<Tensor<1, Int>>,
}

impl Net {
    fn new() -> Self {
        Self {
            encoder: linear(3, 3, 0, &flex()),
            norm: BatchNormConfig::new(3).init(&flex()).into(),
            gain: Param::from_data([1.0], &flex()),
            order: Param::initialized(ParamId::new(), Tensor::arange(0..3, &flex())),
        }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let y = self.norm.forward(self.encoder.forward(x));
        y.select(1, self.order.val()) * self.gain.val().unsqueeze()
    }
}

const INDEX: &str = "net.safetensors.index.json";

fn load(name: &str) -> NamedTensors {
    NamedTensors::load(fixture(name)).unwrap()
}

#[test]
fn every_kind_of_file_gives_pytorchs_output_on_every_replica() {
    let io = load("net_io.safetensors");
    let [x, y] = ["x", "y"].map(|name| Tensor::<2>::from_data(io[name].clone(), &flex()));
    let torch_files = ["net.pt", "net_legacy.pt", "net.ckpt"];
    for file in [INDEX]
        .iter()
        .chain(torch_files.iter().filter(|_| cfg!(feature = "pytorch")))
    {
        let mut model = wrap(Net::new(), 2);
        model.par_run(x.clone(), Net::forward).unwrap();
        model
            .set_parameters(&load(file).from_pytorch(&model).unwrap())
            .unwrap();
        assert_close(&model.par_run(x.clone(), Net::forward).unwrap(), &y);

        let theirs = load(INDEX);
        assert_eq!(
            theirs.from_pytorch(&model).unwrap()["gain"],
            state(&model)["gain"]
        );
        let theirs = theirs.names().filter(|name| !name.ends_with("tracked"));
        assert!(model.export_pytorch().unwrap().names().eq(theirs));
    }
}

#[test]
fn what_stands_beside_the_weights_is_passed_over() {
    let weights = |file| load(file).from_pytorch(&Net::new()).unwrap();
    assert_eq!(weights("extras.safetensors"), weights(INDEX));
    if cfg!(feature = "pytorch") {
        for file in ["extras.pt", "extras_legacy.pt", "extras_cured.pt"] {
            assert_eq!(weights(file), weights(INDEX), "{file}");
        }
    }
}

/// The bytes are what `torch.save` writes without zip for `{"phases": ones(2, dtype=complex128), "w": tensor([1., 2.])}`.
#[cfg(feature = "pytorch")]
#[test]
fn a_complex128_tensor_in_an_old_file_does_not_shift_the_tensors_after_it() {
    let bytes = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.\x80\x02}q\0(X\x10\0\0\0protocol_version\
        q\x01M\xe9\x03X\r\0\0\0little_endianq\x02\x88X\n\0\0\0type_sizesq\x03}q\x04(X\x05\0\0\0shortq\x05K\x02\
        X\x03\0\0\0intq\x06K\x04X\x04\0\0\0longq\x07K\x04uu.\x80\x02}q\0(X\x06\0\0\0phasesq\x01\
        ctorch._utils\n_rebuild_tensor_v2\nq\x02((X\x07\0\0\0storageq\x03ctorch\nComplexDoubleStorage\nq\x04\
        X\x0e\0\0\x0094436677662704q\x05X\x03\0\0\0cpuq\x06K\x02Ntq\x07QK\0K\x02\x85q\x08K\x01\x85q\t\x89\
        ccollections\nOrderedDict\nq\n)Rq\x0btq\x0cRq\rX\x01\0\0\0wq\x0eh\x02((h\x03ctorch\nFloatStorage\nq\x0f\
        X\x0e\0\0\x0094436751138112q\x10h\x06K\x02Ntq\x11QK\0K\x02\x85q\x12K\x01\x85q\x13\x89h\n)Rq\x14tq\x15Rq\x16u.\
        \x80\x02]q\0(X\x0e\0\0\x0094436677662704q\x01X\x0e\0\0\x0094436751138112q\x02e.\
        \x02\0\0\0\0\0\0\0\0\0\0\0\0\0\xf0?\0\0\0\0\0\0\0\0\0\0\0\0\0\0\xf0?\0\0\0\0\0\0\0\0\
        \x02\0\0\0\0\0\0\0\0\0\x80?\0\0\0@";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let expected = NamedTensors::from([("w", TensorData::from([1.0_f32, 2.0]))]);
    assert_eq!(NamedTensors::load(&file).unwrap(), expected);
}

#[test]
fn an_import_reaches_frozen_parameters_and_says_what_it_left() {
    let mut net = Net::new().train().freeze();
    let theirs = load(INDEX)
        .rename(|name| format!("model.{}", name.replace("gain", "scale")))
        .unwrap();
    let imported = net.import_pytorch(&theirs).unwrap();
    assert_eq!(imported.missing, ["gain"]);
    assert_eq!(
        imported.skipped,
        ["model.norm.num_batches_tracked", "model.scale"]
    );
    assert_eq!(imported.loaded.len(), 7);
    assert_eq!(
        net.export_pytorch().unwrap()["encoder.weight"],
        theirs["model.encoder.weight"]
    );
    assert!(!net.encoder.weight.is_require_grad());
}

#[test]
fn an_import_that_fails_changes_nothing() {
    let mut net = Net::new();
    let before = net.export_pytorch().unwrap();
    for (name, data, problem) in [
        (
            "gain",
            TensorData::from([1.0_f32, 2.0]),
            "`gain` has shape [2], not [1]",
        ),
        (
            "order",
            TensorData::from([0.5_f32; 3]),
            "`order` has type F32",
        ),
        ("order", TensorData::from([0, 1, u64::MAX]), "do not fit"),
        (
            "encoder.module.bias",
            TensorData::from([0.0_f32; 3]),
            "both its names",
        ),
    ] {
        let mut theirs = load(INDEX);
        theirs.insert(name, data);
        assert_error(net.import_pytorch(&theirs), &[problem]);
    }
    assert_error(
        net.import_pytorch(&prefixed(&before, "student.")),
        &["`student.`"],
    );
    assert_error(
        net.import_pytorch(&NamedTensors::new()),
        &["nothing to load"],
    );
    assert_error(
        before.clone().rename(|_| "one".into()),
        &["both become `one`"],
    );
    assert_eq!(net.export_pytorch().unwrap(), before);
}

#[derive(Module, Debug)]
struct TwoWays {
    module: Scale,
    w: Param<Tensor<1>>,
}

#[test]
fn an_ambiguous_name_is_an_error() {
    let (module, w) = (Scale::new(1.0, &flex()), Scale::new(2.0, &flex()).w);
    let net = TwoWays { module, w };
    let theirs = NamedTensors::from([
        ("module._orig_mod.w", TensorData::from([3.0_f32])),
        ("other", TensorData::from([3.0_f32])),
    ]);
    assert_error(theirs.from_pytorch(&net), &["could be `w` or `module.w`"]);
}

#[test]
fn broken_files_are_named_with_their_fault() {
    let folder = tempfile::tempdir().unwrap();
    let load = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        NamedTensors::load(folder.path().join(name))
    };
    let whole = std::fs::read(fixture("net.pt")).unwrap();
    assert_error(
        load("cut.pt", &whole[..whole.len() / 2]),
        &["cut.pt", "`torch.save`", "save_file"],
    );
    assert_error(
        load("config.json", b"[1]"),
        &["config.json", "`weight_map`"],
    );

    assert_error(
        load("index.json", b"{\n\"weight_map\": {,}}"),
        &["not valid JSON", "line 2 column"],
    );

    let index =
        |shard: &str| format!("\u{feff}{{\"weight_map\":\r\n{{\"x\": \"{shard}\"}}}}").into_bytes();
    let shard = |name| NamedTensors::from([(name, TensorData::from([1.0_f32]))]);
    assert_error(load("index.json", &index("absent")), &["absent"]);
    assert_error(load("index.json", &index("../a")), &["another folder"]);
    shard("y").save(folder.path().join("a")).unwrap();
    assert_error(load("index.json", &index("a")), &["`a` lacks `x`"]);
    shard("x").save(folder.path().join("a")).unwrap();
    assert_eq!(load("index.json", &index("a")).unwrap(), shard("x"));
}

/// Types of a user's own, with the names of burn's.
#[derive(Module, Debug)]
struct MultiHeadAttention {
    query: Linear,
    output: Linear,
}

#[derive(Module, Debug)]
enum Mixer {
    Attention(MultiHeadAttention),
}

#[derive(Module, Debug)]
struct TransformerEncoderLayer {
    mha: Mixer,
    mask: Param<Tensor<1, Bool>>,
}

#[test]
fn a_users_own_layers_keep_their_fields() {
    let layer = |seed, mask: [bool; 2]| {
        let [query, output] = [seed, seed + 1].map(|seed| linear(2, 2, seed, &flex()));
        TransformerEncoderLayer {
            mha: Mixer::Attention(MultiHeadAttention { query, output }),
            mask: Param::initialized(ParamId::new(), Tensor::from_data(mask, &flex())),
        }
    };
    let (theirs, mut other) = (
        layer(0, [true, false]).export_pytorch().unwrap(),
        layer(5, [false; 2]),
    );
    assert!(theirs.names().eq([
        "mask",
        "mha.output.bias",
        "mha.output.weight",
        "mha.query.bias",
        "mha.query.weight"
    ]));
    assert!(other.import_pytorch(&theirs).unwrap().missing.is_empty());
    assert_eq!(other.export_pytorch().unwrap(), theirs);
}

#[derive(Module, Debug)]
struct Projections {
    q: Scale,
    k: Scale,
    frozen: Scale,
    v: Scale,
}

#[test]
fn a_plain_list_is_in_the_order_of_declaration() {
    let [q, k, v, frozen] = [1., 2., 3., 4.].map(|w| Scale::new(w, &home()));
    let model = wrap(
        Projections {
            q,
            k,
            frozen: frozen.freeze(),
            v,
        },
        2,
    );
    let (names, named) = (model.parameter_names(), model.named_parameters().unwrap());
    let list = names
        .iter()
        .flat_map(|name| named[name.as_str()].iter::<f32>());
    assert_eq!(Vec::from_iter(list), [1., 2., 3.]);
}
