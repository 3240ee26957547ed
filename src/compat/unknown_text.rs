//! Panicking on `Debug` text of burn's that this crate cannot parse.
//!
//! burn shows some facts only in its `Debug` text. A reader that guessed at text which it does not know could give a
//! wrong answer with no error. The manifest holds burn to the checked version, so only a patched burn gets here.

/// Panics because `what` cannot be parsed from burn's `text`. Inside a parallel call, the panic fails that call.
#[track_caller]
pub(super) fn unknown_text(what: &str, text: &str) -> ! {
    panic!(
        "burn-data-parallel cannot read {what} from burn's text `{text:.200}`; use burn 0.22.1 as it \
         was released, with no `[patch]`"
    )
}

/// Checks that `read` stops at text that it does not know.
#[cfg(test)]
#[track_caller]
pub(super) fn assert_stops<T>(read: impl FnOnce() -> T) {
    let message = crate::util::panics::catch(read)
        .err()
        .expect("it has not stopped");
    assert!(message.contains("use burn 0.22.1"), "{message}");
}
