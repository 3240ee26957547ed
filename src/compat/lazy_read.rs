//! Reading from a GPU now, and with a deadline.
//!
//! CubeCL's `into_data` copies nothing. It gives bytes that are fetched when they are first touched,
//! by whichever thread touches them and in that thread's stream, which may not be the one that wrote
//! them. That fetch then blocks, so a future's timeout cannot end it. Here a thread of a pool takes on
//! the caller's stream and touches the bytes, and the caller waits for that thread.

use blocking::{Task, unblock};
use burn::tensor::{StreamId, Tensor, TensorData, read_sync};

use crate::util::panics::catch;
use crate::util::tensor::AnyTensor;

/// Starts to read `tensor`. If its device never answers, the helper thread is left behind.
pub(crate) fn read_on_helper_thread(tensor: AnyTensor) -> Task<Result<TensorData, String>> {
    let stream = StreamId::current();
    let read = move || {
        let data = read_sync(tensor.into_data())?;
        std::hint::black_box(data.as_bytes());
        Ok(data)
    };
    unblock(move || stream.executes(|| catch(read).flatten()))
}

/// Forces the lazy copy of a tensor that burn has just moved to the CPU to happen now. If the tensor is tracked, the
/// copy of its gradient is forced in the same way during the backward pass.
pub(crate) fn read_tracked_now<const D: usize>(on_host: Tensor<D>) -> Tensor<D> {
    on_host * 1.0
}
