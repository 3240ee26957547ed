//! An all-gather that runs on into the next call.
//!
//! An update is known only once the backward pass has ended, so the transfer of its weights can overlap only with the
//! next forward pass. The weights are sent after the vote, when each process has all its slices in host memory, so only
//! the loss of a process can keep them from arriving. A bucket is sent once the previous bucket has arrived, because
//! otherwise the next call's first messages would queue behind all the buckets.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use super::across::all_gather_slices;
use super::partition::Slice;
use crate::comm::group::{Call, Payload};
use crate::compat::Late;
use crate::device::Endpoint;
use crate::device::transport::Driver;
use crate::error::Error;
use crate::util::pool::BufferPool;

/// An all-gather of new weights that is ready to start, and will run in the background during the next forward pass.
pub(crate) struct LateGather {
    pub(super) call: Call,
    pub(super) driver: Arc<dyn Driver>,
    pub(super) home: Endpoint,
    /// The pool that the arriving weights take their memory from. Earlier weights return theirs to it once nothing uses
    /// them.
    pub(super) buffers: Arc<BufferPool>,
    /// The indices of the parameters whose new weights will arrive.
    pub(super) entries: Vec<usize>,
    /// This process's slices of the new weights, by bucket, in sending order. Every process has the same number of
    /// buckets.
    pub(super) buckets: Vec<Payload<Vec<Slice>>>,
}

impl LateGather {
    /// Starts the all-gather on a background thread, and returns each parameter's index with its pending value. Call
    /// this only after all processes have agreed to commit the update.
    pub(crate) fn start(self) -> Vec<(usize, Late)> {
        // Buffers that are free now are leftovers of the last update, so they are released. The current weights return
        // their buffers to the pool after the commit.
        self.buffers.clear();
        let (mut senders, mut values) = (HashMap::new(), Vec::new());
        for entry in self.entries {
            let (sender, receiver) = mpsc::channel::<Result<Vec<_>, String>>();
            let (driver, home) = (self.driver.clone(), self.home.clone());
            let buffers = self.buffers.clone();
            // The first thread to read the weight concatenates its slices, and so then finds the weight in its CPU
            // cache.
            let wait = move || match receiver.recv().expect("each entry is answered") {
                Ok(slices) => driver
                    .upload(buffers.concatenate(&slices), &home)
                    .into_flat(),
                Err(error) => panic!("the weights of the last update cannot arrive: {error}"),
            };
            senders.insert(entry, sender);
            values.push((entry, Late::new(wait)));
        }
        let call = self.call.follow_up();
        let all_gather = move |call: &Call| {
            // Errors from `send` are ignored: it fails only if the model has been dropped, and then nobody waits for
            // the weights.
            let result = self.buckets.into_iter().try_for_each(|own| {
                for (entry, slices) in all_gather_slices(call, own)()? {
                    let _ = senders.remove(&entry).map(|sender| sender.send(Ok(slices)));
                }
                Ok(())
            });
            result.inspect_err(|error: &Error| {
                for sender in senders.values() {
                    let _ = sender.send(Err(error.to_string()));
                }
            })
        };
        std::thread::spawn(move || call.run(all_gather));
        values
    }
}
