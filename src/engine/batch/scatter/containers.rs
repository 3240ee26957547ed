//! `Scatter` for tuples, arrays, `Option`, `Vec` and maps, which delegate to their elements.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};

use super::{Measure, Scatter, Split};
use crate::error::Error;

impl Scatter for () {
    fn measure(&self, _: &mut Measure) -> Result<(), Error> {
        Ok(())
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(vec![(); split.shards().len()])
    }
}

impl<T: Scatter> Scatter for Option<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        self.iter().try_for_each(|value| value.measure(batch))
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(match self {
            Some(value) => split.field(value)?.into_iter().map(Some).collect(),
            None => split.shards().map(|_| None).collect(),
        })
    }

    fn weight(&self) -> Option<f64> {
        self.as_ref()?.weight()
    }
}

impl<T: Scatter> Scatter for Vec<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.each(self)
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let mut shards: Vec<Self> = split.shards().map(|_| Vec::new()).collect();
        for item in self {
            for (shard, part) in shards.iter_mut().zip(split.field(item)?) {
                shard.push(part);
            }
        }
        Ok(shards)
    }

    fn weight(&self) -> Option<f64> {
        self.iter().find_map(T::weight)
    }
}

impl<T: Scatter, const N: usize> Scatter for [T; N] {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.each(self)
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let shards = split.field(Vec::from(self))?.into_iter();
        Ok(shards.flat_map(Self::try_from).collect())
    }

    fn weight(&self) -> Option<f64> {
        self.iter().find_map(T::weight)
    }
}

macro_rules! map {
    ($($header:tt)*) => {
        $($header)* {
            fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
                self.iter()
                    .try_for_each(|(key, value)| batch.field(format_args!("{key:?}"), value))
            }

            fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
                let mut entries = Vec::from_iter(self);
                if !split.group.is_alone() {
                    // Processes must all-gather the values in the same order, and a `HashMap`'s order differs in each.
                    entries.sort_by_cached_key(|(key, _)| format!("{key:?}"));
                }
                let (keys, values): (Vec<K>, Vec<V>) = entries.into_iter().unzip();
                let rebuild = |values: Vec<V>| keys.iter().cloned().zip(values).collect();
                Ok(split.field(values)?.into_iter().map(rebuild).collect())
            }

            fn weight(&self) -> Option<f64> {
                // The shard's weight in means comes from the smallest key that declares one, because a `HashMap`'s
                // order differs from shard to shard.
                let weights = self.iter().filter_map(|(key, value)| Some((key, value.weight()?)));
                weights.min_by_key(|(key, _)| format!("{key:?}")).map(|(_, weight)| weight)
            }
        }
    };
}

map!(impl<K: Clone + Debug + Ord + Send, V: Scatter> Scatter for BTreeMap<K, V>);
map!(
    impl<K: Clone + Debug + Eq + Hash + Send, V: Scatter, S: BuildHasher + Default + Send> Scatter
        for HashMap<K, V, S>
);

macro_rules! tuple {
    ($($index:tt $T:ident),+) => {
        impl<$($T: Scatter),+> Scatter for ($($T,)+) {
            fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
                $(batch.field($index, &self.$index)?;)+
                Ok(())
            }

            fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
                let mut parts = ($(split.field(self.$index)?.into_iter(),)+);
                Ok(std::iter::from_fn(|| Some(($(parts.$index.next()?,)+))).collect())
            }

            fn weight(&self) -> Option<f64> {
                None$(.or_else(|| self.$index.weight()))+
            }
        }
    };
}

for_each_tuple!(tuple);
