//! A module's layout: the list of its float tensors, each with its role, type and length.

use std::collections::HashMap;
use std::hash::Hash;

use burn::module::{Flag, Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, DType, Device, Int, Tensor};

use super::path::places;
use crate::compat::{Label, find_statistics};
use crate::error::Error;

/// The container type of an empty submodule that a `SyncBatchNorm` visits before its fields, so that a module visitor
/// can tell it from a plain `BatchNorm`.
pub(crate) const SYNC_MARKER: &str = "Marker:Synchronised";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// A parameter that is an autodiff leaf, and receives a gradient.
    Trainable,
    /// A tensor that autodiff computes from another module's parameter, and so is no leaf, as after `to_device`.
    Derived,
    /// A parameter that receives no gradient, because it is frozen or in validation mode.
    Constant,
    /// The value of one of burn's `RunningState`s, such as a batch norm's running mean.
    Statistic,
}

/// The layer that keeps a running statistic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layer {
    /// burn's `BatchNorm`, with its training flag on.
    TrainingNorm,
    /// burn's `BatchNorm`, with its training flag off.
    FrozenNorm,
    SyncNorm,
    /// Any other layer. A tensor that is not a running statistic also has this value.
    Other,
}

impl Layer {
    pub(crate) fn is_plain_norm(self) -> bool {
        matches!(self, Self::TrainingNorm | Self::FrozenNorm)
    }
}

/// Describes one float tensor of a module: a parameter or a running statistic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) id: ParamId,
    pub(crate) role: Role,
    pub(crate) layer: Layer,
    /// Whether the tensor is in a gate of one of burn's recurrent layers, which run only in the device's default float
    /// type.
    pub(crate) is_gate: bool,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
}

impl Entry {
    /// Returns the dtype that replicas hold this tensor in, given the trainer's mixed-precision `compute_dtype`.
    pub(crate) fn type_under(&self, compute_dtype: Option<DType>) -> DType {
        compute_dtype
            .filter(|_| !self.is_gate)
            .unwrap_or(self.dtype)
    }

    pub(crate) fn is_tracked(&self) -> bool {
        matches!(self.role, Role::Trainable | Role::Derived)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// The module's float tensors, in the order in which burn's visitors meet them. Other code names a tensor by its
    /// index here.
    pub(crate) entries: Vec<Entry>,
    /// Whether any parameter is on an autodiff device.
    pub(crate) autodiff: bool,
    /// Whether any parameter is on a device with gradient checkpointing.
    pub(crate) checkpointing: bool,
    /// Whether any layer's training flag is on.
    pub(crate) flag_on: bool,
    /// Whether the module contains an `RmsNorm`.
    pub(crate) has_rms_norm: bool,
    /// Whether the module contains a `SyncBatchNorm`.
    pub(crate) synchronised: bool,
    /// The index in `entries` of a tensor of the first unsynchronised `BatchNorm` that is in training mode.
    pub(crate) training_batch_norm: Option<usize>,
}

impl Layout {
    /// For each of the module's float tensors, its number of elements if it is trainable, and `None` otherwise.
    pub(crate) fn trainable_lens(&self) -> Vec<Option<usize>> {
        let len = |entry: &Entry| (entry.role == Role::Trainable).then_some(entry.len);
        self.entries.iter().map(len).collect()
    }

    /// Lists the tensors of `module`. This initialises its lazy parameters, and applies the pending updates of its
    /// running statistics.
    pub(crate) fn of<M: Module>(module: &M) -> Self {
        let mut survey = Survey::default();
        module.visit(&mut survey);

        let mut layout = survey.layout;
        let are_statistics = find_statistics(module.valid());
        for (entry, is_statistic) in layout.entries.iter_mut().zip(are_statistics) {
            match is_statistic {
                true => entry.role = Role::Statistic,
                false => entry.layer = Layer::Other,
            }
        }
        layout
    }

    /// Whether a layer other than a batch norm keeps a `RunningState`, burn's counterpart of a PyTorch buffer.
    pub(crate) fn has_own_state(&self) -> bool {
        (self.entries.iter())
            .any(|entry| entry.role == Role::Statistic && entry.layer == Layer::Other)
    }

    /// Whether a layer other than `SyncBatchNorm` keeps running statistics, which each replica then computes from its
    /// own rows alone.
    pub(crate) fn has_shard_statistics(&self) -> bool {
        (self.entries.iter())
            .any(|entry| entry.role == Role::Statistic && entry.layer != Layer::SyncNorm)
    }

    pub(crate) fn norm_statistics(&self) -> Vec<ParamId> {
        let statistics = self.entries.iter().filter(|it| it.layer != Layer::Other);
        statistics.map(|entry| entry.id).collect()
    }

    /// Names, for a message, the first unsynchronised `BatchNorm` of `module` whose training flag is on.
    pub(crate) fn training_norm<M: Module>(&self, module: &M) -> Option<String> {
        let entry = self.training_batch_norm?;
        Some(match places(module)[entry].path.rsplit_once('.') {
            Some((layer, _)) => format!("the BatchNorm `{layer}`"),
            None => "the BatchNorm".to_owned(),
        })
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        self.entries.iter().any(|entry| entry.role == role)
    }

    pub(crate) fn is_tracked(&self) -> bool {
        self.entries.iter().any(Entry::is_tracked)
    }

    /// Returns the device of `module`, or `None` if it has no tensors. Tensors on several devices are an error.
    pub(crate) fn home<M: Module>(module: &M) -> Result<Option<Device>, Error> {
        match module.devices().as_slice() {
            [first, second, ..] => Err(Error::config(format!(
                "the module has tensors on both {} and {}; `fork` it to one device first",
                Label(first),
                Label(second),
            ))),
            devices => Ok(devices.first().cloned()),
        }
    }

    /// Returns an error if one trainable parameter appears in two fields of `module`.
    pub(crate) fn check_untied<M: Module>(&self, module: &M) -> Result<(), Error> {
        let mut seen = HashMap::new();
        for (index, entry) in self.entries.iter().enumerate() {
            if entry.role == Role::Trainable
                && let Some(first) = seen.insert(entry.id, index)
            {
                let places = places(module);
                return Err(Error::TiedParameter {
                    first: places[first].path.clone(),
                    second: places[index].path.clone(),
                });
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Survey {
    layout: Layout,
    /// The running mean of the `BatchNorm` visited last, as its index among the module's float tensors, and the kind of
    /// that layer.
    norm: Option<(usize, Layer)>,
    depth: usize,
    sync_depth: Option<usize>,
    gate_depth: Option<usize>,
    /// Whether the field being visited is one of a `BatchNorm`.
    in_batch_norm: bool,
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, _name: &str, container_type: &str) {
        if container_type == SYNC_MARKER {
            self.layout.synchronised = true;
            self.sync_depth = Some(self.depth);
        }
        if container_type == "Struct:GateController" {
            self.gate_depth = Some(self.depth);
        }
        self.layout.has_rms_norm |= container_type == "Struct:RmsNorm";
        self.in_batch_norm = container_type == "Struct:BatchNorm";
        self.depth += 1;
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.depth -= 1;
        self.sync_depth.take_if(|layer| self.depth < *layer);
        self.gate_depth.take_if(|gate| self.depth <= *gate);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let role = match (param.is_tracked(), param.is_require_grad()) {
            (true, true) => Role::Trainable,
            (true, false) => Role::Derived,
            (false, _) => Role::Constant,
        };
        self.layout.autodiff |= param.is_autodiff();
        self.layout.checkpointing |= crate::util::tensor::is_checkpointing(&param.device());
        let norm = self
            .norm
            .filter(|(mean, _)| self.in_batch_norm && self.layout.entries.len() < mean + 2);
        self.layout.entries.push(Entry {
            id: param.id,
            role,
            layer: norm.map_or(Layer::Other, |(_, layer)| layer),
            is_gate: self.gate_depth.is_some(),
            dtype: param.dtype(),
            len: param.shape().num_elements(),
        });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.layout.autodiff |= param.is_autodiff();
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.layout.autodiff |= param.is_autodiff();
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.layout.flag_on |= flag.is_enabled();
        if !self.in_batch_norm {
            return;
        }
        let layer = match (self.sync_depth, flag.is_enabled()) {
            (Some(_), _) => Layer::SyncNorm,
            (None, true) => Layer::TrainingNorm,
            (None, false) => Layer::FrozenNorm,
        };
        // A `BatchNorm` visits its parameters, then its flag, then its statistics, so the next float tensor is the
        // running mean.
        self.norm = Some((self.layout.entries.len(), layer));
        if layer == Layer::TrainingNorm {
            let last = self.layout.entries.len().checked_sub(1);
            self.layout.training_batch_norm = self.layout.training_batch_norm.or(last);
        }
    }
}
