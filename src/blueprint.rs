//! How one module maps onto one list of devices.

use burn::module::Module;
use burn::tensor::Device;

use crate::error::Error;
use crate::params::Layout;
use crate::transfer::{Bucket, Topology, Wire, plan_buckets};

/// Everything that replicating and reducing need to know, valid until the module changes.
#[derive(Debug)]
pub(crate) struct Blueprint {
    pub(crate) layout: Layout,
    pub(crate) topology: Topology,
    pub(crate) buckets: Vec<Bucket>,
}

impl Blueprint {
    /// `replicas` is not empty. A module without tensors is at home on the first of them.
    pub(crate) fn new<M: Module>(
        module: &M,
        replicas: &[Device],
        wire: &Wire,
    ) -> Result<Self, Error> {
        let layout = Layout::of(module);
        let home = Layout::home(module)?;
        let topology = Topology::new(home.as_ref().unwrap_or(&replicas[0]), replicas);
        let buckets = plan_buckets(&layout.entries, &topology, wire.bucket_bytes);
        Ok(Self {
            layout,
            topology,
            buckets,
        })
    }
}
