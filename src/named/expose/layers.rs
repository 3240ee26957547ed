//! `Expose` for burn's layers. Their settings are exposed, but not the sizes that their weights depend on.

use std::any::type_name_of_val;

use burn::nn::activation::{Elu, LeakyRelu};
use burn::nn::attention::MultiHeadAttention;
use burn::nn::transformer::{
    PositionWiseFeedForward, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
    TransformerEncoderLayer,
};
use burn::nn::{BatchNorm, Dropout, GaussianNoise, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};

use super::support::{describe, describe_nested, from_inside, inside, read_field, write_field};
use super::text::{parse_plain, unparsable, wrong_text};
use super::{Expose, FieldInfo, unknown_field};
use crate::compat::{layer_norm_epsilon, set_layer_norm_epsilon};
use crate::error::Error;

fn set_number<T: 'static>(name: &str, value: T) -> Result<f64, Error> {
    let mut new = 0.0;
    write_field(name, &mut new, value)?;
    check_range(name, new, &new.to_string())
}

fn parse_number(name: &str, text: &str) -> Result<f64, Error> {
    check_range(name, parse_plain(name, text)?, text)
}

/// Refuses a value that the layer's config would refuse, or that would make the layer return NaN.
fn check_range(name: &str, value: f64, text: &str) -> Result<f64, Error> {
    let (is_valid, range) = match name {
        "prob" => ((0.0..1.0).contains(&value), "a number from 0 to below 1"),
        "momentum" => ((0.0..=1.0).contains(&value), "a number from 0 to 1"),
        "epsilon" => (value > 0.0, "a finite number above 0"),
        "std" => (value >= 0.0, "a finite number, 0 or more"),
        _ => (true, "a finite number"),
    };
    match is_valid && value.is_finite() {
        true => Ok(value),
        false => Err(wrong_text(name, text, "f64", &format!("give {range}"))),
    }
}

/// Implements `Expose` for each `Layer { numbers; nested }`, which lists its `f64` settings and then its nested fields.
macro_rules! layers {
    ($($Layer:ty { $($number:ident),* ; $($nested:ident),* })*) => {$(
        impl Expose for $Layer {
            fn field_names(&self) -> &'static [&'static str] {
                &[$(stringify!($number),)* $(stringify!($nested),)*]
            }

            fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
                $(if let Some(rest) = inside(name, stringify!($nested)) {
                    return from_inside(stringify!($nested), self.$nested.field(rest));
                })*
                match name {
                    $(stringify!($number) => read_field(name, &self.$number),)*
                    $(stringify!($nested) => read_field(name, &self.$nested),)*
                    _ => Err(unknown_field(name, self)),
                }
            }

            fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
                $(if let Some(rest) = inside(name, stringify!($nested)) {
                    return from_inside(stringify!($nested), self.$nested.set_field(rest, value));
                })*
                match name {
                    $(stringify!($number) => set_number(name, value).map(|new| self.$number = new),)*
                    $(stringify!($nested) => write_field(name, &mut self.$nested, value),)*
                    _ => Err(unknown_field(name, self)),
                }
            }

            fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
                $(if let Some(rest) = inside(path, stringify!($nested)) {
                    return from_inside(stringify!($nested), self.$nested.parse_field(rest, text));
                })*
                match path {
                    $(stringify!($number) => parse_number(path, text).map(|new| self.$number = new),)*
                    $(stringify!($nested) => Err(unparsable(path, text, type_name_of_val(&self.$nested))),)*
                    _ => Err(unknown_field(path, self)),
                }
            }

            fn describe_fields(&self) -> Vec<FieldInfo> {
                [
                    $(vec![describe(stringify!($number), &self.$number, Some(self.$number.to_string()))],)*
                    $(describe_nested(stringify!($nested), &self.$nested),)*
                ]
                .concat()
            }
        }
    )*};
}

layers! {
    Dropout { prob; }
    GaussianNoise { std; }
    LeakyRelu { negative_slope; }
    Elu { alpha; }
    BatchNorm { momentum, epsilon; }
    GroupNorm { epsilon; }
    InstanceNorm { epsilon; }
    RmsNorm { epsilon; }
    MultiHeadAttention { ; dropout }
    PositionWiseFeedForward { ; dropout }
    TransformerEncoderLayer { ; mha, pwff, norm_1, norm_2, dropout }
    TransformerDecoderLayer { ; cross_attn, self_attn, pwff, norm_1, norm_2, norm_3, dropout }
    TransformerEncoder { ; layers }
    TransformerDecoder { ; layers }
}

#[cfg(feature = "flex")]
layers! { crate::nn::SyncBatchNorm { momentum, epsilon; } }

/// burn keeps `LayerNorm`'s `epsilon` private, so the field can be set and described, but not borrowed.
impl Expose for LayerNorm {
    fn field_names(&self) -> &'static [&'static str] {
        &["epsilon"]
    }

    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
        Err(match name {
            "epsilon" => Error::config(
                "burn keeps a `LayerNorm`'s `epsilon` private; read it through `describe_fields`",
            ),
            _ => unknown_field(name, self),
        })
    }

    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
        match name {
            "epsilon" => set_number(name, value).map(|new| set_layer_norm_epsilon(self, new)),
            _ => Err(unknown_field(name, self)),
        }
    }

    fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
        match path {
            "epsilon" => parse_number(path, text).map(|new| set_layer_norm_epsilon(self, new)),
            _ => Err(unknown_field(path, self)),
        }
    }

    fn describe_fields(&self) -> Vec<FieldInfo> {
        let value = Some(layer_norm_epsilon(self).to_string());
        vec![describe("epsilon", &0.0_f64, value)]
    }
}
