//! A field's value as text, and back.
//!
//! A derive sees only the spelling of a field's type, so it cannot know whether that has `FromStr`.
//! Method lookup finds out instead: `(&&&&Text::of(&field)).parser()` tries one trait after another,
//! each with one reference less, and the last fits any type.

use std::any::type_name;
use std::fmt::Display;
use std::marker::PhantomData;
use std::str::FromStr;

use crate::error::Error;

/// The text of an `Option` that is `None`.
const NONE: &str = "none";

/// A function that parses a field's value from text. Its error is the reason for the failure.
pub type Parser<T> = fn(&str) -> Result<T, String>;

/// A marker for a field of type `T`, on which derived code finds out by autoref specialization whether `T` can be
/// parsed and displayed.
#[derive(Debug)]
pub struct Text<T>(PhantomData<T>);

impl<T> Text<T> {
    /// Returns the marker for the type of `_field`.
    pub fn of(_field: &T) -> Self {
        Self(PhantomData)
    }
}

fn with_reason<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

macro_rules! lookup {
    ($Trait:ident for [$($references:tt)*] $Field:ty where [$($bounds:tt)*]
        fn $method:ident($($argument:ident)?) -> $Output:ty $body:block) => {
        /// One case of the autoref specialization that picks how a field is parsed or displayed. It applies if the
        /// field's type meets its bounds.
        pub trait $Trait<T> {
            /// Returns the field's parser or its text, or `None` if its type lacks the traits for that.
            fn $method(&self $(, $argument: &$Field)?) -> $Output;
        }

        impl<T> $Trait<T> for $($references)* Text<$Field> where $($bounds)* {
            fn $method(&self $(, $argument: &$Field)?) -> $Output $body
        }
    };
}

lookup!(ParsedWithReason for [&&&] T where [T: FromStr<Err: Display>]
fn parser() -> Option<Parser<T>> {
    Some(with_reason)
});
lookup!(Parsed for [&&] T where [T: FromStr] fn parser() -> Option<Parser<T>> {
    Some(|text| text.parse().map_err(|_| "give a value of that type".to_owned()))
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

/// Parses `text` as the value of the field at `path`. If that fails, tries again without surrounding spaces.
pub fn parse<T>(path: &str, text: &str, parser: Option<Parser<T>>) -> Result<T, Error> {
    let parser = parser.ok_or_else(|| unparsable(path, text, type_name::<T>()))?;
    let refuse = |reason: &str| wrong_text(path, text, type_name::<T>(), reason);
    if overflows::<T>(text.trim()) {
        let reason = "it is too large for that type; give a smaller number, or write `inf`";
        return Err(refuse(reason));
    }
    let parsed = parser(text).or_else(|_| parser(text.trim()));
    parsed.map_err(|reason| refuse(&reason))
}

/// Whether `T` is a float, or an `Option` of a float, and `text` is a finite number that would parse as infinity.
fn overflows<T>(text: &str) -> bool {
    let name = type_name::<T>().trim_start_matches("core::option::Option<");
    let is_infinite = match name.trim_end_matches('>') {
        "f32" => text.parse().is_ok_and(f32::is_infinite),
        "f64" => text.parse().is_ok_and(f64::is_infinite),
        _ => false,
    };
    is_infinite && text.contains(|c: char| c.is_ascii_digit())
}

/// Parses `text` as the value of the field at `path`, whose type is known to implement `FromStr`.
pub(super) fn parse_plain<T: FromStr<Err: Display>>(path: &str, text: &str) -> Result<T, Error> {
    parse(path, text, Some(with_reason))
}

pub(super) fn unparsable(path: &str, text: &str, type_name: &'static str) -> Error {
    let reason = "that type has no `FromStr`, so implement that, use `set_field`, or name a field \
                  inside an `#[expose(nested)]` one";
    wrong_text(path, text, type_name, reason)
}

pub(super) fn wrong_text(path: &str, text: &str, type_name: &'static str, reason: &str) -> Error {
    Error::FieldText {
        name: path.to_owned(),
        text: text.to_owned(),
        type_name,
        reason: reason.to_owned(),
    }
}
