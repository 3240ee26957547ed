//! Strips the levels that PyTorch's wrappers add to tensor names, such as the `module` in `module.fc.weight`.

use std::collections::{BTreeSet, HashSet};

use super::table::Table;

/// The name levels that PyTorch's `DataParallel`, `compile`, FSDP and activation checkpointing add, at any depth.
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

/// What a name in a file stands for.
pub(super) enum Reading<'n> {
    /// The name matches these PyTorch names in the module's `Table`. More than one match means that it is ambiguous.
    Known(Vec<String>),
    /// The name matches nothing in the module's `Table`. It is kept without the wrapper levels that all names share.
    Unknown(&'n str),
    /// The name is ignored: it is `num_batches_tracked`, or lies outside the checkpoint's `state_dict`.
    Dropped,
}

impl Reading<'_> {
    /// Whether the name belongs to a tensor of the module. `is_own` tells whether a path is one of the module's own.
    pub(super) fn is_among(&self, is_own: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::Known(_) => true,
            Self::Unknown(short) => is_own(short),
            Self::Dropped => false,
        }
    }
}

pub(super) fn resolve<'n>(names: &[&'n str], table: &Table<'_>) -> Vec<Reading<'n>> {
    let is_known = |name: &str| table.0.contains_key(name);
    // A field may really be called `module`, so leading levels cannot be stripped blindly. An outer wrapper adds its
    // level to every name, so strip the number of shared levels that leaves the fewest names unknown.
    let depths = std::iter::successors(Some(names.to_vec()), |names| strip_level(names));
    let unknown = |names: &Vec<&str>| names.iter().filter(|name| !is_known(name)).count();
    let names = depths.take(16).min_by_key(unknown).unwrap_or_default();

    let starts = |name: &'_ String| {
        Vec::from_iter(
            name.match_indices('.')
                .map(|(dot, _)| name[..=dot].to_owned()),
        )
    };
    let starts: HashSet<_> = table.0.keys().flat_map(starts).collect();
    let in_section = |name: &str| {
        name.split_once('.')
            .is_some_and(|(first, _)| SECTIONS.contains(&first))
    };
    let has_section = names.iter().any(|name| in_section(name) && !is_known(name));
    let meaning = |name: &'n str| {
        let found = match is_known(name) {
            true => vec![name.to_owned()],
            false => Vec::from_iter(readings(name, &starts).filter(|name| is_known(name))),
        };
        let is_counter = name.rsplit('.').next() == Some("num_batches_tracked");
        match found.is_empty() {
            false => Reading::Known(found),
            true if is_counter || (has_section && !in_section(name)) => Reading::Dropped,
            true => Reading::Unknown(name),
        }
    };
    names.into_iter().map(meaning).collect()
}

/// Strips the first level from all `names`. Returns `None` unless all start with the same removable level.
fn strip_level<'n>(names: &[&'n str]) -> Option<Vec<&'n str>> {
    let (level, _) = names
        .first()?
        .split_once('.')
        .filter(|(level, _)| is_removable(level, true))?;
    names
        .iter()
        .map(|name| name.strip_prefix(level)?.strip_prefix('.'))
        .collect()
}

/// Returns each variant of `name` that omits some, all or none of its wrapper levels, and whose prefix is in `starts`,
/// the prefixes of the module's known names.
fn readings(name: &str, starts: &HashSet<String>) -> impl Iterator<Item = String> {
    let mut levels = name.split('.');
    let last = levels.next_back().unwrap_or_default();
    let step = |so_far: BTreeSet<String>, level| {
        let kept = so_far.iter().map(|start| format!("{start}{level}."));
        let kept = Vec::from_iter(kept.filter(|start| starts.contains(start)));
        let skipped = so_far
            .into_iter()
            .filter(|start| is_removable(level, start.is_empty()));
        skipped.chain(kept).collect()
    };
    let found = levels.fold(BTreeSet::from([String::new()]), step);
    found.into_iter().map(move |start| start + last)
}
