//! Loss scaling, which keeps f16 gradients within the range of their type.

/// The initial loss scale, which is the largest power of two in f16.
const FIRST: f64 = 32_768.0;
const GOOD_STEPS_TO_GROW: u64 = 2000;

/// The lowest loss scale. Without a limit, a run of NaNs that no scale cures would drive every gradient to 0.
const SMALLEST: f64 = 1.0 / 256.0;
const LARGEST: f64 = 16_777_216.0;

/// The factor by which the loss is multiplied in f16. It is a power of two, so that scaling causes no rounding.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct LossScale {
    pub(crate) value: f64,
    /// The number of updates with finite gradients since the scale last changed.
    pub(crate) good_steps: u64,
}

impl Default for LossScale {
    fn default() -> Self {
        Self::new(FIRST)
    }
}

impl LossScale {
    fn new(value: f64) -> Self {
        Self {
            value: value.clamp(SMALLEST, LARGEST),
            good_steps: 0,
        }
    }

    pub(crate) fn is_valid(self) -> bool {
        (SMALLEST..=LARGEST).contains(&self.value) && self.good_steps < GOOD_STEPS_TO_GROW
    }

    /// Adapts the scale after an update with a finite loss. The scale halves unless the gradients `were_finite`, and
    /// doubles after `GOOD_STEPS_TO_GROW` finite updates in a row.
    pub(super) fn observe(&mut self, were_finite: bool) {
        self.good_steps += 1;
        if !were_finite {
            *self = Self::new(self.value / 2.0);
        } else if self.good_steps == GOOD_STEPS_TO_GROW {
            *self = Self::new(self.value * 2.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_halves_at_once_doubles_slowly_and_stays_in_range() {
        let mut scale = LossScale::default();
        let mut after = |steps, were_finite| {
            (0..steps).for_each(|_| scale.observe(were_finite));
            assert!(scale.is_valid());
            scale.value
        };
        assert_eq!(after(1999, true), FIRST);
        assert_eq!(after(1, false), FIRST / 2.0);
        assert_eq!(after(1999, true), FIRST / 2.0);
        assert_eq!(after(1, true), FIRST);
        assert_eq!(after(100, false), SMALLEST);
        assert_eq!(after(100_000, true), LARGEST);
    }
}
