//! What must not compile, with the message that it gets.
//!
//! `TRYBUILD=overwrite cargo test compile_errors` rewrites the snapshots.

/// The twins of the guard's cases, each mended as its message says. They are compiled here, since
/// trybuild would build all of burn again for them.
macro_rules! twins {
    ($($name:ident),*) => {$(
        mod $name {
            include!(concat!("../ui/guard/", stringify!($name), ".twin.rs"));

            #[test]
            fn compiles_and_runs() {
                main();
            }
        }
    )*};
}

twins!(
    wrap_twice,
    wrapper_in_field,
    generic_twice,
    generic_without_bound,
    by_hand,
    no_forward
);

// The messages do not depend on the back end, and each set of features would be one more build.
#[cfg(not(any(
    feature = "cuda",
    feature = "wgpu",
    feature = "tch",
    feature = "remote"
)))]
#[test]
fn each_misuse_gets_its_message() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/ui/guard/*.fail.rs");
    cases.compile_fail("tests/ui/derive/*.rs");
}
