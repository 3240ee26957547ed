//! Guessing which sharded weights to gather ahead: those that came next in the previous batch. A wrong guess costs only
//! its traffic.

/// At least this many sharded weights are prefetched, which keeps the network busy while a layer computes.
const FEWEST_AHEAD: usize = 2;
/// More sharded weights are prefetched until their sizes add up to this many bytes.
const BYTES_AHEAD: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Prefetch {
    /// Which sharded weights the previous batch read, forward and backward, in order. It predicts what to prefetch.
    before: Vec<usize>,
    /// Which sharded weights the current batch has read so far, in order.
    so_far: Vec<usize>,
    /// How far the current batch has come in `before`, the previous batch's sequence of weight reads.
    reached: usize,
    /// The index in `before`, the previous batch's sequence of weight reads, of the first that is not yet prefetched.
    asked: usize,
}

impl Prefetch {
    /// Begins a batch, and keeps the order in which the last batch read the weights, to predict what to prefetch.
    pub(super) fn restart(&mut self) {
        let latest = std::mem::take(&mut self.so_far);
        // An evaluation reads weights only in a forward pass, and must not erase the order recorded for the backward
        // pass.
        if !self.before.starts_with(&latest) {
            self.before = latest;
        }
        (self.reached, self.asked) = (0, 0);
    }

    /// Records that a layer now reads a weight. `place` numbers the weight and the direction (forward or backward), and
    /// `was_asked` says whether it had been prefetched. Returns the numbers of the weights to prefetch next, in order.
    pub(super) fn advance(
        &mut self,
        place: usize,
        was_asked: bool,
        bytes: impl Fn(usize) -> usize,
    ) -> &[usize] {
        self.so_far.push(place);
        let found = self.before[self.reached..]
            .iter()
            .position(|&next| next == place);
        self.reached += found.map_or(0, |skipped| skipped + 1);
        let start = if was_asked {
            self.asked.max(self.reached)
        } else {
            self.reached
        };
        let (mut end, mut total) = (self.reached, 0);
        while end < self.before.len() && (end - self.reached < FEWEST_AHEAD || total < BYTES_AHEAD)
        {
            (total, end) = (total + bytes(self.before[end]), end + 1);
        }
        self.asked = end.max(start);
        &self.before[start..self.asked]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_two_weights_ahead_and_finds_its_place_after_a_branch() {
        let mut prefetch = Prefetch::default();
        let mut batch = |uses: &[(usize, bool)]| {
            prefetch.restart();
            Vec::from_iter(uses.iter().map(|&(entry, was_asked)| {
                prefetch.advance(entry, was_asked, |_| BYTES_AHEAD).to_vec()
            }))
        };
        assert!(
            batch(&[0, 1, 2, 3, 4, 5].map(|entry| (entry, false)))
                .iter()
                .all(Vec::is_empty)
        );
        assert_eq!(batch(&[(0, false), (1, true)]), [&[1, 2][..], &[3]]);
        assert_eq!(
            batch(&[(0, false), (9, false), (2, true), (5, false)]),
            [&[1, 2][..], &[1, 2], &[3, 4], &[]]
        );
    }
}
