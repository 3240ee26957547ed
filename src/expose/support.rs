//! What `#[derive(Expose)]` calls. None of it is public API.
//!
//! A derive sees only the spelling of a field's type, so it cannot know whether that has `FromStr`.
//! Method lookup finds out instead: `(&&&&Text::of(&field)).parser()` tries one trait after another,
//! each with one reference less, and the last fits any type.

use std::any::{Any, type_name};
use std::fmt::Display;
use std::marker::PhantomData;
use std::str::FromStr;

use super::{Expose, FieldInfo};
use crate::error::Error;

/// The text of an `Option` that is `None`.
const NONE: &str = "none";

/// Gives a value, or the reason why not, which may be empty.
pub type Parser<T> = fn(&str) -> Result<T, String>;

/// Stands for a field of type `T` in method lookup.
#[derive(Debug)]
pub struct Text<T>(PhantomData<T>);

impl<T> Text<T> {
    /// That of `field`.
    pub fn of(_field: &T) -> Self {
        Self(PhantomData)
    }
}

macro_rules! lookup {
    ($Trait:ident for [$($references:tt)*] $Field:ty where [$($bounds:tt)*]
        fn $method:ident($($argument:ident)?) -> $Output:ty $body:block) => {
        /// One step of the lookup.
        pub trait $Trait<T> {
            /// What this step knows of the field.
            fn $method(&self $(, $argument: &$Field)?) -> $Output;
        }

        impl<T> $Trait<T> for $($references)* Text<$Field> where $($bounds)* {
            fn $method(&self $(, $argument: &$Field)?) -> $Output $body
        }
    };
}

lookup!(ParsedWithReason for [&&&] T where [T: FromStr<Err: Display>]
fn parser() -> Option<Parser<T>> {
    Some(|text| text.parse().map_err(|error: T::Err| error.to_string()))
});
lookup!(Parsed for [&&] T where [T: FromStr] fn parser() -> Option<Parser<T>> {
    Some(|text| text.parse().map_err(|_| String::new()))
});
lookup!(ParsedOption for [&] Option<T> where [T: FromStr] fn parser() -> Option<Parser<Option<T>>> {
    Some(|text| match text.eq_ignore_ascii_case(NONE) {
        true => Ok(None),
        false => text.parse().map(Some).map_err(|_| format!("it also takes `{NONE}`")),
    })
});
lookup!(NotParsed for [] T where [] fn parser() -> Option<Parser<T>> { None });

lookup!(Shown for [&&] T where [T: FromStr + Display] fn show(field) -> Option<String> {
    Some(field.to_string())
});
lookup!(ShownOption for [&] Option<T> where [T: FromStr + Display] fn show(field) -> Option<String> {
    Some(field.as_ref().map_or(NONE.to_owned(), T::to_string))
});
lookup!(NotShown for [] T where [] fn show(_field) -> Option<String> { None });

/// `text` as the value of the field at `path`. Spaces around it count only where they parse.
pub fn parse<T>(path: &str, text: &str, parser: Option<Parser<T>>) -> Result<T, Error> {
    let parser = parser.ok_or_else(|| unparsable(path, text, type_name::<T>()))?;
    let parsed = parser(text).or_else(|_| parser(text.trim()));
    parsed.map_err(|reason| Error::FieldText {
        name: path.to_owned(),
        text: text.to_owned(),
        type_name: type_name::<T>(),
        reason: match reason.is_empty() {
            true => "give a value of that type".to_owned(),
            false => reason,
        },
    })
}

pub(super) fn unparsable(path: &str, text: &str, type_name: &'static str) -> Error {
    Error::FieldText {
        name: path.to_owned(),
        text: text.to_owned(),
        type_name,
        reason: "that type has no `FromStr`, so implement that, use `set_field`, or name a field \
                 inside an `#[expose(nested)]` one"
            .to_owned(),
    }
}

/// The description of one field.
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

/// The rest of `path`, if it leads into the field `name`.
pub fn inside<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    path.strip_prefix(name)?.strip_prefix('.')
}

/// `result`, which comes from inside the field `outer`, with the whole path in its error.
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

/// The error for a path that `model` does not have.
pub fn unknown_field(name: &str, model: &(impl Expose + ?Sized)) -> Error {
    // No real path is longer, and the search would take time in proportion.
    let start = &name[..name.floor_char_boundary(256)];
    let paths = model.describe_fields().into_iter().map(|field| field.path);
    // A path that only lacks its first levels is nearer than its length suggests.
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

fn wrong_type<Field, T>(name: &str) -> Error {
    Error::FieldType {
        name: name.to_owned(),
        actual: type_name::<Field>(),
        requested: type_name::<T>(),
    }
}

/// `field` as a `T`.
pub fn read_field<'a, Field: Any, T: Any>(name: &str, field: &'a Field) -> Result<&'a T, Error> {
    let field: &dyn Any = field;
    (field.downcast_ref()).ok_or_else(|| wrong_type::<Field, T>(name))
}

/// Sets `field`, if it is a `T`.
pub fn write_field<Field: Any, T: Any>(
    name: &str,
    field: &mut Field,
    value: T,
) -> Result<(), Error> {
    let field: &mut dyn Any = field;
    *(field.downcast_mut()).ok_or_else(|| wrong_type::<Field, T>(name))? = value;
    Ok(())
}
