//! Fields from text, and edits through a watch.

use std::str::FromStr;
use std::sync::mpsc::TryRecvError;

use burn::nn::norm::Normalization;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::{BatchNorm, BatchNormConfig, LayerNormConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_data_parallel::{
    DataParallel, Error, Expose, Forward, Loss, ShardedOptimizer, TrainerConfig,
};

use crate::common::*;

#[derive(Clone, Debug, PartialEq)]
enum Mode {
    Fast,
    Slow,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "fast" => Ok(Self::Fast),
            "slow" => Ok(Self::Slow),
            _ => Err("say fast or slow"),
        }
    }
}

#[derive(Module, Debug, Expose)]
struct Block {
    pub rate: f64,
    pub limit: Option<usize>,
}

#[derive(Module, Debug, Expose)]
struct Net {
    pub temperature: f32,
    pub title: String,
    pub scale: Scale,
    #[module(skip)]
    pub mode: Mode,
    #[expose(nested)]
    norm: BatchNorm,
    #[expose(nested, rename = "last")]
    last_norm: Option<Normalization>,
    #[expose(nested)]
    blocks: Vec<Block>,
}

fn net() -> Net {
    Net {
        temperature: 1.0,
        title: String::new(),
        scale: Scale::new(1.0, &flex()),
        mode: Mode::Slow,
        norm: BatchNormConfig::new(2).init(&flex()),
        last_norm: Some(LayerNormConfig::new(2).init(&flex()).into()),
        blocks: vec![Block {
            rate: 0.1,
            limit: Some(3),
        }],
    }
}

fn lines(model: &impl Expose) -> Vec<String> {
    let fields = model.describe_fields().into_iter();
    fields
        .map(|field| format!("{}={}", field.path, field.value.unwrap_or("?".into())))
        .collect()
}

#[test]
fn text_sets_fields_at_any_depth_on_every_replica() {
    let mut model = wrap(net(), 2);
    let watch = model.watch();
    model.par_each(|_, _, _| ()).unwrap();
    for assignment in [
        "temperature= 0.5",
        "title= a=b ",
        "mode=fast",
        "norm.epsilon=1e-3",
        "last.epsilon=7",
        "blocks.0.limit=None",
    ] {
        let (path, text) = assignment.split_once('=').unwrap();
        model.parse_field(path, text).unwrap();
    }
    model.set_field("blocks.0.rate", 0.25).unwrap();
    assert_eq!(lines(&model)[6], "last.epsilon=7");
    model.set_field("last.epsilon", 3.0).unwrap();
    assert_eq!(model.field::<f64>("norm.epsilon").unwrap(), &1e-3);
    let expected = [
        "temperature=0.5",
        "title= a=b ",
        "scale=?",
        "mode=?",
        "norm.momentum=0.1",
        "norm.epsilon=0.001",
        "last.epsilon=3",
        "blocks.0.rate=0.25",
        "blocks.0.limit=none",
    ];
    assert_eq!(lines(&watch.snapshot().model), expected);
    assert_eq!(
        model.par_each(|net, _, _| lines(net)).unwrap(),
        [expected; 2]
    );
    assert_eq!(
        (&model.mode, model.describe_fields()[0].type_name),
        (&Mode::Fast, "f32")
    );

    // The variance is 1, so the layer now divides by 2.
    let x = Tensor::<2>::from_floats([[1., -1.]; 2], &flex());
    let y = model.par_run(x, |net, x| net.last_norm.as_ref().unwrap().forward(x));
    assert_values(&y.unwrap(), &[0.5, -0.5, 0.5, -0.5]);
}

#[test]
fn a_bad_value_or_path_is_named_and_changes_nothing() {
    let mut model = wrap(net(), 2);
    for (path, text, words) in [
        ("temperature", "warm", ["`f32`", "`warm`"]),
        ("mode", "quick", ["Mode`", "say fast or slow"]),
        (
            "blocks.0.limit",
            "-1",
            ["`blocks.0.limit`", "Option<usize>"],
        ),
        ("scale", "1", ["Scale`", "no `FromStr`"]),
        (
            "norm.epsilom",
            "1",
            ["`norm.epsilom`", "nearest is `norm.epsilon`"],
        ),
        (
            "nrom.epsilon",
            "1",
            ["`nrom.epsilon`", "nearest is `norm.epsilon`"],
        ),
        ("rate", "1", ["`rate`", "nearest is `blocks.0.rate`"]),
        (
            "blocks.1.rate",
            "1",
            ["`blocks.1.rate`", "nearest is `blocks.0.rate`"],
        ),
    ] {
        assert_error(model.parse_field(path, text), &words);
    }
    assert_error(
        model.set_field("blocks.0.rate", 1_u8),
        &["`blocks.0.rate`", "`f64`"],
    );
    assert_eq!(lines(&model), lines(&net()));
}

#[derive(Module, Debug, Expose)]
struct Holder<M: Module> {
    #[expose(nested)]
    inner: M,
}

#[test]
fn burns_transformer_opens_down_to_its_dropout() {
    let inner: TransformerEncoder = TransformerEncoderConfig::new(2, 2, 1, 2).init(&flex());
    let mut holder = Holder { inner };
    holder
        .parse_field("inner.layers.1.mha.dropout.prob", "0.4")
        .unwrap();
    assert_eq!(
        Vec::from_iter(holder.inner.layers.iter().map(|it| it.mha.dropout.prob)),
        [0.1, 0.4]
    );
}

/// Has only the methods that have no default.
struct ByHand(Net);

impl Expose for ByHand {
    fn field_names(&self) -> &'static [&'static str] {
        &["temperature", "scale"]
    }

    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
        self.0.field(name)
    }

    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
        self.0.set_field(name, value)
    }
}

#[test]
fn a_hand_written_expose_parses_plain_types() {
    let mut model = ByHand(net());
    model.parse_field("temperature", "2").unwrap();
    assert_eq!(lines(&model), ["temperature=2", "scale=?"]);
    assert_error(model.parse_field("scale", "2"), &["Scale`"]);
    assert_error(model.parse_field("scal", "2"), &["nearest is `scale`"]);
}

/// A model whose loss is `gain * w` on a batch of ones, so that the gradient of `w` is `gain`.
#[derive(Module, Debug)]
struct Tuned {
    scale: Scale,
    gain: f32,
}

impl Tuned {
    fn wrapped() -> DataParallel<Self> {
        let scale = Scale::new(0.0, &home());
        DataParallel::new(Self { scale, gain: 1.0 }, vec![flex(); 2]).unwrap()
    }

    fn loss(&self, x: Tensor<2>) -> Loss {
        Loss::mean(self.scale.forward(x).mean() * self.gain)
    }
}

/// Each step edits from inside its closure, which must not show before the next step.
#[test]
fn an_edit_lands_between_two_steps_of_any_loop() {
    let x = || column(&[1., 1.]);
    for way in ["by value", "by clone", "sharded", "trainer", "bf16"] {
        let mut model = Tuned::wrapped();
        let (watch, mut plain) = (model.watch(), SgdConfig::new().init());
        let loss = |net: &Tuned, x| {
            watch.edit(|net| net.gain *= 2.0);
            net.loss(x)
        };
        if let "trainer" | "bf16" = way {
            let dtype = if way == "bf16" {
                FloatDType::BF16
            } else {
                FloatDType::F32
            };
            let mut trainer = TrainerConfig::new()
                .with_compute_dtype(dtype)
                .init(model, plain)
                .unwrap();
            (0..3).for_each(|_| drop(trainer.step(1.0, x(), loss).unwrap()));
            model = trainer.into_model();
        } else {
            let mut sharded = ShardedOptimizer::new(plain.clone());
            for _ in 0..3 {
                let grads = model.par_backward(x(), loss).unwrap().grads;
                match way {
                    "by value" => model = plain.step(1.0, model, grads),
                    "by clone" => model = plain.step(1.0, model.clone(), grads),
                    _ => sharded.step(1.0, &mut model, grads).unwrap(),
                }
            }
        }
        assert_eq!(values(&model.scale.w.val()), [-1. - 4. - 16.], "{way}");
        assert_eq!(
            [model.gain, watch.snapshot().model.gain],
            [64.0; 2],
            "{way}"
        );
    }
}

#[test]
fn an_edit_reports_its_result_and_a_panic_in_it_changes_nothing() {
    let mut trainer = TrainerConfig::new()
        .init(Tuned::wrapped(), SgdConfig::new().init())
        .unwrap();
    let watch = trainer.model().watch();
    let broken = watch.edit(|net| {
        net.gain = 9.0;
        assert!(net.gain < 1.0, "a bad edit");
    });
    let sound = watch.edit(|net| std::mem::replace(&mut net.gain, 3.0));
    drop(watch);
    trainer.step(1.0, column(&[1.]), Tuned::loss).unwrap();
    assert_error(broken.try_recv().unwrap(), &["a bad edit"]);
    assert_eq!(sound.try_recv().unwrap().unwrap(), 1.0);
    assert_values(&trainer.model().scale.w.val(), &[-3.]);

    let late = trainer.model().watch().edit(|_| ());
    let result = trainer.model().valid();
    drop(trainer);
    assert_eq!(late.try_recv().unwrap_err(), TryRecvError::Disconnected);
    assert_eq!(result.gain, 3.0);
}

#[test]
fn a_clone_that_trains_by_itself_takes_no_edit() {
    let model = Tuned::wrapped();
    let watch = model.watch();
    watch.edit(|net| net.gain = 5.0);
    let other = model.clone();
    let grads = other
        .par_backward(column(&[1.]), Tuned::loss)
        .unwrap()
        .grads;
    assert_eq!(SgdConfig::new().init().step(1.0, other, grads).gain, 1.0);
    assert_eq!(model.into_inner().gain, 5.0);
}

#[test]
fn a_load_in_the_middle_of_a_step_applies_no_edit() {
    let mut model = Tuned::wrapped();
    let grads = model
        .par_backward(column(&[1.]), Tuned::loss)
        .unwrap()
        .grads;
    model.watch().edit(|net| net.gain = 5.0);
    let record = model.clone().into_record();
    model = model.load_record(record);
    assert_eq!(model.gain, 1.0);
    assert_eq!(SgdConfig::new().init().step(1.0, model, grads).gain, 5.0);
}

#[test]
fn configs_are_saved_and_loaded_as_burns_are() {
    use burn::config::Config;
    use burn_data_parallel::prelude::*;

    fn check<C: Config>(config: C) {
        let file = tempfile::NamedTempFile::new().unwrap();
        config.save(file.path()).unwrap();
        assert_eq!(
            format!("{:?}", C::load(file.path()).unwrap()),
            format!("{config:?}")
        );
        assert!(
            C::load_binary(b"{\"misspelt\": 1}")
                .unwrap_err()
                .to_string()
                .contains("misspelt")
        );
    }
    check(
        DataParallelConfig::new()
            .with_shares(vec![1.0, 2.0])
            .with_min_shard(3),
    );
    check(
        TrainerConfig::new()
            .with_compute_dtype(burn::tensor::FloatDType::BF16)
            .with_seed(u64::MAX),
    );
    check(LoaderConfig::new(8).with_shuffle(1));
    check(ServiceConfig::new().with_max_batch(5));
    assert_eq!(
        ServiceConfig::load_binary(b"{}").unwrap(),
        ServiceConfig::new()
    );
}
