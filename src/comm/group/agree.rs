//! Checking that all processes agree on a list of facts, and reporting the first difference.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::MAIN;
use super::call::Call;
use crate::error::Error;

impl Call {
    /// Returns every process's `own` value by rank, or an error that ends with `cure` if the processes' `facts` differ.
    /// Each fact is worded to follow "rank 0 has". Only a checksum of the facts travels, unless they differ.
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
        let of = |root| {
            let own = || Ok((facts.to_vec(), Vec::new()));
            self.broadcast(root, "what differs", own)
                .map(|(facts, _)| facts)
        };
        let both = [of(MAIN)?, of(other)?];
        let at = both[0]
            .iter()
            .zip(&both[1])
            .take_while(|(a, b)| a == b)
            .count();
        let [first, second] = both
            .each_ref()
            .map(|facts| facts.get(at).map_or("no such thing", String::as_str));
        Err(Error::differing(format!(
            "rank {MAIN} has {first}, but rank {other} has {second}; {cure}"
        )))
    }
}
