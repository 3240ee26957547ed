//! Pseudo-random numbers that are derived from a seed. Saved runs resume from them, so the function must never change.

/// A hash of `words`, by SplitMix64's mixing function.
pub(crate) fn mix(words: &[u64]) -> u64 {
    words.iter().fold(0, |hash: u64, word| {
        let hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        hash ^ hash >> 31
    })
}
