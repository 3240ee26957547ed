//! Checking that all processes agree on a list of facts, and reporting the first difference.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::MAIN;
use super::call::Call;
use crate::error::Error;

/// Describes the `option`s of `config` for `Call::agree`, each under the name of its setter.
macro_rules! option_facts {
    ($config:ident: $($option:ident),+) => {
        vec![$(format!("`with_{}` as {:?}", stringify!($option), $config.$option)),+]
    };
}
pub(crate) use option_facts;

impl Call {
    /// All-gathers `own`, and checks that all processes have the same `facts`, such as their settings. If not, the
    /// error names the first difference and ends with the advice `cure`. Each fact is worded to follow "rank 0 has".
    /// Only a checksum of the facts travels, unless they differ.
    pub(crate) fn agree<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        facts: &[String],
        cure: &str,
        own: T,
    ) -> Result<Vec<T>, Error> {
        let checksum = crc32fast::hash(facts.join("\n").as_bytes());
        let (checksums, all): (Vec<_>, _) =
            self.all_gather(topic, (checksum, own))?.into_iter().unzip();
        let Some(other) = checksums.iter().position(|sum| *sum != checksums[MAIN]) else {
            return Ok(all);
        };
        let is_compared = [MAIN, other].contains(&self.rank());
        let shown = if is_compared { facts } else { &[] };
        let shown = self.all_gather("what differs", shown.to_vec())?;
        let pairs = shown[MAIN].iter().zip(&shown[other]);
        let at = pairs.take_while(|(a, b)| a == b).count();
        let fact_of = |rank: usize| shown[rank].get(at).map_or("no such thing", String::as_str);
        let (first, second) = (fact_of(MAIN), fact_of(other));
        Err(Error::differing(format!(
            "rank {MAIN} has {first}, but rank {other} has {second}; {cure}"
        )))
    }
}
