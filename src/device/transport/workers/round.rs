//! What a round of transfers has to do first for the hops that involve a remote worker.

use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor};

use super::inbox::Inbox;
use crate::compat::{Kind, cat};
use crate::device::Endpoint;
use crate::device::transport::connector::MESSAGE_BYTES;
use crate::device::transport::path::Hop;
use crate::device::transport::{Path, Transfer, Transport};
use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// Starts those of the transfers in `hops` that go from worker to worker, and returns the receivers' extra connections
/// that fetch them. A tensor whose receiver cannot fetch is rerouted through this process's memory. One that is too
/// large for a message to or from a worker is sent here and now, in slices.
pub(crate) fn start_on_workers<'a>(
    transport: &'a Transport,
    hops: &mut [Hop],
) -> Result<Vec<Inbox<'a>>, Error> {
    let mut inboxes = Vec::<Inbox<'_>>::new();
    for (at, hop) in hops.iter_mut().enumerate() {
        let ends = [&hop.source, &hop.target];
        let Some(worker) = ends.into_iter().rfind(|end| end.kind == Kind::Remote) else {
            continue;
        };
        let network = transport.network_of(worker);
        let limit = network.map_or(MESSAGE_BYTES, |network| network.connector.message_bytes());
        if hop.tensor.is_quantized() {
            return Err(cannot_quantize(worker));
        } else if hop.tensor.bytes() > limit {
            hop.arrived = Some(in_parts(transport, hop, limit)?);
        } else if hop.path == Path::Fetch {
            if !inboxes.iter().any(|inbox| inbox.taker == hop.target) {
                inboxes.extend(Inbox::new(transport, &hop.target)?);
            }
            match inboxes.iter_mut().find(|inbox| inbox.taker == hop.target) {
                Some(inbox) => inbox.fetch(at, hop)?,
                None => hop.path = Path::Host,
            }
        }
    }
    Ok(inboxes)
}

fn in_parts(transport: &Transport, hop: &Hop, limit: usize) -> Result<AnyTensor, Error> {
    let (len, whole) = (hop.tensor.len(), hop.tensor.clone().flatten());
    let step = limit / whole.dtype().size();
    let send = |start: usize| {
        let part = Transfer {
            tensor: whole.clone().slice(start..len.min(start + step)),
            source: &hop.source,
            targets: vec![&hop.target],
        };
        Ok(transport.round(vec![part], None)?.remove(0))
    };
    let parts: Result<Vec<_>, Error> = (0..len).step_by(step).map(send).collect();
    Ok(match whole {
        AnyTensor::Float(_) => cat(typed(parts?)).into(),
        AnyTensor::Int(_) => Tensor::cat(typed::<Int>(parts?), 0).into(),
        AnyTensor::Bool(_) => Tensor::cat(typed::<Bool>(parts?), 0).into(),
    })
}

fn typed<K: Basic>(parts: Vec<AnyTensor>) -> Vec<Tensor<1, K>> {
    parts.into_iter().map(AnyTensor::into_flat_of).collect()
}

/// The error for a quantized tensor on a worker. burn does not support that, and says only "not implemented".
fn cannot_quantize(worker: &Endpoint) -> Error {
    Error::config(format!(
        "{} cannot hold a quantized tensor, since burn has no quantization on remote devices; \
         dequantize the model or the input, or use local devices",
        worker.name
    ))
}
