//! `Expose` for lists, `Option` and burn's `Normalization`. A list's elements are named by their index.

use super::support::{describe_nested, from_inside};
use super::{Expose, FieldInfo, unknown_field};
use crate::error::Error;

/// Splits a path such as `2.rate` into its first component, that component as an index into `list`, and the rest.
fn element<'a, E: Expose>(list: &[E], path: &'a str) -> Result<(&'a str, usize, &'a str), Error> {
    let find = || {
        let (level, rest) = path.split_once('.')?;
        let index = level.parse().ok().filter(|&index| index < list.len())?;
        Some((level, index, rest))
    };
    find().ok_or_else(|| unknown_field(path, list))
}

/// Implements `Expose` for a type that coerces to `[E]`.
macro_rules! list {
    ([$($generics:tt)*] $List:ty) => {
        impl<$($generics)*> Expose for $List {
            fn field_names(&self) -> &'static [&'static str] {
                &[]
            }

            fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
                let (level, index, rest) = element(self, name)?;
                from_inside(level, self[index].field(rest))
            }

            fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
                let (level, index, rest) = element(self, name)?;
                from_inside(level, self[index].set_field(rest, value))
            }

            fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
                let (level, index, rest) = element(self, path)?;
                from_inside(level, self[index].parse_field(rest, text))
            }

            fn describe_fields(&self) -> Vec<FieldInfo> {
                let describe = |(index, element): (usize, &E)| describe_nested(&index.to_string(), element);
                self.iter().enumerate().flat_map(describe).collect()
            }
        }
    };
}

list!([E: Expose] [E]);
list!([E: Expose] Vec<E>);
list!([E: Expose, const N: usize] [E; N]);

/// Implements `Expose` for an enum by delegating to the value inside each listed variant. Its other variants have no
/// fields.
macro_rules! variants {
    ([$($generics:tt)*] $Enum:ty: $($Variant:ident),+) => {
        impl<$($generics)*> Expose for $Enum {
            fn field_names(&self) -> &'static [&'static str] {
                match self {
                    $(Self::$Variant(inner) => inner.field_names(),)+
                    _ => &[],
                }
            }

            fn field<T: 'static>(&self, name: &str) -> Result<&T, Error> {
                match self {
                    $(Self::$Variant(inner) => inner.field(name),)+
                    _ => Err(unknown_field(name, self)),
                }
            }

            fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error> {
                match self {
                    $(Self::$Variant(inner) => inner.set_field(name, value),)+
                    _ => Err(unknown_field(name, self)),
                }
            }

            fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
                match self {
                    $(Self::$Variant(inner) => inner.parse_field(path, text),)+
                    _ => Err(unknown_field(path, self)),
                }
            }

            fn describe_fields(&self) -> Vec<FieldInfo> {
                match self {
                    $(Self::$Variant(inner) => inner.describe_fields(),)+
                    _ => Vec::new(),
                }
            }
        }
    };
}

variants!([E: Expose] Option<E>: Some);
variants!([] burn::nn::norm::Normalization: Batch, Group, Instance, Layer, Rms);
