//! Copying tensors among the CUDA cards of one process, by NCCL's broadcast.

use super::Collective;
use super::copy::Owned;
use crate::comm::group::Call;
use crate::comm::nccl::{self, CardBuffer, NcclOp, Operation};
use crate::device::report::Content;
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat};

/// The fewest bytes that are copied by NCCL. A smaller copy is quicker through the host, where it takes one read
/// instead of a wait for each card.
const SMALLEST_COPY: usize = 1 << 20;

impl Collective<'_> {
    /// Broadcasts each tensor from the GPU that holds it to all GPUs by NCCL, and returns each tensor's copies by
    /// device index.
    ///
    /// Returns `None` if the tensors must go through the host instead. One such case is a copy among only some of a
    /// model's cards, since each set of cards would need its own communicator.
    pub(super) fn copy_on_cards(
        &self,
        tensors: &[Owned],
        content: Content,
    ) -> Result<Option<Vec<Vec<AnyTensor>>>, Error> {
        let (transport, alone) = (self.transport, &Call::default());
        let bytes: usize = tensors.iter().map(|owned| owned.tensor.bytes()).sum();
        let is_worth_it = bytes >= SMALLEST_COPY.min(transport.chunk_bytes())
            && tensors.iter().all(|owned| owned.item().is_packable)
            && transport.are_all(self.devices);
        let comm = is_worth_it.then(|| nccl::connect(alone, self.devices, transport));
        let Some(comm) = comm.transpose()?.flatten() else {
            return Ok(None);
        };
        let (mut job, mut all) = (comm.new_job(), Vec::new());
        for owned in tensors {
            let (tensor, owner) = (&owned.tensor, owned.owner);
            let original = tensor.clone().without_autodiff().into_flat();
            let mut copies = Vec::new();
            for (device, card) in self.devices.iter().enumerate() {
                // The broadcast's root uses the original as both input and output, which NCCL then leaves unchanged.
                let copy = match device == owner {
                    true => original.clone(),
                    false => Flat::empty([tensor.len()], (&card.device, tensor.dtype())),
                };
                job[device].push(Operation {
                    kind: NcclOp::Broadcast(owner),
                    len: tensor.len(),
                    input: (device == owner).then(|| CardBuffer::at(&copy, 0)),
                    output: Some(CardBuffer::at(&copy, 0)),
                });
                copies.push(AnyTensor::from(copy).with_context(&tensor.device()));
            }
            comm.count_lap(&original, content, transport);
            all.push(copies);
        }
        comm.run(job, alone, transport).map(|()| Some(all))
    }
}
