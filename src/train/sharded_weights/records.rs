//! Moving whole sharded weights between the processes and a file. Only the main process opens the file, and it holds
//! one weight at a time.

use burn::tensor::TensorData;

use super::{ShardedWeights, Weight};
use crate::comm::collective::Sliced;
use crate::comm::group::{Call, MAIN};
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::bytes::{concatenate, copy_out};
use crate::util::tensor::{AnyTensor, Flat};

const TOPIC: &str = "a slice of a weight";

impl Weight {
    /// Applies the parameter's `on_save` mapper to the `whole` weight, which may transpose or reshape it for a record.
    pub(crate) fn to_saved(&self, whole: TensorData) -> Result<TensorData, Error> {
        let (bytes, _, dtype) = whole.into_parts();
        (self.to_saved)(TensorData::from_bytes(bytes, self.shape.clone(), dtype))
    }
}

impl ShardedWeights {
    /// Concatenates all processes' slices of a tensor that is sharded like `weight`. `pieces` are this process's
    /// slices, in the order of the elements. All processes must call this, and only the main process receives the
    /// result.
    pub(crate) fn join(
        call: &Call,
        weight: &Weight,
        pieces: Vec<TensorData>,
    ) -> Result<Option<TensorData>, Error> {
        if call.rank() != MAIN {
            call.send([MAIN], TOPIC, &(), pieces);
            return Ok(None);
        }
        // Concatenating is enough, because the slices lie in the order of their processes.
        let all = call.receive_all(TOPIC, ((), pieces))?;
        let pieces = Vec::from_iter(all.into_iter().flat_map(|((), pieces)| pieces));
        Ok(Some(concatenate(&pieces, weight.shape.clone())))
    }

    /// Gathers the whole of `weight`, and returns it in the main process only. All processes must call this.
    pub(crate) fn gather(
        &self,
        call: &Call,
        weight: &Weight,
        transport: &Transport,
    ) -> Result<Option<TensorData>, Error> {
        let at_home = |sliced: Sliced<Flat>| (sliced.value, &self.plan.home);
        let own = self.slices(weight.entry).map(at_home).collect();
        Self::join(call, weight, transport.read_all(own)?)
    }

    /// Cuts the main process's `whole` tensor like the sharded weight at index `entry`, and sends each process its
    /// range. Returns this process's elements on its device, if it has any. All processes must call this.
    pub(crate) fn scatter(
        &self,
        call: &Call,
        entry: usize,
        whole: Option<TensorData>,
        transport: &Transport,
    ) -> Result<Option<Flat>, Error> {
        let mut own = None;
        for (process, range) in self.plan.partition.ranges(entry) {
            let copy = |whole| copy_out(whole, range.start, [range.len()]);
            match &whole {
                Some(whole) if process == MAIN => own = Some(copy(whole)),
                Some(whole) => call.send([process], TOPIC, &(), vec![copy(whole)]),
                None if process == call.rank() => own = call.receive::<()>(MAIN, TOPIC)?.1.pop(),
                None => {}
            }
        }
        let home = &self.plan.home;
        let upload = |data| Ok(AnyTensor::from_data(data, &home.device).into_flat());
        own.map(|data| transport.compute(home, || upload(data)))
            .transpose()
    }
}

/// Sends the tensor at `path`, which only the main process reads through `saved`, to all processes. All must call this,
/// and each receives the value to put into its module. For a sharded weight that value is a one-element placeholder,
/// and the process's slice of the real value is stored in `sharded`.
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
        let ((), mut data) = call.broadcast(MAIN, "a saved tensor", payload)?;
        return Ok(data.remove(0));
    };
    let read = || (weight.from_saved)(saved()?.convert_dtype(weight.dtype));
    let whole = (call.rank() == MAIN).then(read).transpose()?;
    if let Some(elements) = sharded.scatter(call, weight.entry, whole, transport)? {
        sharded.set_own_elements(weight.entry, elements);
    }
    let placeholder_shape = vec![1; weight.saved_shape.num_dims()];
    Ok(TensorData::zeros::<f32, _>(placeholder_shape))
}
