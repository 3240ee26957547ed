//! `#[derive(Expose)]`.
#![deny(clippy::pedantic, clippy::nursery, unused_qualifications)]
#![allow(
    clippy::trait_duplication_in_bounds,
    reason = "burn's `Module` derive repeats a bound"
)]
#![allow(
    clippy::wildcard_imports,
    clippy::float_cmp,
    clippy::used_underscore_binding
)]

use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Error, Expose};

use crate::common::*;

#[derive(Module, Debug, Expose)]
struct Net {
    pub transformer: Scale,
    pub gain: f32,
    #[expose]
    epochs: usize,
    #[expose(rename = "rate")]
    learning_rate: f64,
    #[expose(skip)]
    pub hidden: u8,
    pub(crate) internal: u8,
    secret: u8,
}

fn net() -> Net {
    Net {
        transformer: Scale::new(1.0, &flex()),
        gain: 1.0,
        epochs: 50,
        learning_rate: 0.1,
        hidden: 0,
        internal: 0,
        secret: 0,
    }
}

fn tune(model: &mut (impl NetFields + Expose)) {
    *model.gain_mut() += model.transformer().w.val().into_scalar::<f32>();
    *model.rate_mut() = 0.5;
    model.set_field("epochs", 25_usize).unwrap();
}

#[test]
fn one_function_serves_a_model_wrapped_or_not() {
    let settings = |net: &Net| (net.gain, net.learning_rate, net.epochs);
    let (mut bare, mut model) = (net(), wrap(net(), 2));
    assert_eq!(model.par_each(|net, _, _| net.epochs).unwrap(), [50; 2]);
    tune(&mut bare);
    tune(&mut model);
    assert_eq!(settings(&bare), (2.0, 0.5, 25));
    assert_eq!(
        model.par_each(|net, _, _| settings(net)).unwrap(),
        [(2.0, 0.5, 25); 2]
    );
}

#[test]
fn only_public_and_marked_fields_are_exposed() {
    let model = wrap(net(), 2);
    assert_eq!(
        model.field_names(),
        ["transformer", "gain", "epochs", "rate"]
    );
    for name in ["secret", "internal", "hidden", "learning_rate"] {
        let error = assert_error(
            model.field::<u8>(name),
            &[name, "transformer, gain, epochs, rate"],
        );
        assert!(matches!(error, Error::UnknownField { .. }));
    }
}

#[test]
fn a_wrong_type_names_both_and_changes_nothing() {
    let mut model = wrap(net(), 2);
    assert_error(
        model.set_field("gain", 2.0_f64),
        &["`gain`", "`f32`", "`f64`"],
    );
    assert_error(net().set_field("epochs", 2_i32), &["`usize`", "`i32`"]);
    assert_error(model.field::<String>("rate"), &["`f64`", "String"]);
    assert_eq!(model.field::<f32>("gain").unwrap(), &1.0);
}

#[test]
fn a_read_refreshes_nothing() {
    let config = DataParallelConfig::new().with_report(true);
    let mut model = config.init(net(), mixed(2)).unwrap();
    for _ in 0..3 {
        assert_eq!(
            model.par_each(|net, _, _| net.gain).unwrap(),
            [*model.gain(); 2]
        );
        assert!(model.field::<Scale>("transformer").is_ok());
        assert!(model.set_field("gian", 1.0_f32).is_err());
    }
    assert_eq!(model.take_report().unwrap().traffic[0].weight_bytes, 4);
}

#[derive(Module, Debug, Expose)]
struct Generic<M: Module> {
    pub r#type: M,
}

#[derive(Expose)]
struct Pair(#[expose(rename = "left")] u8, #[allow(dead_code)] u8);

#[test]
fn generic_and_tuple_structs_and_raw_names_work() {
    let mut model = wrap(
        Generic {
            r#type: Scale::new(1.0, &flex()),
        },
        2,
    );
    *model.type_mut() = Scale::new(2.0, &flex());
    assert_values(&model.field::<Scale>("type").unwrap().w.val(), &[2.]);
    assert_eq!(
        (Pair(1, 2).left(), Pair(1, 2).field_names()),
        (&1, &["left"][..])
    );
}
