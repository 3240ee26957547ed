//! The derives of `burn-data-parallel`. Use them through that crate.
//!
//! Each derive goes through the same stages: `ast` reads the type, `attr` reads and checks its attributes, and `expand`
//! writes the code. For `Expose`, `exposed` first picks the fields and their names.

mod ast;
mod attr;
mod expand;
mod exposed;

use proc_macro::TokenStream;
use syn::DeriveInput;

/// The generated code needs `burn-data-parallel` as a dependency, under that name.
#[proc_macro_derive(Scatter, attributes(scatter))]
pub fn derive_scatter(input: TokenStream) -> TokenStream {
    run(input, expand::scatter)
}

/// The generated code needs `burn-data-parallel` as a dependency, under that name.
#[proc_macro_derive(Gather, attributes(gather))]
pub fn derive_gather(input: TokenStream) -> TokenStream {
    run(input, expand::gather)
}

/// The generated code needs `burn-data-parallel` as a dependency, under that name.
#[proc_macro_derive(Expose, attributes(expose))]
pub fn derive_expose(input: TokenStream) -> TokenStream {
    run(input, expand::expose)
}

fn run(
    input: TokenStream,
    expand: fn(&DeriveInput) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    syn::parse(input)
        .and_then(|input| expand(&input))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
