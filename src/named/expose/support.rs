//! Helpers for the code that `#[derive(Expose)]` generates. None of them is public API.

use std::any::{Any, type_name};

pub use super::text::*;
pub use super::unknown_field;

use super::{Expose, FieldInfo};
use crate::error::Error;

/// Describes the field `name`. `_field` supplies only its type, and `value` is its text, if it can be displayed.
pub fn describe<T>(name: &str, _field: &T, value: Option<String>) -> FieldInfo {
    FieldInfo {
        path: name.to_owned(),
        type_name: type_name::<T>(),
        value,
    }
}

/// The descriptions of the fields inside the field `name`.
pub fn describe_nested(name: &str, field: &impl Expose) -> Vec<FieldInfo> {
    let mut fields = field.describe_fields();
    for field in &mut fields {
        field.path = format!("{name}.{}", field.path);
    }
    fields
}

/// Returns what follows `name.` in the dotted `path`, or `None` if the path does not lead into the field `name`.
pub fn inside<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    path.strip_prefix(name)?.strip_prefix('.')
}

/// Prefixes the paths in `result`'s error with `outer`, the nested field that the result came from.
pub fn from_inside<T>(outer: &str, result: Result<T, Error>) -> Result<T, Error> {
    let extend = |path: &mut String| *path = format!("{outer}.{path}");
    result.map_err(|mut error| {
        match &mut error {
            Error::UnknownField { name, nearest, .. } => {
                nearest.iter_mut().chain([name]).for_each(extend)
            }
            Error::FieldType { name, .. } | Error::FieldText { name, .. } => extend(name),
            _ => {}
        }
        error
    })
}

fn wrong_type<Field, T>(name: &str) -> Error {
    Error::FieldType {
        name: name.to_owned(),
        actual: type_name::<Field>(),
        requested: type_name::<T>(),
    }
}

/// Downcasts `field` to `T`, or returns an error that names both types.
pub fn read_field<'a, Field: Any, T: Any>(name: &str, field: &'a Field) -> Result<&'a T, Error> {
    let field: &dyn Any = field;
    (field.downcast_ref()).ok_or_else(|| wrong_type::<Field, T>(name))
}

/// Sets `field` to `value` if the field's type is `T`, or returns an error that names both types.
pub fn write_field<Field: Any, T: Any>(
    name: &str,
    field: &mut Field,
    value: T,
) -> Result<(), Error> {
    let field: &mut dyn Any = field;
    *(field.downcast_mut()).ok_or_else(|| wrong_type::<Field, T>(name))? = value;
    Ok(())
}
