//! Measuring how fast the links have been, and choosing the frame size that suits them.

use std::time::Duration;

/// The size of the MPI messages into which large buffers are cut on a slow network. Over TCP, Open MPI sends up to 64
/// KiB at once. For more it first asks the receiver, whose answer queues behind the receiver's own sends, so the two
/// directions would take turns.
const SMALL_FRAME: usize = 63 << 10;

/// The size of the MPI messages into which large buffers are cut on a fast network, where each message's system calls
/// cost more than waiting for the receiver to accept a large one.
const LARGE_FRAME: usize = 1 << 20;

/// The network counts as fast above this many bytes per second, which is 2.4 Gbit/s.
const FAST: f64 = 300e6;

/// The fewest received bytes from which the network's speed is judged. Fewer may have waited in the system's buffers,
/// and say nothing about the network.
const FEWEST_BYTES: usize = 8 << 20;

/// Once the bandwidth estimate covers more bytes than this, its bytes and time are halved, so that an old pause of one
/// sender is forgotten.
const MOST_BYTES: usize = 256 << 20;

/// An estimate of the network's bandwidth: the bytes received in large buffers, and the time during which any message
/// was arriving.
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
