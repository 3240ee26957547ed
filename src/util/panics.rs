//! Turning panics into errors. burn reports most failures by panicking.

use std::any::Any;

use crate::error::Error;

/// Runs `work`, and returns the message of its panic if it has one.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .map_err(|payload| panic_message(payload.as_ref()))
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("(the panic carries no text)").to_owned()
}

/// Runs `work` on this thread, and turns its panic into an `Error::Panic` that names `stage`.
pub(crate) fn catch_stage<T>(
    stage: &'static str,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    catch(work).unwrap_or_else(|message| Err(Error::Panic { stage, message }))
}
