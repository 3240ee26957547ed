//! Whole programs in the shapes of burn's own examples. Each checks that it has learnt.
//! `.ci/outside` also builds them in a project of their own.
//!
//! Each runs alone, since it seeds the one generator of its process.

use crate::common::process::alone;

#[path = "../outside/custom_loop.rs"]
mod custom_loop;
#[path = "../outside/gan.rs"]
mod gan;
#[cfg(feature = "train")]
#[path = "../outside/images.rs"]
mod images;
#[cfg(feature = "train")]
#[path = "../outside/text.rs"]
mod text;

#[test]
fn a_custom_loop_learns() {
    alone(&[], || custom_loop::main().unwrap());
}

#[test]
fn a_gan_learns() {
    alone(&[], || gan::main().unwrap());
}

#[cfg(feature = "train")]
#[test]
fn an_image_classifier_learns_and_loads_bare() {
    alone(&[], || images::main().unwrap());
}

#[cfg(feature = "train")]
#[test]
fn a_text_classifier_learns() {
    alone(&[], || text::main().unwrap());
}
