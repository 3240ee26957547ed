//! One card's part in a call to NCCL, and finding the memory of the tensors that it names.

use burn::backend::{Cube, DispatchDevice};
use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl_cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use crate::device::Endpoint;
use crate::util::tensor::Flat;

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

/// One card's part in an NCCL call on `len` elements. Its tensors are plain floats of one type.
pub(crate) struct Operation<T = Flat> {
    pub(crate) kind: NcclOp,
    pub(crate) len: usize,
    pub(crate) input: Option<CardBuffer<T>>,
    /// Where NCCL writes the result, without burn knowing. The tensor must therefore be new, and unused until the call
    /// has been waited for. Only the root of a broadcast may name its input here, which NCCL then leaves unchanged.
    pub(crate) output: Option<CardBuffer<T>>,
}

/// The elements of a tensor from `start` on.
pub(crate) struct CardBuffer<T = Flat> {
    pub(crate) tensor: T,
    pub(crate) start: usize,
}

impl CardBuffer {
    pub(crate) fn at(tensor: &Flat, start: usize) -> Self {
        let tensor = tensor.clone();
        Self { tensor, start }
    }
}

/// The memory of a tensor on a card. While this value lives, CubeCL does not move or free the memory, or reuse it for
/// an operation's result.
pub(super) struct Pinned {
    address: u64,
    len: usize,
    pub(super) dtype: DType,
    _held: Box<dyn Send>,
}

impl CardBuffer<Pinned> {
    /// Returns the device address of element `start`, after checking that the tensor has `len` elements from there on.
    pub(super) fn address(&self, len: usize) -> u64 {
        let tensor = &self.tensor;
        assert!(
            self.start + len <= tensor.len,
            "NCCL would pass the end of a tensor"
        );
        tensor.address + (self.start * tensor.dtype.size()) as u64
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
        let fused = tensor
            .try_into_primitive::<Cube>()
            .expect("a plain tensor on a card");
        let raw = into_contiguous(
            fused
                .client
                .clone()
                .resolve_tensor_float::<CubeBackend>(fused),
        );
        let memory = raw
            .client
            .get_resource::<<CudaRuntime as Runtime>::Server>(raw.handle.clone());
        let memory = memory.map_err(|error| error.to_string())?;
        client = Some(raw.client.clone());
        let tensor = Pinned {
            address: memory.resource().ptr,
            len,
            dtype,
            _held: Box::new((raw, memory)),
        };
        Ok::<_, String>(CardBuffer { tensor, start })
    };
    let mut pinned = Vec::new();
    for Operation {
        kind,
        len,
        input,
        output,
    } in operations.into_iter().filter(|it| it.len > 0)
    {
        let input = input.map(&mut pin).transpose()?;
        let output = output.map(&mut pin).transpose()?;
        pinned.push(Operation {
            kind,
            len,
            input,
            output,
        });
    }
    // The fence is made after the outputs are allocated, because kernels that are still queued may be using that
    // memory.
    let event = client.map(|client| client.sync());
    let wait = || event.map_or(Ok(()), futures_lite::future::block_on);
    Ok((
        pinned,
        Box::new(|| wait().map_err(|error| error.to_string())),
    ))
}
