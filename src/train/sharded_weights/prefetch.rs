//! Which weights to ask for ahead: those that came next in the batch before. A wrong guess costs only its bytes.

/// Enough to keep a link busy while a layer computes. Beyond two weights, the bytes are the limit.
const FEWEST_AHEAD: usize = 2;
const BYTES_AHEAD: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Prefetch {
    /// The uses of weights in the batch before, forward and backward, and those of this batch so far.
    before: Vec<usize>,
    so_far: Vec<usize>,
    /// The place in `before` that this batch has come to, and the first that has not been asked for.
    reached: usize,
    asked: usize,
}

impl Prefetch {
    /// Begins a batch.
    pub(super) fn restart(&mut self) {
        let latest = std::mem::take(&mut self.so_far);
        // An evaluation is only the forward half of a step.
        if !self.before.starts_with(&latest) {
            self.before = latest;
        }
        (self.reached, self.asked) = (0, 0);
    }

    /// Learns that `entry` is needed, and whether it had been asked for. It gives the entries to ask for now, after that one.
    pub(super) fn advance(
        &mut self,
        entry: usize,
        was_asked: bool,
        bytes: impl Fn(usize) -> usize,
    ) -> &[usize] {
        self.so_far.push(entry);
        let found = self.before[self.reached..]
            .iter()
            .position(|&next| next == entry);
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
