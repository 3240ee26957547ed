//! How one message crosses MPI. A header goes first and holds the message's small byte buffers, or *pieces*. The large
//! pieces follow, cut into *frames*.
//!
//! Frames are sent from the pieces' own memory, and received into the memory that they are delivered in.

use mpi::Tag;
use mpi::point_to_point::{Message as Matched, Status};
use mpi::request::{Request, Scope, scope};
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, Destination, Equivalence, Source};
use serde::{Deserialize, Serialize};

use super::tasks::Pauser;
use crate::comm::group::mailbox::Message;
use crate::util::bytes::zeros;
use crate::util::heap::keep_heap;

const HEADER: Tag = 0;
const FRAME: Tag = 1;

/// The most bytes of a message's buffers that travel inside its header. The other buffers follow as separate MPI sends.
const INLINE: usize = 48 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    /// The message, with its large byte buffers left empty, since they follow in separate MPI sends.
    message: Message,
    /// The index in the message, and the length, of each byte buffer that follows this header in separate MPI sends.
    framed: Vec<(usize, usize)>,
    frame_bytes: usize,
}

pub(super) fn send(to: &Process<'_>, mut message: Message, frame_bytes: usize, pause: &Pauser) {
    let (mut room, mut framed, mut large) = (INLINE, Vec::new(), Vec::new());
    for (index, piece) in message.pieces().iter_mut().enumerate() {
        if piece.len() <= room {
            room -= piece.len();
        } else {
            framed.push((index, piece.len()));
            large.push(std::mem::replace(piece, zeros(0)));
        }
    }
    let header = Header {
        message,
        framed,
        frame_bytes,
    };
    let header = rmp_serde::to_vec(&header).expect("plain data");
    scope(|scope| {
        let mut requests = vec![to.immediate_send_with_tag(scope, &header[..], HEADER)];
        for frame in large.iter().flat_map(|piece| piece.chunks(frame_bytes)) {
            requests.push(to.immediate_send_with_tag(scope, frame, FRAME));
        }
        finish(requests, pause);
    });
}

/// Probes for the header of a message from any process, without waiting, and without receiving it yet.
pub(super) fn probe(world: &SimpleCommunicator) -> Option<(Matched, Status)> {
    // MPI is probed twice, because a probe that finds nothing reads the network afterwards, and only the next probe
    // sees what came.
    (0..2).find_map(|_| world.any_process().immediate_matched_probe_with_tag(HEADER))
}

/// Receives the message whose `header` has been found by `probe`. Returns it with the size in bytes of the large
/// buffers that followed the header.
pub(super) fn receive(
    world: &SimpleCommunicator,
    header: Matched,
    status: Status,
    pause: &Pauser,
) -> (Message, usize) {
    let mut bytes = vec![0_u8; status.count(u8::equivalent_datatype()) as usize];
    scope(|scope| {
        let request = header.immediate_matched_receive_into(scope, &mut bytes[..]);
        finish(vec![request], pause);
    });
    let mut header: Header =
        rmp_serde::from_slice(&bytes).expect("every process runs the same program");

    let mut large = Vec::new();
    for &(_, len) in &header.framed {
        keep_heap(len);
        large.push(zeros(len));
    }
    let from = world.process_at_rank(status.source_rank());
    scope(|scope| {
        let frames = large
            .iter_mut()
            .flat_map(|piece| piece.chunks_mut(header.frame_bytes));
        let receive = |frame| from.immediate_receive_into_with_tag(scope, frame, FRAME);
        finish(frames.map(receive).collect(), pause);
    });
    let framed_bytes = large.iter().map(|piece| piece.len()).sum();
    for ((index, _), piece) in header.framed.into_iter().zip(large) {
        header.message.pieces()[index] = piece;
    }
    (header.message, framed_bytes)
}

fn finish<'a>(requests: Vec<Request<'a, [u8], impl Scope<'a>>>, pause: &Pauser) {
    for mut request in requests {
        while let Err(unfinished) = request.test() {
            request = unfinished;
            pause.suspend(());
        }
    }
}
