//! `Gather` for tuples, arrays, `Option`, `Vec` and maps, which delegate to their elements.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};

use super::{Gather, Join};
use crate::error::Error;

impl Gather for () {
    fn gather(_: Vec<Self>, _: &mut Join<'_>) -> Result<Self, Error> {
        Ok(())
    }
}

impl<T: Gather> Gather for Option<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let some = parts.iter().position(Option::is_some);
        let none = parts.iter().position(Option::is_none);
        match (some, none) {
            (Some(some), Some(none)) => Err(join.error(format!(
                "shard {some} returned `Some` and shard {none} `None`; return the same variant \
                 from every shard"
            ))),
            (Some(_), None) => T::gather(parts.into_iter().flatten().collect(), join).map(Some),
            (None, _) => Ok(None),
        }
    }
}

impl<T: Gather> Gather for Vec<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let length = parts[0].len();
        if let Some(shard) = parts.iter().position(|part| part.len() != length) {
            return Err(join.error(format!(
                "shard {shard} returned {} items and shard 0 returned {length}; the items are joined one by \
                 one, so use `Rows` for one item per row",
                parts[shard].len()
            )));
        }
        let mut parts: Vec<_> = parts.into_iter().map(Vec::into_iter).collect();
        (0..length)
            .map(|index| join.field(index, parts.iter_mut().flat_map(Iterator::next).collect()))
            .collect()
    }
}

impl<T: Gather, const N: usize> Gather for [T; N] {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let items = Vec::gather(parts.into_iter().map(Vec::from).collect(), join)?;
        Ok(Self::try_from(items).unwrap_or_else(|_| unreachable!("every part has {N} items")))
    }
}

macro_rules! map {
    ($($header:tt)*) => {
        $($header)* {
            fn gather(mut parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let mut joined = Self::default();
                for owner in 0..parts.len() {
                    let mut entries = Vec::from_iter(std::mem::take(&mut parts[owner]));
                    if !join.group.is_alone() {
                        // Processes must all-gather the values in the same order, and a `HashMap`'s order differs in
                        // each.
                        entries.sort_by_cached_key(|(key, _)| format!("{key:?}"));
                    }
                    for (key, first) in entries {
                        let lacking = |shard| join.error(format!(
                            "shard {owner} returned the key {key:?} and shard {shard} did not; \
                             return the same keys from every shard"
                        ));
                        let mut values = vec![first];
                        for (shard, part) in parts.iter_mut().enumerate() {
                            if shard != owner {
                                values.push(part.remove(&key).ok_or_else(|| lacking(shard))?);
                            }
                        }
                        let value = join.field(format_args!("{key:?}"), values)?;
                        joined.insert(key, value);
                    }
                }
                Ok(joined)
            }
        }
    };
}

map!(impl<K: Debug + Ord + Send, V: Gather> Gather for BTreeMap<K, V>);
map!(
    impl<K: Debug + Eq + Hash + Send, V: Gather, S: BuildHasher + Default + Send> Gather
        for HashMap<K, V, S>
);

macro_rules! tuple {
    ($($index:tt $T:ident),+) => {
        impl<$($T: Gather),+> Gather for ($($T,)+) {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let fields: ($(Vec<$T>,)+) = parts.into_iter().collect();
                Ok(($(join.field($index, fields.$index)?,)+))
            }
        }
    };
}

for_each_tuple!(tuple);
