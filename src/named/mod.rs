//! Access to a module's contents by name.
//!
//! `expose/` reads and sets a model's plain fields, such as a dropout rate, through the `Expose` trait. `exchange/`
//! reads and sets its tensors under their record paths, and converts them to and from PyTorch's names and files.

pub(crate) mod exchange;
pub(crate) mod expose;
