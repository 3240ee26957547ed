//! Starting an NCCL communicator, and finding out in all its processes whether it works.

use std::time::Duration;

use burn::tensor::DType;

use super::CURE;
use super::comm::NcclComm;
use super::ffi;
use super::operation::{NcclOp, Operation};
use crate::comm::group::{Call, MAIN};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::tensor::Flat;

/// How often the processes tell each other how their test of a new NCCL communicator is going, since NCCL would leave
/// them waiting for a process that has failed.
const BETWEEN_REPORTS: Duration = Duration::from_millis(100);

/// The number of elements in the large calls that test a new NCCL communicator. NCCL chooses an algorithm by the kind
/// and the size of a call, and sets each up at its first use, so the test makes every kind of call, some of them large.
const LARGE: usize = 1 << 20;

/// Makes an NCCL communicator and runs test collectives on it. `counts` is the number of GPUs in each process. The
/// inner error says why NCCL does not work, and is the same in all processes. The outer error fails the process group's
/// `call`.
pub(super) fn try_out(
    call: &Call,
    cards: &[Endpoint],
    counts: &[usize],
    transport: &Transport,
) -> Result<Result<NcclComm, String>, Error> {
    let make_id = || Ok((ffi::unique_id().map_err(|it| it.to_string()), Vec::new()));
    let comm = match call.broadcast(MAIN, "the start of NCCL", make_id)?.0 {
        Ok(id) => NcclComm::start(id, cards, counts, call),
        Err(cause) => return Ok(Err(cause)),
    };
    let (mut operations, mut outputs) = (Vec::new(), Vec::new());
    for (card, rank) in cards.iter().zip(comm.first..) {
        // Cached GPU memory is released: after a step that ran out of memory, CubeCL's pools hold what NCCL needs for
        // its buffers.
        card.device.memory_cleanup();
        let ranks = Flat::empty([comm.size], (&card.device, DType::F32));
        operations.push(calls(card, rank, &ranks));
        outputs.push((ranks, card));
    }
    // The test runs outside the process group's `call`, so that if NCCL fails, `call` can go on through host memory.
    let running = comm.submit(operations, &Call::default(), transport)?;
    let (mut own, mut rounds) = (Ok(false), 0);
    loop {
        rounds += 1;
        if own == Ok(false) {
            own = match running.wait_for(BETWEEN_REPORTS) {
                Some(Err(Error::Config { reason } | Error::Nccl { reason })) => Err(reason),
                Some(outcome) => outcome.map(|()| Ok(true))?,
                None if BETWEEN_REPORTS * rounds > transport.timeout => {
                    Err(format!("NCCL did not start within the timeout; {CURE}"))
                }
                None => Ok(false),
            };
        }
        if own == Ok(true) {
            let ranks = || (0..comm.size).map(|rank| rank as f32);
            let all = transport.read_all(std::mem::take(&mut outputs))?;
            if !all.iter().all(|data| data.iter::<f32>().eq(ranks())) {
                own = Err("NCCL's trial gave wrong numbers; try NCCL_P2P_DISABLE=1".to_owned());
            }
        }
        let all = call.all_gather("the trial of NCCL", own.clone())?;
        if let Some(cause) = first_error(&all) {
            return Ok(Err(cause));
        }
        if all.iter().all(|other| *other == Ok(true)) {
            return Ok(Ok(comm));
        }
    }
}

/// Returns the NCCL calls that test a new communicator, for the GPU with this NCCL `rank`. The first call gathers all
/// GPUs' ranks into `ranks`, and is the only call whose result is checked.
fn calls(card: &Endpoint, rank: usize, ranks: &Flat) -> Vec<Operation> {
    let (on, [size]) = ((&card.device, DType::F32), ranks.dims());
    let call = Operation::new;
    let own = Flat::from_data([rank as f32], on);
    // NCCL calls that are submitted together may run at once, so each has an output of its own.
    let input = Flat::empty([LARGE], on);
    let large = |kind, len, output_len| call(kind, len, &input, &Flat::empty([output_len], on));
    vec![
        call(NcclOp::AllGather, 1, &own, ranks),
        large(NcclOp::AllGather, LARGE / size, LARGE),
        large(NcclOp::ReduceScatter, LARGE / size, LARGE / size),
        large(NcclOp::Reduce(0), LARGE / size, LARGE / size),
        large(NcclOp::Broadcast(0), LARGE / size, LARGE / size),
        call(NcclOp::Sum, 1, &own, &Flat::empty([1], on)),
    ]
}

/// Returns the first error among the processes' results, prefixed with its process's rank unless all have the same
/// error.
pub(super) fn first_error<T>(all: &[Result<T, String>]) -> Option<String> {
    let rank = all.iter().position(Result::is_err)?;
    let cause = all[rank].as_ref().err()?;
    match all.iter().all(|other| other.as_ref().err() == Some(cause)) {
        true => Some(cause.clone()),
        false => Some(format!("in rank {rank}, {cause}")),
    }
}
