//! What the transport needs of burn to reach workers. Tests put a fake in its place.

use std::sync::Arc;

use futures_lite::future::BoxedLocal;

use super::Calls;
use crate::device::Endpoint;
use crate::error::FaultKind;

/// The most bytes in one message to or from a worker. A message over 1 GiB breaks the connection, so this limit leaves
/// a margin, and also bounds the worker's buffers.
pub(crate) const MESSAGE_BYTES: usize = 256 << 20;

/// A future that opens one more connection to a remote worker's device. It resolves to `None` if the worker refuses.
pub(crate) type Opening = BoxedLocal<Result<Option<Endpoint>, String>>;

pub(crate) trait Connector: std::fmt::Debug + Send + Sync {
    /// Starts to open one more connection to the remote device `worker`, for fetching tensors from other workers.
    fn open_session(&self, worker: &Endpoint) -> Opening;

    /// Releases the socket of a connection to a worker that will not be used again.
    fn retire(&self, _session: &Endpoint) {}

    /// The most bytes in one message to or from a worker. A larger tensor is sent in parts.
    fn message_bytes(&self) -> usize {
        MESSAGE_BYTES
    }

    /// Ensures that none of a model's `calls` in progress waits for a silent `worker` long past the model's timeout.
    fn watch(&self, _worker: &Endpoint, _calls: &Arc<Calls>) {}

    /// Returns why the connection to the remote device `worker` has closed, if a reason is known.
    fn why_closed(&self, worker: &Endpoint) -> Option<(FaultKind, String)>;

    /// Reconnects to the worker of `lost`, and returns the device that replaces it, if the worker answers now.
    fn reconnect(&self, lost: &Endpoint) -> Option<Endpoint>;
}
