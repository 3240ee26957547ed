//! Reads and sets a model's fields by name.
//!
//! `#[derive(Expose)]` generates a match on the field names, which calls the helpers in `support.rs` for typed access
//! and those in `text.rs` for parsing. `layers.rs` and `containers.rs` implement the trait for burn's layers and for
//! lists, so that a dotted path can lead into nested fields.

mod containers;
mod layers;
pub(crate) mod support;
mod text;

use std::any::type_name;

use self::text::{parse_plain, unparsable};
use crate::error::Error;

/// An exposed field, from [`Expose::describe_fields`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FieldInfo {
    /// The field's name, prefixed by the names of the nested fields that contain it: `block.rate`.
    pub path: String,
    /// The field's Rust type.
    pub type_name: &'static str,
    /// The field's value, as text that [`Expose::parse_field`] accepts. `None` unless the type has both `FromStr` and
    /// `Display`.
    pub value: Option<String>,
}

/// Runs `$body` with `$T` set to each plain type that the default methods of `Expose` can parse and display.
macro_rules! for_plain_types {
    ($T:ident => $body:block) => {
        for_plain_types!($T => $body for bool char String f32 f64 u8 u16 u32 u64 usize i8 i16 i32 i64 isize)
    };
    ($T:ident => $body:block for $($plain:ident)*) => {$({
        type $T = $plain;
        $body
    })*};
}

/// A model's exposed fields by name, for run scripts and tuners. [Derive](derive@crate::Expose) it.
///
/// `DataParallel` implements the trait whenever its module does. A write reaches every replica, and a read does not
/// cause the module to be copied to the replicas again. A field inside an `#[expose(nested)]` field has a path such as
/// `blocks.0.rate`.
///
/// ```
/// # use burn::prelude::*;
/// use burn_data_parallel::{DataParallel, Expose};
///
/// #[derive(Module, Debug, Expose)]
/// struct Net { pub gain: f32 }
///
/// let mut model = DataParallel::new(Net { gain: 1.0 }, vec![Device::flex(); 2])?;
/// model.set_field("gain", 0.5_f32)?;
/// assert_eq!(model.field::<f32>("gain")?, &0.5);
/// model.parse_field("gain", "0.25")?;
/// assert_eq!(model.describe_fields()[0].value.as_deref(), Some("0.25"));
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
pub trait Expose {
    /// Returns the names of the type's own exposed fields, without nested ones, in the order of their declaration.
    fn field_names(&self) -> &'static [&'static str];

    /// The field called `name`.
    ///
    /// # Errors
    ///
    /// If there is no such field, or its type is not `T`.
    fn field<T: 'static>(&self, name: &str) -> Result<&T, Error>;

    /// Sets the field called `name`.
    ///
    /// # Errors
    ///
    /// If there is no such field, or its type is not `T`. Nothing changes then.
    fn set_field<T: 'static>(&mut self, name: &str, value: T) -> Result<(), Error>;

    /// Sets the field at `path` from text, such as a command line's.
    ///
    /// The field's type must implement `FromStr`, or be an `Option` of such a type, for which `none` means `None`. In
    /// an `Expose` written by hand, the default method handles numbers, `bool`, `char` and `String`.
    ///
    /// # Errors
    ///
    /// If there is no such field, or `text` does not parse as its type. Nothing changes then.
    fn parse_field(&mut self, path: &str, text: &str) -> Result<(), Error> {
        for_plain_types!(T => {
            if self.field::<T>(path).is_ok() {
                return self.set_field(path, parse_plain::<T>(path, text)?);
            }
        });
        let found = self
            .describe_fields()
            .into_iter()
            .find(|field| field.path == path);
        Err(match found {
            Some(field) => unparsable(path, text, field.type_name),
            None => unknown_field(path, self),
        })
    }

    /// Describes every exposed field, including nested fields, in the order of their declaration.
    fn describe_fields(&self) -> Vec<FieldInfo> {
        let describe = |name: &&str| {
            let field = |type_name, value| FieldInfo {
                path: (*name).to_owned(),
                type_name,
                value,
            };
            for_plain_types!(T => {
                if let Ok(value) = self.field::<T>(name) {
                    return field(type_name::<T>(), Some(value.to_string()));
                }
            });
            match self.field::<FieldInfo>(name) {
                Err(Error::FieldType { actual, .. }) => field(actual, None),
                _ => field("_", None),
            }
        };
        self.field_names().iter().map(describe).collect()
    }
}

/// The error for a path that `model` does not have.
pub fn unknown_field(name: &str, model: &(impl Expose + ?Sized)) -> Error {
    // The path is cut to 256 bytes, since no real path is longer and the search takes time in proportion to length.
    let start = &name[..name.floor_char_boundary(256)];
    let paths = model.describe_fields().into_iter().map(|field| field.path);
    // A known path that ends in the given name is preferred, since the user probably left out the outer fields, writing
    // `rate` for `block.rate`.
    let distance = |path: &String| {
        (
            !path.ends_with(&format!(".{start}")),
            strsim::levenshtein(start, path),
        )
    };
    Error::UnknownField {
        name: name.to_owned(),
        nearest: paths.min_by_key(distance),
        known: model.field_names(),
    }
}
