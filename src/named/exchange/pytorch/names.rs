//! What PyTorch calls each tensor of burn's layers.
//!
//! Most tensors keep their path, apart from its last level. Some are *stacked*: PyTorch has one tensor for the query,
//! key and value of an attention layer, and one for all gates of a recurrent layer.

use std::collections::HashSet;

use burn::store::{ModuleAdapter, PyTorchToBurnAdapter};

use crate::params::Place;

/// Where a burn tensor is in a PyTorch `state_dict`: the tensor `name` concatenates `parts` burn tensors, such as
/// query, key and value weights, and this one has the index `part` among them.
pub(super) struct TorchKey {
    pub(super) name: String,
    pub(super) part: usize,
    pub(super) parts: usize,
}

/// The settings of a tensor's layer that affect its conversion to PyTorch, and that its path does not reveal.
#[derive(Clone, Copy, Default)]
pub(super) struct Settings {
    /// The `norm_first` setting of the transformer layer that contains the tensor.
    pub(super) norm_first: bool,
    /// Whether the tensor is in an attention layer whose keys and queries differ in width.
    pub(super) has_other_context: bool,
    /// Whether the tensor is in a `Gru` without `reset_after`, which applies its reset gate before the matrix product.
    pub(super) resets_first: bool,
}

/// One component of a tensor's dotted path: the name of the containing type, and the name of the field.
pub(super) type Level<'a> = (&'a str, &'a str);

/// For each of burn's composite layers, tensor paths that distinguish it from a user's type of the same name.
const SIGNS: [(&str, &[&str]); 4] = [
    ("MultiHeadAttention", PROJECTIONS),
    ("CrossAttention", PROJECTIONS),
    (
        "TransformerEncoderLayer",
        &["mha.key.weight", "pwff.linear_inner.weight", "norm_2.gamma"],
    ),
    (
        "TransformerDecoderLayer",
        &[
            "cross_attn.key.weight",
            "pwff.linear_inner.weight",
            "norm_3.gamma",
        ],
    ),
];
const PROJECTIONS: &[&str] = &[
    "query.weight",
    "key.weight",
    "value.weight",
    "output.weight",
];
/// The biases of an attention layer. PyTorch's layer has all of them or none, so a burn layer with only some keeps its
/// own field names.
const BIASES: [&str; 4] = ["query.bias", "key.bias", "value.bias", "output.bias"];

/// The projections of an attention layer, in the order in which PyTorch stacks them.
const STACKED: [&str; 3] = ["query", "key", "value"];

/// Returns the dotted path made of the first `depth` field names of the tensor path `place`, followed by `rest`.
pub(super) fn path_below(place: &Place, depth: usize, rest: &str) -> String {
    let outer = place.names[..depth].iter().map(String::as_str);
    Vec::from_iter(outer.chain([rest])).join(".")
}

/// Returns the type and field name at each component of the tensor path `place`. `paths` has all tensor paths of the
/// module. A type that has the name of a burn layer but not its tensors gets an empty name, so that it is not converted
/// as that layer.
pub(super) fn levels<'a>(place: &'a Place, paths: &HashSet<&str>) -> Vec<Level<'a>> {
    let level = |(depth, (container, name)): (usize, (&'a String, &'a String))| {
        let container = container.strip_prefix("Struct:").unwrap_or(container);
        let has = |sign: &&str| paths.contains(&*path_below(place, depth, sign));
        let is_namesake = SIGNS.iter().any(|(layer, signs)| {
            *layer == container
                && (!signs.iter().all(has) || BIASES.iter().any(has) != BIASES.iter().all(has))
        });
        (if is_namesake { "" } else { container }, name.as_str())
    };
    let levels = place.containers.iter().zip(&place.names);
    levels.enumerate().map(level).collect()
}

/// Returns the start of the tensor path `levels` that names the enclosing transformer layer, if there is one.
pub(super) fn transformer_layer<'l, 'a>(levels: &'l [Level<'a>]) -> Option<&'l [Level<'a>]> {
    let is_layer = |(container, _): &Level<'_>| norm_count(container) > 0;
    Some(&levels[..levels.iter().position(is_layer)?])
}

/// If the tensor at the path `levels` belongs to a gate of a `Gru`, returns the start of the path that names that
/// `Gru`.
pub(super) fn gru<'l, 'a>(levels: &'l [Level<'a>]) -> Option<&'l [Level<'a>]> {
    match levels {
        [outer @ .., ("Gru", _), ("GateController", _), _] => Some(outer),
        _ => None,
    }
}

/// Returns the number of norms in the type called `container`, or 0 if that is not a transformer layer.
fn norm_count(container: &str) -> usize {
    match container {
        "TransformerEncoderLayer" => 2,
        "TransformerDecoderLayer" => 3,
        _ => 0,
    }
}

/// Returns PyTorch's name for the tensor `field` of a burn `layer`, such as `weight` for a norm's `gamma`.
fn tensor_name(layer: &str, field: &str) -> String {
    match (layer, field) {
        // burn-store's adapter has no names for `InstanceNorm` and `PRelu`.
        ("InstanceNorm", "gamma") | ("PRelu", "alpha") => Some("weight".to_owned()),
        ("InstanceNorm", "beta") => Some("bias".to_owned()),
        _ => PyTorchToBurnAdapter.get_alternative_param_name(field, &format!("Struct:{layer}")),
    }
    .unwrap_or_else(|| field.to_owned())
}

/// Returns a tensor's name in a PyTorch module that keeps burn's field names, so that only the last component of its
/// path changes, such as `gamma` to `weight`. `has_variants` keeps the components that name enum variants.
fn by_field(levels: &[Level<'_>], has_variants: bool) -> String {
    let is_kept = |(ty, _): &Level<'_>| has_variants || !ty.starts_with("Enum:");
    let mut levels = levels.iter().copied().filter(is_kept);
    let last = levels.next_back().map(|(ty, field)| tensor_name(ty, field));
    Vec::from_iter(levels.map(|(_, name)| name).chain(last.as_deref())).join(".")
}

/// Returns every PyTorch name for the burn tensor whose path is `levels`. The first is its name in PyTorch's built-in
/// layer, then come other names that files may use, and the last is the name that keeps burn's fields.
pub(super) fn keys(levels: &[Level<'_>], settings: Settings) -> Vec<TorchKey> {
    let key = |outer: &[Level<'_>], last: String, (part, parts)| {
        let mut names = outer_names(outer, settings);
        names.push(last);
        TorchKey {
            name: names.join("."),
            part,
            parts,
        }
    };
    let whole = |name| key(&[], name, (0, 1));
    let mut keys = match levels[..] {
        [
            ref outer @ ..,
            ("MultiHeadAttention" | "CrossAttention", projection),
            ("Linear", tensor),
        ] if let Some(part) = STACKED.iter().position(|it| *it == projection) => {
            vec![match settings.has_other_context && tensor == "weight" {
                true => key(outer, format!("{}_proj_weight", &projection[..1]), (0, 1)),
                false => key(outer, format!("in_proj_{tensor}"), (part, 3)),
            }]
        }
        [
            ref outer @ ..,
            (layer, gate),
            ("GateController", transform),
            ("Linear", tensor),
        ] if let Some(part) = gate_part(layer, gate) => {
            let (outer, direction) = match outer {
                [outer @ .., ("BiLstm" | "BiGru" | "BiRnn", "reverse")] => (outer, "_reverse"),
                [outer @ .., ("BiLstm" | "BiGru" | "BiRnn", _)] => (outer, ""),
                outer => (outer, ""),
            };
            let cell = format!("{tensor}_{}h", &transform[..1]);
            let mut keys = vec![key(outer, format!("{cell}_l0{direction}"), part)];
            // A list of burn layers can match one PyTorch layer with `num_layers`, and a burn layer can match a PyTorch
            // cell such as `LSTMCell`.
            if let [outer @ .., ("Vec" | "Array", index)] = outer {
                keys.push(key(outer, format!("{cell}_l{index}{direction}"), part));
            }
            keys.extend(direction.is_empty().then(|| key(outer, cell, part)));
            keys
        }
        [ref outer @ .., (layer, field)] if !layer.starts_with("Enum:") => {
            vec![key(outer, tensor_name(layer, field), (0, 1))]
        }
        _ => vec![whole(outer_names(levels, settings).join("."))],
    };
    let mut names = Vec::from([true, false].map(|has_variants| by_field(levels, has_variants)));
    names.dedup();
    keys.extend(names.into_iter().map(whole));
    keys
}

/// Returns the index of `gate` in PyTorch's stacked tensor for the recurrent `layer`, and the number of gates.
fn gate_part(layer: &str, gate: &str) -> Option<(usize, usize)> {
    let gates: &[&str] = match layer {
        "Lstm" => &["input_gate", "forget_gate", "cell_gate", "output_gate"],
        "Gru" => &["reset_gate", "update_gate", "new_gate"],
        "Rnn" => &["gate"],
        _ => return None,
    };
    Some((gates.iter().position(|known| *known == gate)?, gates.len()))
}

/// Translates the path of the modules that contain a tensor into PyTorch's field names, such as `mha` into `self_attn`.
fn outer_names(levels: &[Level<'_>], settings: Settings) -> Vec<String> {
    let norm_number = |name: &str| name.strip_prefix("norm_")?.parse::<usize>().ok();
    let rename = |(at, &(container, name)): (usize, &Level<'_>)| {
        let norms = norm_count(container);
        let in_layer = at > 0 && norm_count(levels[at - 1].0) > 0;
        Some(match (container, name) {
            // An enum variant's name is dropped from the path, because PyTorch holds the layer directly.
            _ if container.starts_with("Enum:") => return None,
            ("MultiHeadAttention" | "CrossAttention", "output") => "out_proj".to_owned(),
            ("TransformerEncoderLayer", "mha") => "self_attn".to_owned(),
            ("TransformerDecoderLayer", "cross_attn") => "multihead_attn".to_owned(),
            (_, "pwff") if norms > 0 => return None,
            (_, "linear_inner") if in_layer => "linear1".to_owned(),
            (_, "linear_outer") if in_layer => "linear2".to_owned(),
            _ if norms > 0
                && let Some(number) = norm_number(name) =>
            {
                match settings.norm_first {
                    true => format!("norm{}", number % norms + 1),
                    false => format!("norm{number}"),
                }
            }
            _ => name.to_owned(),
        })
    };
    levels.iter().enumerate().filter_map(rename).collect()
}
