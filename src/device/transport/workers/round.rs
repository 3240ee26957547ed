//! A round of transfers that involves a remote worker.

use super::inbox::Inbox;
use super::sessions::Sessions;
use crate::compat::{Kind, cat};
use crate::device::transport::path::Hop;
use crate::device::transport::{Path, Transfer, Transport};
use crate::device::{Endpoint, distinct};
use crate::error::Error;
use crate::util::tensor::AnyTensor;

impl Sessions {
    /// Carries out `hops`, some of which involve remote workers, and returns the tensor that arrived for each.
    pub(in crate::device) fn round(
        &self,
        transport: &Transport,
        mut hops: Vec<Hop>,
    ) -> Result<Vec<AnyTensor>, Error> {
        let mut inboxes = Vec::<Inbox<'_>>::new();
        let limit = self.connector.message_bytes();
        for (at, hop) in hops.iter_mut().enumerate() {
            let mut ends = [&hop.target, &hop.source].into_iter();
            let Some(worker) = ends.find(|end| end.kind == Kind::Remote) else {
                continue;
            };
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
        // The commands to the inboxes are sent first, or they would wait behind the uploads on this process's link.
        let proofs: Vec<_> = inboxes.iter().map(Inbox::ask).collect::<Result<_, _>>()?;
        let arrived = transport.carry(hops, |hops| {
            // Flush each target, because burn holds an upload back until its session is next asked for something.
            let uploads = hops.iter().filter(|hop| hop.path == Path::Direct);
            for worker in distinct(uploads.map(|hop| &hop.target)) {
                transport.flush(worker)?;
            }
            for (inbox, proof) in inboxes.iter_mut().zip(proofs) {
                inbox.pass_on(proof, hops)?;
            }
            Ok(())
        })?;
        transport.sync(inboxes.iter().map(|inbox| &inbox.taker))?;
        inboxes.into_iter().for_each(Inbox::release);
        Ok(arrived)
    }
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
        AnyTensor::Float(_) => cat(parts?.into_iter().map(AnyTensor::into_flat).collect()).into(),
        _ => AnyTensor::cat(parts?),
    })
}

/// The error for a quantized tensor on a worker. burn's remote back end has none, and says only "not implemented".
fn cannot_quantize(worker: &Endpoint) -> Error {
    Error::config(format!(
        "{} cannot hold a quantized tensor, since burn has no quantization on remote devices; \
         dequantize the model or the input, or use local devices",
        worker.name
    ))
}
