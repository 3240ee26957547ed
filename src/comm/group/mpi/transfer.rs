//! How one message crosses MPI. A header goes first and holds the message's small byte buffers, or *pieces*. The large
//! pieces follow, cut into *frames*.
//!
//! Frames are sent from the pieces' own memory, and received into the memory that they are delivered in.

use burn::tensor::Bytes;
use mpi::request::{Request, Scope, scope};
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, Destination, Equivalence, Source};
use mpi::{Rank, Tag};
use serde::{Deserialize, Serialize};

use super::tasks::Pauser;
use crate::comm::group::mailbox::{Head, Message};
use crate::util::bytes::zeros;
use crate::util::heap::keep_heap;

const HEADER: Tag = 0;
const FRAME: Tag = 1;

/// The most bytes of a message's pieces that travel inside its header.
const INLINE: usize = 48 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    head: Head,
    pieces: Vec<HeaderPiece>,
    frame_bytes: usize,
}

#[derive(Serialize, Deserialize)]
enum HeaderPiece {
    Inline(Bytes),
    /// A piece of this many bytes, which follows the header in frames.
    Framed(usize),
}

/// A message whose header MPI has matched, but which has not yet been received.
pub(super) struct Arrival {
    pub(super) from: usize,
    header: mpi::point_to_point::Message,
    len: usize,
}

pub(super) fn send(to: &Process<'_>, message: Message, frame_bytes: usize, pause: &Pauser) {
    let (mut room, mut pieces, mut framed) = (INLINE, Vec::new(), Vec::new());
    for piece in message.pieces {
        if piece.len() <= room {
            room -= piece.len();
            pieces.push(HeaderPiece::Inline(piece));
        } else {
            pieces.push(HeaderPiece::Framed(piece.len()));
            framed.push(piece);
        }
    }
    let header = Header {
        head: message.head,
        pieces,
        frame_bytes,
    };
    let header = rmp_serde::to_vec(&header).expect("plain data");
    scope(|scope| {
        let mut requests = vec![to.immediate_send_with_tag(scope, &header[..], HEADER)];
        for frame in framed.iter().flat_map(|piece| piece.chunks(frame_bytes)) {
            requests.push(to.immediate_send_with_tag(scope, frame, FRAME));
        }
        finish(requests, pause);
    });
}

impl Arrival {
    /// Returns the next message from any process whose header has come, without waiting.
    pub(super) fn probe(world: &SimpleCommunicator) -> Option<Self> {
        // MPI is probed twice, because a probe that finds nothing reads the network afterwards, and only the next probe
        // sees what came.
        let probe = |_| world.any_process().immediate_matched_probe_with_tag(HEADER);
        let (header, status) = (0..2).find_map(probe)?;
        Some(Self {
            from: status.source_rank() as usize,
            header,
            len: status.count(u8::equivalent_datatype()) as usize,
        })
    }

    /// Receives the whole message, and returns it with the number of its bytes that came in frames.
    pub(super) fn receive(self, world: &SimpleCommunicator, pause: &Pauser) -> (Message, usize) {
        let mut bytes = vec![0_u8; self.len];
        scope(|scope| {
            let request = self
                .header
                .immediate_matched_receive_into(scope, &mut bytes[..]);
            finish(vec![request], pause);
        });
        let header: Header =
            rmp_serde::from_slice(&bytes).expect("every process runs the same program");

        let (mut pieces, mut are_framed, mut framed_bytes) = (Vec::new(), Vec::new(), 0);
        for piece in header.pieces {
            are_framed.push(matches!(piece, HeaderPiece::Framed(_)));
            pieces.push(match piece {
                HeaderPiece::Inline(bytes) => bytes,
                HeaderPiece::Framed(len) => {
                    framed_bytes += len;
                    keep_heap(len);
                    zeros(len)
                }
            });
        }
        let from = world.process_at_rank(self.from as Rank);
        scope(|scope| {
            let framed = pieces.iter_mut().zip(are_framed).filter(|(_, is)| *is);
            let frames = framed.flat_map(|(piece, _)| piece.chunks_mut(header.frame_bytes));
            let receive = |frame| from.immediate_receive_into_with_tag(scope, frame, FRAME);
            finish(frames.map(receive).collect(), pause);
        });
        let head = header.head;
        (Message { head, pieces }, framed_bytes)
    }
}

fn finish<'a>(requests: Vec<Request<'a, [u8], impl Scope<'a>>>, pause: &Pauser) {
    for mut request in requests {
        while let Err(unfinished) = request.test() {
            request = unfinished;
            pause.suspend(());
        }
    }
}
