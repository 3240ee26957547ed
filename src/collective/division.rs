//! Which process of a group adds up and updates which elements.
//!
//! Each large parameter is divided among all of them. So any bucket of parameters keeps all links busy, in
//! whatever order the backward pass finishes them.

use std::ops::Range;

use crate::params::{Entry, Role};

/// Cuts fall on multiples of this many elements, where a GPU can slice without a copy.
pub(crate) const GRAIN: usize = 256;

/// Fewer elements than this cost more to step on than to leave to another process.
const SMALLEST_SPAN: usize = 2048;

/// Each process has at most one *span* of each trainable entry.
#[derive(Debug, PartialEq)]
pub(crate) struct Division {
    processes: usize,
    /// By entry.
    cuts: Vec<Cut>,
}

/// `count` spans of `step` elements, for the process `first` and those after it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Cut {
    len: usize,
    step: usize,
    count: usize,
    first: usize,
}

impl Division {
    /// That of the trainable ones of `entries`.
    pub(crate) fn new(
        entries: &[Entry],
        processes: usize,
        can_cut: impl FnMut(usize) -> bool,
    ) -> Self {
        let lens = entries
            .iter()
            .map(|entry| (entry.role == Role::Trainable).then_some(entry.len));
        Self::of(&Vec::from_iter(lens), processes, can_cut)
    }

    /// That of the entries which have a length.
    pub(crate) fn of(
        lens: &[Option<usize>],
        processes: usize,
        mut can_cut: impl FnMut(usize) -> bool,
    ) -> Self {
        let cuts = vec![Cut::default(); lens.len()];
        let (mut all, mut loads, mut next) = (Self { processes, cuts }, vec![0; processes], 0);
        let mut divided = Vec::from_iter(
            lens.iter()
                .enumerate()
                .filter_map(|(entry, len)| Some((entry, (*len)?))),
        );
        divided.sort_by_key(|&(_, len)| std::cmp::Reverse(len));
        for (entry, len) in divided {
            let most = (len / SMALLEST_SPAN).min(processes);
            all.cuts[entry] = if most > 1 && can_cut(entry) {
                let step = len.div_ceil(most).next_multiple_of(GRAIN);
                let (count, first) = (len.div_ceil(step), next);
                next = (first + count) % processes;
                Cut {
                    len,
                    step,
                    count,
                    first,
                }
            } else {
                let emptiest = (0..processes).min_by_key(|&process| loads[process]);
                Cut {
                    len,
                    step: len,
                    count: 1,
                    first: emptiest.unwrap_or(0),
                }
            };
            all.spans(entry)
                .for_each(|(process, span)| loads[process] += span.len());
        }
        all
    }

    /// Each span of `entry` and its process, in the order of the elements.
    pub(crate) fn spans(
        &self,
        entry: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (cut, processes) = (self.cuts[entry], self.processes);
        (0..cut.count).map(move |at| ((cut.first + at) % processes, cut.span(at)))
    }

    pub(crate) fn span(&self, entry: usize, process: usize) -> Option<Range<usize>> {
        let cut = self.cuts[entry];
        let at = (process + self.processes - cut.first) % self.processes;
        (at < cut.count).then(|| cut.span(at))
    }
}

impl Cut {
    fn span(self, at: usize) -> Range<usize> {
        at * self.step..self.len.min((at + 1) * self.step)
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::DType;

    use super::*;

    #[test]
    fn every_element_has_one_process_and_all_have_about_as_many() {
        let lens = [0, 1, 300, 4095, 4096, 50_001, 65_536, 1_000_003].repeat(5);
        let entry = |&len| Entry {
            id: 0.into(),
            role: Role::Trainable,
            layer: crate::params::Layer::Other,
            is_gate: false,
            dtype: DType::F32,
            len,
        };
        let entries = Vec::from_iter(lens.iter().map(entry));
        for processes in 1..40 {
            let (division, mut loads) = (
                Division::new(&entries, processes, |at| at != 6),
                vec![0; processes],
            );
            for (entry, &len) in lens.iter().enumerate() {
                let mut end = 0;
                for (process, span) in division.spans(entry) {
                    assert_eq!(
                        (span.start, division.span(entry, process)),
                        (end, Some(span.clone()))
                    );
                    (end, loads[process]) = (span.end, loads[process] + span.len());
                }
                let owners = (0..processes).filter_map(|process| division.span(entry, process));
                assert_eq!((end, owners.count()), (len, division.spans(entry).count()));
            }
            let even = lens.iter().sum::<usize>() / processes;
            assert_eq!(division.spans(6).count(), 1);
            assert!(
                loads.iter().all(|&load| load <= even + even / 10 + 65_536),
                "{loads:?}"
            );
        }
    }
}
