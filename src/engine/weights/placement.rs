//! How one module maps onto one list of devices.

use std::sync::Arc;

use burn::module::Module;

use crate::comm::collective::{Collective, Local, Partition};
use crate::comm::group::Call;
use crate::compat::{PlainFields, has_plain_int_tensor};
use crate::device::transport::{Transport, default_int};
use crate::device::{Endpoint, Topology};
use crate::engine::runtime::Mesh;
use crate::error::Error;
use crate::params::Layout;

/// Everything that replicating and reducing need to know, valid until the module changes.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) layout: Layout,
    pub(crate) topology: Topology,
    /// Whether int inputs, outputs and parameters take the default int type of each device.
    pub(crate) converts_ints: bool,
    /// Left empty for a `Shared` module, which is placed anew for each call.
    pub(crate) plain: PlainFields,
    /// That of the transport's health, for inference, which goes without lost devices and takes restarted workers back.
    pub(crate) epoch: Option<u64>,
}

impl Placement {
    /// `replicas` is not empty. A module without tensors is at home on the first of them.
    pub(crate) fn new<M: Module>(
        module: &M,
        replicas: &[Endpoint],
        transport: &Transport,
    ) -> Result<Self, Error> {
        let layout = Layout::of(module);
        let home = match Layout::home(module)? {
            Some(device) => transport.locate(&device),
            None => replicas[0].clone(),
        };
        let topology = Topology::new(home, replicas);
        let home_type = default_int(&topology.home().device);
        let differs = |rank: &Endpoint| default_int(&rank.device) != home_type;
        // A plain int tensor cannot be converted, and would no longer fit the inputs.
        let converts_ints = topology.devices.iter().any(differs) && !has_plain_int_tensor(module);
        Ok(Self {
            layout,
            topology,
            converts_ints,
            plain: PlainFields::default(),
            epoch: None,
        })
    }

    /// The communicator among the devices, of which `owner_devices` have this process's parts of `partition`.
    pub(crate) fn communicator<'a>(
        &'a self,
        mesh: &'a Mesh,
        call: &Call,
        partition: Arc<Partition>,
        owner_devices: Vec<usize>,
    ) -> Local<'a> {
        Local {
            collective: Collective {
                devices: &self.topology.devices,
                transport: &mesh.transport,
            },
            entries: &self.layout.entries,
            partition,
            process: call.rank(),
            owner_devices,
        }
    }
}
