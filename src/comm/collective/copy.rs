//! The collectives that copy: broadcast, all-gather, scatter and gather.

use std::collections::HashMap;

use super::chunks::{Chunk, ItemSpec, plan_chunks};
use super::schedule::{Move, Route, Schedule};
use super::unpack::{Unpacker, pack};
use super::{Buffers, Collective};
use crate::device::HOME;
use crate::device::report::Content;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// A tensor for a collective, and the index of its root: the device that it is copied from, or scattered to.
pub(crate) struct Owned {
    pub(crate) tensor: AnyTensor,
    pub(crate) owner: usize,
    /// Whether the tensor's copies may be kept for longer than those of the tensors in the same chunk, as a frozen
    /// weight's are. Such a copy must not be a view that keeps the whole chunk in memory.
    pub(crate) outlasts: bool,
}

impl Owned {
    pub(crate) fn new(tensor: impl Into<AnyTensor>, owner: usize) -> Self {
        Self {
            tensor: tensor.into(),
            owner,
            outlasts: false,
        }
    }

    pub(super) fn item(&self) -> ItemSpec {
        let (len, dtype) = (self.tensor.len(), self.tensor.dtype());
        ItemSpec {
            len,
            dtype,
            owner: self.owner,
            // A tensor that autodiff tracks travels alone: packed with others, it would get a zero gradient even if
            // nothing used it.
            is_packable: dtype.is_float() && len > 0 && !self.tensor.is_tracked(),
        }
    }
}

/// Whether slices of tensors travel to the devices that update them (scatter, reduce) or from those devices (gather).
#[derive(Clone, Copy)]
pub(super) enum Way {
    ToOwners,
    FromOwners,
}

impl Collective<'_> {
    /// Copies each tensor from the device that holds it to all devices, and returns each tensor's copies by device
    /// index. The copies may be flattened. If one device holds all tensors, this is a broadcast.
    pub(crate) fn all_gather(
        &self,
        tensors: Vec<Owned>,
        content: Content,
    ) -> Result<Vec<Vec<AnyTensor>>, Error> {
        if self.devices.len() == 1 {
            return Ok(tensors
                .into_iter()
                .map(|owned| vec![owned.tensor])
                .collect());
        }
        #[cfg(feature = "cuda")]
        if let Some(copies) = self.copy_on_cards(&tensors, content)? {
            return Ok(copies);
        }
        let items: Vec<_> = tensors.iter().map(Owned::item).collect();
        let (mut route, sizes) = self.choose(&items)?;
        // Tensors that autodiff tracks always go through the host, so a ring would only add transfers.
        if tensors.iter().any(|owned| owned.tensor.is_tracked()) {
            route = Route::Star;
        }
        let chunks = plan_chunks(&items, sizes);
        let schedule = Schedule::all_gather(&owners(&chunks), self.devices.len(), route);
        let mut copies = Copier::new(&tensors, &items, &chunks, self.devices.len());
        self.run(&schedule, content, &mut copies)?;
        let on_all_devices = |item| {
            (0..self.devices.len())
                .map(|device| copies.take(item, device))
                .collect()
        };
        Ok((0..items.len()).map(on_all_devices).collect())
    }

    /// Scatters or gathers, as `way` says: sends each tensor from the model's own device to the device that its `owner`
    /// field names, or back. A tensor may arrive flattened. One that need not move is returned as it is.
    pub(super) fn deliver(
        &self,
        tensors: Vec<Owned>,
        way: Way,
        content: Content,
    ) -> Result<Vec<AnyTensor>, Error> {
        let ends = |owned: &Owned| match way {
            Way::ToOwners => [HOME, owned.owner],
            Way::FromOwners => [owned.owner, HOME],
        };
        let mut all = Vec::from_iter(tensors.iter().map(|owned| owned.tensor.clone()));
        let moves = |(_, owned): &(usize, Owned)| owned.owner != HOME;
        let (places, tensors): (Vec<_>, Vec<_>) =
            tensors.into_iter().enumerate().filter(moves).unzip();
        #[cfg(feature = "cuda")]
        {
            let from_source = |owned: &Owned| Owned::new(owned.tensor.clone(), ends(owned)[0]);
            let from_sources = Vec::from_iter(tensors.iter().map(from_source));
            if let Some(copies) = self.copy_on_cards(&from_sources, content)? {
                for ((at, owned), mut copies) in places.into_iter().zip(tensors).zip(copies) {
                    all[at] = copies.swap_remove(ends(&owned)[1]);
                }
                return Ok(all);
            }
        }
        let items: Vec<_> = tensors.iter().map(Owned::item).collect();
        let chunks = plan_chunks(&items, self.sizes(usize::MAX));
        let mut copies = Copier::new(&tensors, &items, &chunks, self.devices.len());
        let schedule = match way {
            Way::ToOwners => Schedule::scatter(&owners(&chunks), self.devices.len()),
            Way::FromOwners => Schedule::gather(&owners(&chunks), self.devices.len()),
        };
        self.run(&schedule, content, &mut copies)?;
        for (index, at) in places.into_iter().enumerate() {
            all[at] = copies.take(index, ends(&tensors[index])[1]);
        }
        Ok(all)
    }
}

pub(super) fn owners(chunks: &[Chunk]) -> Vec<usize> {
    chunks.iter().map(|chunk| chunk.owner).collect()
}

struct Copier<'a> {
    originals: &'a [Owned],
    items: &'a [ItemSpec],
    chunks: &'a [Chunk],
    /// The chunks that a device has yet to forward, by chunk and device.
    in_transit: HashMap<(usize, usize), AnyTensor>,
    arrived: Vec<Unpacker<'a>>,
}

impl<'a> Copier<'a> {
    fn new(owned: &'a [Owned], items: &'a [ItemSpec], chunks: &'a [Chunk], devices: usize) -> Self {
        Self {
            originals: owned,
            items,
            chunks,
            in_transit: HashMap::new(),
            arrived: (0..devices).map(|_| Unpacker::new(items)).collect(),
        }
    }

    /// Removes and returns the copy of `item` that has arrived on `device`, or the original if the item started there.
    fn take(&mut self, item: usize, device: usize) -> AnyTensor {
        let arrived = self.arrived[device].tensors[item].take();
        arrived.unwrap_or_else(|| self.originals[item].tensor.clone())
    }
}

impl Buffers for Copier<'_> {
    fn send(&mut self, chunk: usize, from: usize, is_last: bool) -> Option<AnyTensor> {
        let data = self.in_transit.remove(&(chunk, from)).unwrap_or_else(|| {
            let parts = self.chunks[chunk].segments.iter().map(|segment| {
                let tensor = self.originals[segment.item].tensor.clone();
                match self.items[segment.item].is_packable {
                    true => tensor.slice(segment.range.clone()),
                    false => tensor,
                }
            });
            pack(parts.collect())
        });
        if !is_last {
            self.in_transit.insert((chunk, from), data.clone());
        }
        Some(data)
    }

    fn receive(&mut self, Move { chunk, to, .. }: Move, data: AnyTensor, is_sent_on: bool) {
        if is_sent_on {
            self.in_transit.insert((chunk, to), data.clone());
        }
        let outlasts = |item: usize| self.originals[item].outlasts;
        self.arrived[to].add(&self.chunks[chunk], data, outlasts);
    }
}
