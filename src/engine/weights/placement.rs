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

/// A description of a module's tensors and of the devices that it runs on, as replicating it and reducing its gradients
/// need. It is valid until the module changes.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) layout: Layout,
    pub(crate) topology: Topology,
    /// Whether int inputs, outputs and parameters take the default int type of each device.
    pub(crate) converts_ints: bool,
    /// What the module holds in fields that burn's visitors do not see. It is left empty for a module passed as a
    /// `Shared` input, for which this struct is made anew in each call.
    pub(crate) plain: PlainFields,
    /// For inference, the version of the list of live devices from which this struct was made. Inference skips lost
    /// devices and takes restarted workers back, so it is made anew when that list changes. It is `None` for training.
    pub(crate) epoch: Option<u64>,
}

impl Placement {
    /// Describes `module`'s tensors and the devices of `replicas`, which must not be empty. A module without tensors is
    /// taken to be on the first replica's device.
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
        let differs = |endpoint: &Endpoint| default_int(&endpoint.device) != home_type;
        // A plain int `Tensor` field cannot be converted, and its type would then differ from the converted inputs'.
        let converts_ints = topology.devices.iter().any(differs) && !has_plain_int_tensor(module);
        Ok(Self {
            layout,
            topology,
            converts_ints,
            plain: PlainFields::default(),
            epoch: None,
        })
    }

    /// Returns the communicator among this process's devices. `partition` divides the parameters into slices, and
    /// `owner_devices` are the devices that update this process's slices.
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
