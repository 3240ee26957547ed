//! Workarounds for burn 0.22.1, one per file.
//!
//! This folder holds the code that depends on burn's internals or makes up for its faults, so that the other folders
//! need not know of them. Each file says what burn does, and why that is not enough here. Where a quick test can show
//! the behaviour, the file has a test that fails once the workaround is no longer needed. Races and behaviour that
//! needs a GPU cannot be tested so. The manifest therefore allows only the versions of burn that were checked, and the
//! test in this file fails on any other.

mod bool_storage;
mod burnpack;
mod copied_weights;
#[cfg(feature = "flex")]
mod custom_gradient;
mod dead_graphs;
mod device_kind;
mod elementwise;
mod erased_failure;
mod fetched_weight;
mod flex_identity;
#[cfg(feature = "flex")]
mod flex_view;
#[cfg(feature = "cuda")]
mod fusion_break;
mod gradient_hook;
mod graph;
mod isolate;
mod label;
mod late_param;
mod layer_settings;
mod lazy_read;
mod loaded_views;
mod muted_loss;
mod narrow_state;
mod opengl;
mod optimizer_mapper;
mod optimizer_record;
mod optimizer_step;
mod outside_gradients;
mod plain_fields;
mod probes;
mod proxy_leaf;
mod remote_address;
mod root_hook;
mod statistic_probe;
mod stream_pool;
#[cfg(feature = "tch")]
mod torch_threads;
mod unknown_text;
mod wide_lookups;

pub(crate) use bool_storage::needs_bool_conversion;
pub(crate) use burnpack::{Form, Pack, Source, reserve, write_index, write_padded};
pub(crate) use copied_weights::CopiedWeights;
#[cfg(feature = "flex")]
pub(crate) use custom_gradient::with_custom_gradient;
pub(crate) use dead_graphs::free_dead_graphs;
pub(crate) use device_kind::{Kind, host};
pub(crate) use elementwise::{is_elementwise, trial_steps};
pub(crate) use erased_failure::{cat, failing_with, witness};
pub(crate) use fetched_weight::{Depths, Fetch, fetched_weight};
pub(crate) use flex_identity::share_memory;
#[cfg(feature = "flex")]
pub(crate) use flex_view::view_data;
#[cfg(feature = "cuda")]
pub(crate) use fusion_break::end_fusion;
pub(crate) use gradient_hook::{Event, Listener};
pub(crate) use isolate::isolate;
pub(crate) use label::Label;
pub(crate) use late_param::{Late, has_mappers};
pub(crate) use layer_settings::{
    layer_norm_epsilon, norms_come_first, resets_come_first, set_layer_norm_epsilon,
};
pub(crate) use lazy_read::{read_on_helper_thread, read_tracked_now};
pub(crate) use loaded_views::load_for_step;
pub(crate) use muted_loss::Mute;
pub(crate) use narrow_state::refine_change;
pub(crate) use opengl::refuse_opengl;
pub(crate) use optimizer_mapper::is_optimizer;
pub(crate) use optimizer_record::{SavedState, check_loading, loaded_type};
pub(crate) use optimizer_step::{ParamName, leave_unchanged, step_parameter};
pub(crate) use outside_gradients::Watermark;
pub(crate) use plain_fields::{
    PlainFields, cells, fingerprint, float_settings, has_plain_int_tensor,
};
pub(crate) use probes::Probes;
pub(crate) use proxy_leaf::proxy;
pub(crate) use remote_address::Address;
pub(crate) use statistic_probe::find_statistics;
pub(crate) use stream_pool::{BorrowedStream, StreamPool};
#[cfg(feature = "tch")]
pub(crate) use torch_threads::limit_torch_threads;
pub(crate) use wide_lookups::WideLookups;

#[cfg(test)]
mod tests {
    #[test]
    fn burn_is_the_version_that_these_workarounds_were_checked_against() {
        let lock =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.lock")).unwrap();
        for package in lock.split("[[package]]\nname = \"").skip(1) {
            let (name, rest) = package.split_once("\"\nversion = \"").unwrap();
            let version = rest.split('"').next().unwrap();
            let is_checked = match name.split('-').next() {
                _ if name.starts_with("burn-data-parallel") || name.ends_with("-sys") => true,
                Some("burn") => version == "0.22.1",
                // The sources of CubeCL 0.11.3 and 0.11.4 are the same.
                Some("cubecl") => ["0.11.3", "0.11.4"].contains(&version),
                _ => true,
            };
            assert!(
                is_checked,
                "check each file here that has no test, device/ and engine/runtime/shared_graph.rs \
                 against {name} {version}; remove what it has fixed"
            );
        }
    }
}
