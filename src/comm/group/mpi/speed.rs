//! Measuring how fast the links have been, and choosing the frame size that suits them.

use std::time::Duration;

/// The frame size on slow links. Over TCP, Open MPI sends up to 64 KiB at once. For more it first asks the receiver,
/// whose answer queues behind the receiver's own sends, so the two directions of a slow link would take turns.
const SMALL_FRAME: usize = 63 << 10;

/// The frame size on fast links, where each frame's system calls cost more than waiting for the receiver to accept a
/// large frame.
const LARGE_FRAME: usize = 1 << 20;

/// A link is fast from this many bytes per second, which is 2.4 Gbit/s.
const FAST: f64 = 300e6;

/// The fewest bytes from which a link's speed is judged. Fewer may have waited in the system's buffers, and say nothing
/// about the link.
const FEWEST_BYTES: usize = 8 << 20;

/// Once more bytes than this are recorded, the recorded bytes and time are halved, so that an old pause of one sender
/// is forgotten.
const MOST_BYTES: usize = 256 << 20;

/// An estimate of the links' speed: the bytes that have arrived in frames, and the time during which any message was
/// arriving.
#[derive(Default)]
pub(super) struct Speed {
    bytes: usize,
    time: Duration,
}

impl Speed {
    pub(super) fn note(&mut self, bytes: usize, time: Duration) {
        self.bytes += bytes;
        self.time += time;
        if self.bytes > MOST_BYTES {
            self.bytes /= 2;
            self.time /= 2;
        }
    }

    pub(super) fn is_fast(&self) -> bool {
        self.bytes >= FEWEST_BYTES && self.bytes as f64 > FAST * self.time.as_secs_f64()
    }

    pub(super) fn frame_bytes(&self) -> usize {
        match self.is_fast() {
            true => LARGE_FRAME,
            false => SMALL_FRAME,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_large_only_while_many_bytes_come_fast() {
        let (mut speed, ms) = (Speed::default(), Duration::from_millis);
        speed.note(1 << 20, ms(0));
        assert_eq!(speed.frame_bytes(), SMALL_FRAME);
        speed.note(100 << 20, ms(100));
        assert_eq!(speed.frame_bytes(), LARGE_FRAME);
        speed.note(0, ms(60_000));
        assert_eq!(speed.frame_bytes(), SMALL_FRAME);
        (0..20).for_each(|_| speed.note(100 << 20, ms(100)));
        assert_eq!(speed.frame_bytes(), LARGE_FRAME);
    }
}
