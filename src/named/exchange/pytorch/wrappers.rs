//! Strips the levels that PyTorch's wrappers add to tensor names, such as the `module` in `module.fc.weight`.

use std::collections::BTreeSet;

use super::table::Table;
use crate::named::exchange::catalog::Catalog;

/// The components that PyTorch's `DataParallel`, `compile`, FSDP and activation checkpointing insert into a tensor's
/// dotted name, at any depth.
const WRAPPERS: [&str; 4] = [
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
];

/// The keys under which training scripts save a model beside other things.
const SECTIONS: [&str; 2] = ["state_dict", "model_state_dict"];

/// What Lightning modules and training scripts call the model that they hold.
const HOLDER: &str = "model";

fn is_removable(level: &str, is_leading: bool) -> bool {
    WRAPPERS.contains(&level) || (is_leading && (level == HOLDER || SECTIONS.contains(&level)))
}

/// What a tensor's name in a PyTorch checkpoint matches in the burn module that it is loaded into.
pub(super) enum Reading<'n> {
    /// The name matches these PyTorch names of the module's tensors. More than one match means that it is ambiguous.
    Known(Vec<String>),
    /// The name is not PyTorch's but burn's own: it is this path of one of the module's tensors.
    Own(&'n str),
    /// The name matches nothing in the module. It is kept without the prefixes, such as `module.`, that all names
    /// share.
    Unknown(&'n str),
    /// The name is ignored: it is `num_batches_tracked`, or lies outside the checkpoint's `state_dict`.
    Dropped,
}

impl Reading<'_> {
    /// Whether the name belongs to a tensor of the module.
    pub(super) fn has_place(&self) -> bool {
        matches!(self, Self::Known(_) | Self::Own(_))
    }
}

/// Matches each of a PyTorch checkpoint's tensor `names` to the burn module, whose tensors `table` lists by PyTorch's
/// names and `catalog` by burn's.
pub(super) fn resolve<'n>(
    names: Vec<&'n str>,
    table: &Table<'_>,
    catalog: &Catalog,
) -> Vec<Reading<'n>> {
    let is_known = |name: &str| table.contains_key(name);
    // A field may really be called `module`, so prefixes such as `module.` cannot be stripped blindly. An outer wrapper
    // such as DDP adds its prefix to every name, so strip the number of shared prefixes that leaves the fewest names
    // unknown.
    let depths = std::iter::successors(Some(names), |names| strip_level(names));
    let unknown = |names: &Vec<&str>| names.iter().filter(|name| !is_known(name)).count();
    let names = depths.take(16).min_by_key(unknown).unwrap_or_default();

    let own = catalog.positions();
    let in_section = |name: &str| {
        name.split_once('.')
            .is_some_and(|(first, _)| SECTIONS.contains(&first))
    };
    let has_section = names.iter().any(|name| in_section(name) && !is_known(name));
    let meaning = |name: &'n str| {
        let found = match is_known(name) {
            true => vec![name.to_owned()],
            false => readings(name, table),
        };
        let is_counter = name.rsplit('.').next() == Some("num_batches_tracked");
        match found.is_empty() {
            false => Reading::Known(found),
            true if is_counter || (has_section && !in_section(name)) => Reading::Dropped,
            true if own.contains_key(name) => Reading::Own(name),
            true => Reading::Unknown(name),
        }
    };
    names.into_iter().map(meaning).collect()
}

/// Strips one prefix, such as `module.` or `state_dict.`, from all `names`. Returns `None` unless all start with the
/// same removable prefix.
fn strip_level<'n>(names: &[&'n str]) -> Option<Vec<&'n str>> {
    let (level, _) = names.first()?.split_once('.')?;
    let strip = |name: &&'n str| name.strip_prefix(level)?.strip_prefix('.');
    is_removable(level, true).then(|| names.iter().map(strip).collect())?
}

/// Returns each tensor name in `table` that equals `name` once some of the components that PyTorch's wrappers insert,
/// such as `module.` or `_orig_mod.`, are removed from `name`.
fn readings(name: &str, table: &Table<'_>) -> Vec<String> {
    let begins_a_name = |start: &String| {
        let next = table.range(start.clone()..).next();
        next.is_some_and(|(known, _)| known.starts_with(start))
    };
    let mut levels = name.split('.');
    let last = levels.next_back().unwrap_or_default();
    let mut starts = BTreeSet::from([String::new()]);
    for level in levels {
        let kept = starts.iter().map(|start| format!("{start}{level}."));
        let kept = Vec::from_iter(kept.filter(begins_a_name));
        starts.retain(|start| is_removable(level, start.is_empty()));
        starts.extend(kept);
    }
    let names = starts.into_iter().map(|start| start + last);
    names.filter(|name| table.contains_key(name)).collect()
}
