//! The stores of `Shared` inputs, so that a teacher which comes with every batch is sent once.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::Device;
use parking_lot::Mutex;

use super::param_store::ParamStore;

/// The cached device copies of a `Shared` input are dropped once it has been absent for this many calls.
const CALLS_KEPT: u32 = 16;

#[derive(Debug, Default)]
struct AgedStore {
    store: Arc<ParamStore>,
    calls_since_use: u32,
}

#[derive(Debug, Default)]
pub(crate) struct SharedStores(Mutex<HashMap<(TypeId, usize), AgedStore>>);

impl SharedStores {
    /// Returns the cached device copies of the `Shared` input that follows `ordinal` others of its type in a batch.
    /// Values are compared before a copy is reused, so a wrong match only costs a transfer.
    pub(crate) fn get(&self, kind: TypeId, ordinal: usize) -> Arc<ParamStore> {
        let mut stores = self.0.lock();
        let kept = stores.entry((kind, ordinal)).or_default();
        kept.calls_since_use = 0;
        kept.store.clone()
    }

    pub(crate) fn count_call(&self) {
        self.0.lock().retain(|_, kept| {
            kept.calls_since_use += 1;
            kept.calls_since_use <= CALLS_KEPT
        });
    }

    pub(crate) fn forget(&self, device: &Device) {
        for kept in self.0.lock().values() {
            kept.store.forget(device);
        }
    }
}
