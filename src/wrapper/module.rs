//! The wrapper as a module that looks just like the one inside.

use std::fmt;

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::store::{ModuleRecord, RecordError};
use burn::tensor::Device;

use super::DataParallel;
use super::history::News;
use crate::compat::{Label, is_optimizer};
use crate::engine::weights::{WeightCache, own_statistics};
use crate::params::Layout;

/// `devices`, `fork` and `to_device` concern only the wrapped module's own device. The replicas stay where they are.
impl<M: Module> Module for DataParallel<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.change(News::Change, |module| module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.change(News::Change, |module| module.to_device(device))
    }

    fn train(self) -> Self {
        self.change(News::Change, M::train)
    }

    fn valid(&self) -> Self {
        self.publish_write();
        // The validation copy has the same tensors, so it shares the weights that were already sent to the devices.
        let cache = WeightCache::new(self.cache.store.clone());
        self.sibling(self.module.valid(), cache, self.history.untrained())
    }

    fn materialize(self) -> Self {
        self.change(News::Change, M::materialize)
    }

    /// Gives the module its own copy of the running statistics, and then loads `record`. Clones share those statistics,
    /// so a load into a clone would otherwise change a model that is being served.
    fn try_load_record(self, record: ModuleRecord) -> Result<Self, RecordError> {
        let own = own_statistics(&self.module, &Layout::of(&self.module));
        let loaded = own.try_load_record(record)?;
        Ok(self.update(|_| loaded))
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.module.visit(visitor);
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        match is_optimizer::<Mapper>() {
            true => self.optimizer_step(|module| module.map(mapper)),
            false => self.update(|module| module.map(mapper)),
        }
    }
}

impl<M: ModuleDisplayDefault> ModuleDisplayDefault for DataParallel<M> {
    fn content(&self, content: Content) -> Option<Content> {
        self.module.content(content)
    }

    fn num_params(&self) -> usize {
        self.module.num_params()
    }
}

impl<M: ModuleDisplay> ModuleDisplay for DataParallel<M> {
    fn format(&self, settings: DisplaySettings) -> String {
        self.module.format(settings)
    }

    fn custom_settings(&self) -> Option<DisplaySettings> {
        self.module.custom_settings()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        self.module.custom_content(content)
    }
}

impl<M: fmt::Debug> fmt::Debug for DataParallel<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.engine.mesh.threads.devices.iter().map(Label);
        f.debug_struct("DataParallel")
            .field("module", &self.module)
            .field("replica_devices", &Vec::from_iter(devices))
            .finish_non_exhaustive()
    }
}
