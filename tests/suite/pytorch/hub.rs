//! Real checkpoints, which `tests/hub.py` fetches and names.

use burn::nn::PaddingConfig2d;
use burn::nn::pool::MaxPool2dConfig;
use burn::tensor::activation::relu;

use super::*;

fn paths() -> [String; 2] {
    ["DP_TEST_CHECKPOINT", "DP_TEST_OTHER"].map(|name| std::env::var(name).unwrap())
}

#[test]
#[ignore = "tests/hub.py runs it, and compares the copy"]
fn a_checkpoint_is_copied() {
    let [given, copy] = paths();
    NamedTensors::load(given).unwrap().save(copy).unwrap();
}

type Layer = (Conv2d, BatchNorm);

fn layer(channels: [usize; 2], size: usize, stride: usize) -> Layer {
    let conv = Conv2dConfig::new(channels, [size; 2])
        .with_stride([stride; 2])
        .with_bias(false);
    (
        conv.with_padding(same(size)).init(&flex()),
        BatchNormConfig::new(channels[1]).init(&flex()),
    )
}

fn same(size: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2)
}

#[derive(Module, Debug)]
struct Block {
    layers: Vec<Layer>,
    downsample: Option<Layer>,
}

#[derive(Module, Debug)]
struct ResNet {
    stem: Layer,
    stages: Vec<Vec<Block>>,
    fc: Linear,
}

impl ResNet {
    fn new(is_deep: bool) -> Self {
        let (depths, mut input) = (if is_deep { [3, 4, 6, 3] } else { [2; 4] }, 64);
        let mut block = |stage: usize, index| {
            let (width, stride) = (64 << stage, 1 + usize::from(stage > 0 && index == 0));
            let output = if is_deep { 4 * width } else { width };
            let layers = match is_deep {
                true => vec![
                    layer([input, width], 1, 1),
                    layer([width; 2], 3, stride),
                    layer([width, output], 1, 1),
                ],
                false => vec![layer([input, width], 3, stride), layer([width; 2], 3, 1)],
            };
            let downsample = (input != output).then(|| layer([input, output], 1, stride));
            input = output;
            Block { layers, downsample }
        };
        let stages = (0..4)
            .map(|stage| {
                (0..depths[stage])
                    .map(|index| block(stage, index))
                    .collect()
            })
            .collect();
        Self {
            stem: layer([3, 64], 7, 2),
            stages,
            fc: LinearConfig::new(input, 1000).init(&flex()),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<2> {
        let apply = |x, (conv, norm): &Layer| norm.forward(conv.forward(x));
        let pool = MaxPool2dConfig::new([3; 2])
            .with_strides([2; 2])
            .with_padding(same(3))
            .init();
        let mut x = pool.forward(relu(apply(x, &self.stem)));
        for block in self.stages.iter().flatten() {
            let y = block
                .layers
                .iter()
                .fold(x.clone(), |y, layer| apply(relu(y), layer));
            x = relu(y + block.downsample.iter().fold(x, apply));
        }
        self.fc.forward(x.mean_dims(&[2, 3]).flatten(1, 3))
    }
}

#[test]
#[ignore = "tests/hub.py runs it"]
fn a_resnet_gives_pytorchs_logits() {
    let [theirs, case] = paths().map(|path| NamedTensors::load(path).unwrap());
    let mut net = ResNet::new(theirs.contains("layer1.0.conv3.weight"));
    let rename = |name: &str| {
        let mut name = name.to_owned();
        for index in 0..4 {
            let (number, place) = (
                index + 1,
                if name.starts_with("stages") {
                    format!("layers.{index}")
                } else {
                    "stem".to_owned()
                },
            );
            name = name
                .replace(&format!("conv{number}"), &format!("{place}.0"))
                .replace(&format!("bn{number}"), &format!("{place}.1"));
        }
        name
    };
    let stages = |name: &str| {
        (0..4).fold(name.to_owned(), |name, index| {
            name.replace(&format!("layer{}", index + 1), &format!("stages.{index}"))
        })
    };
    let imported = net
        .import_pytorch(&theirs.rename(|name| rename(&stages(name))).unwrap())
        .unwrap();
    assert!(
        imported.missing.is_empty()
            && imported
                .skipped
                .iter()
                .all(|name| name.ends_with("tracked"))
    );
    let y = wrap(net, 2)
        .par_run(
            Tensor::from_data(case["x"].clone(), &flex()),
            ResNet::forward,
        )
        .unwrap();
    assert_within(&values(&y), &Vec::from_iter(case["y"].iter::<f64>()), 1e-3);
}
