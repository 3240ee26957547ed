//! One card's part in a call to NCCL, and finding the memory of the tensors that it names.

use burn::backend::{Cube, DispatchDevice};
use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl_cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use crate::device::Endpoint;
use crate::util::tensor::Flat;

type CudaServer = <CudaRuntime as Runtime>::Server;

#[derive(Clone, Copy)]
pub(crate) enum NcclOp {
    /// The input has `len` elements for each NCCL rank, and each rank receives the sum over all ranks of its `len`
    /// elements.
    ReduceScatter,
    /// The output has `len` elements from each rank.
    AllGather,
    /// Sums the inputs of all cards into the output of the card with this NCCL rank. No other card has an output.
    Reduce(usize),
    /// Copies the input of the card with this NCCL rank to every card's output. No other card has an input.
    Broadcast(usize),
    Sum,
    Max,
}

/// One GPU's arguments to an NCCL call on `len` elements. Its tensors are floats of one type, without autodiff.
pub(crate) struct Operation<T = CardBuffer> {
    pub(crate) kind: NcclOp,
    pub(crate) len: usize,
    pub(crate) input: Option<T>,
    /// Where NCCL writes the result, without burn knowing. The tensor must therefore be new, and unused until the call
    /// has been waited for. Only the root of a broadcast may name its input here, which NCCL then leaves unchanged.
    pub(crate) output: Option<T>,
}

impl Operation {
    /// Returns a call that reads `input` and writes `output`, each from its first element.
    pub(crate) fn new(kind: NcclOp, len: usize, input: &Flat, output: &Flat) -> Self {
        Self {
            kind,
            len,
            input: Some(CardBuffer::at(input, 0)),
            output: Some(CardBuffer::at(output, 0)),
        }
    }
}

/// An input or output buffer of an NCCL call: the elements of a flat GPU tensor from `start` on.
pub(crate) struct CardBuffer {
    tensor: Flat,
    start: usize,
}

impl CardBuffer {
    pub(crate) fn at(tensor: &Flat, start: usize) -> Self {
        let tensor = tensor.clone();
        Self { tensor, start }
    }
}

/// The GPU memory of a tensor that NCCL reads or writes. While this value lives, CubeCL does not move or free the
/// memory, or reuse it for an operation's result.
pub(super) struct Pinned {
    address: u64,
    len: usize,
    pub(super) dtype: DType,
    _held: Box<dyn Send>,
}

impl Pinned {
    /// Returns the device address of the first element, after checking that there are at least `len` elements.
    pub(super) fn address(&self, len: usize) -> u64 {
        assert!(len <= self.len, "NCCL would pass the end of a tensor");
        self.address
    }
}

/// A function that blocks until a card has run all kernels that were queued when `pin` made this fence.
pub(super) type Fence = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// CUDA's number for `card`, if it is a CUDA card.
pub(super) fn ordinal(card: &Endpoint) -> Option<usize> {
    match card.device.as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(card)) => Some(card.index),
        _ => None,
    }
}

/// Launches, on the current stream, the kernels that compute the tensors of `operations`, and pins the tensors' memory.
/// Returns the pinned operations, and a fence that waits for the kernels. A failed allocation or launch is an error
/// here, before any other card depends on the tensor.
pub(super) fn pin(
    operations: Vec<Operation>,
    card: &Device,
) -> Result<(Vec<Operation<Pinned>>, Fence), String> {
    let mut client = None;
    let mut pin = |CardBuffer { tensor, start }: CardBuffer| {
        assert!(
            tensor.device() == *card,
            "a tensor has left its replica's card"
        );
        let ([len], dtype) = (tensor.dims(), tensor.dtype());
        let fused = tensor.try_into_primitive::<Cube>();
        let fused = fused.expect("a plain tensor on a card");
        let fusion = fused.client.clone();
        let raw = into_contiguous(fusion.resolve_tensor_float::<CubeBackend>(fused));
        let memory = raw.client.get_resource::<CudaServer>(raw.handle.clone());
        let memory = memory.map_err(|error| error.to_string())?;
        client = Some(raw.client.clone());
        Ok::<_, String>(Pinned {
            address: memory.resource().ptr + (start * dtype.size()) as u64,
            len: len.checked_sub(start).expect("a start inside the tensor"),
            dtype,
            _held: Box::new((raw, memory)),
        })
    };
    let mut pinned = Vec::new();
    for operation in operations.into_iter().filter(|it| it.len > 0) {
        pinned.push(Operation {
            kind: operation.kind,
            len: operation.len,
            input: operation.input.map(&mut pin).transpose()?,
            output: operation.output.map(&mut pin).transpose()?,
        });
    }
    // The event that NCCL's call waits for is recorded after the outputs are allocated, because kernels that are
    // still queued may be using that memory.
    let event = client.map(|client| client.sync());
    let wait = || event.map_or(Ok(()), futures_lite::future::block_on);
    let fence = Box::new(|| wait().map_err(|error| error.to_string()));
    Ok((pinned, fence))
}
