//! A whole weight's way to and from a file. Only the main process has the file, and it holds one weight at a time.

use std::ops::Range;

use burn::tensor::TensorData;

use super::{ShardedWeights, Weight};
use crate::comm::group::{Call, MAIN, concatenate};
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::bytes::concat;
use crate::util::tensor::{AnyTensor, Flat};

const TOPIC: &str = "a span of a weight";

impl Weight {
    /// The `whole` weight, which is in the layout that the model computes with, as a record has it.
    pub(crate) fn to_saved(&self, whole: TensorData) -> Result<TensorData, Error> {
        let (bytes, _, dtype) = whole.into_parts();
        (self.to_saved)(TensorData::from_bytes(bytes, self.shape.clone(), dtype))
    }
}

impl ShardedWeights {
    /// Joins the processes' `spans` of something that is cut as `weight` is. All call this, and the main one gets the result.
    pub(crate) fn join(
        call: &Call,
        weight: &Weight,
        span: Option<TensorData>,
    ) -> Result<Option<TensorData>, Error> {
        if call.rank() != MAIN {
            call.send([MAIN], TOPIC, (&(), Vec::from_iter(span)));
            return Ok(None);
        }
        // Spans lie in the order of their processes.
        let all = call.receive_all(TOPIC, ((), Vec::from_iter(span)))?;
        let spans = Vec::from_iter(all.into_iter().flat_map(|((), span)| span));
        Ok(Some(concatenate(&spans, weight.shape.clone())))
    }

    /// The whole of `weight`, in the main process. All call this.
    pub(crate) fn gather(
        &self,
        call: &Call,
        weight: &Weight,
        transport: &Transport,
    ) -> Result<Option<TensorData>, Error> {
        let span = self.span(weight.entry).map(|span| (span, &self.plan.home));
        let span = transport.read_all(Vec::from_iter(span))?.pop();
        Self::join(call, weight, span)
    }

    /// Undoes `join`, and puts this process's span on its device.
    pub(crate) fn scatter(
        &self,
        call: &Call,
        entry: usize,
        whole: Option<TensorData>,
        transport: &Transport,
    ) -> Result<Option<Flat>, Error> {
        let mut own = None;
        for (process, span) in self.plan.partition.spans(entry) {
            match &whole {
                Some(whole) if process == MAIN => own = Some(copy_of(whole, span)),
                Some(whole) => call.send([process], TOPIC, (&(), vec![copy_of(whole, span)])),
                None if process == call.rank() => own = call.receive::<()>(MAIN, TOPIC)?.1.pop(),
                None => {}
            }
        }
        let home = &self.plan.home;
        let upload = |data| Ok(AnyTensor::from_data(data, &home.device).into_flat());
        own.map(|data| transport.compute(home, || upload(data)))
            .transpose()
    }

    /// Gives the weight at `entry` the value `whole`, which the main process has. All call this.
    pub(super) fn set(
        &mut self,
        call: &Call,
        entry: usize,
        whole: Option<TensorData>,
        transport: &Transport,
    ) -> Result<(), Error> {
        if let Some(span) = self.scatter(call, entry, whole, transport)? {
            self.set_span(entry, span);
        }
        Ok(())
    }
}

/// Hands out the tensor at `path`, which only the main process reads through `saved`. All call this, and get the value
/// that their module takes. For a sharded weight that is its stand-in, and its own value goes into `sharded`.
pub(crate) fn distribute(
    call: &Call,
    sharded: Option<&mut ShardedWeights>,
    path: &str,
    transport: &Transport,
    saved: impl FnOnce() -> Result<TensorData, Error>,
) -> Result<TensorData, Error> {
    let Some((weight, sharded)) = sharded.and_then(|it| Some((it.weight(path)?.clone(), it)))
    else {
        let payload = || Ok(((), vec![saved()?]));
        let ((), mut data) = call.broadcast((MAIN, "a saved tensor"), payload)?;
        return Ok(data.remove(0));
    };
    let read = || (weight.from_saved)(saved()?.convert_dtype(weight.dtype));
    let whole = (call.rank() == MAIN).then(read).transpose()?;
    sharded.set(call, weight.entry, whole, transport)?;
    let stand_in_shape = vec![1; weight.saved_shape.num_dims()];
    Ok(TensorData::zeros::<f32, _>(stand_in_shape))
}

/// These elements, in memory of their own, since a view would keep the whole.
fn copy_of(data: &TensorData, span: Range<usize>) -> TensorData {
    let width = data.dtype().size();
    let bytes = concat(&[&data.as_bytes()[span.start * width..span.end * width]]);
    TensorData::from_bytes(bytes, [span.len()], data.dtype())
}
