//! The default `Transport`, which calls burn and real workers where tests use fakes.

use std::sync::Arc;

use crate::device::transport::{BurnDriver, DEFAULT_TIMEOUT, Drivers, Transport};

impl Default for Drivers {
    fn default() -> Self {
        Self {
            devices: Arc::new(BurnDriver),
            network: cfg_select! {
                feature = "remote" => Some(super::remote::SESSIONS.clone()),
                _ => None,
            },
        }
    }
}

/// Moves and reads tensors outside any `DataParallel`, with the default timeout and transfer size, and no report.
impl Default for Transport {
    fn default() -> Self {
        Self::new(Drivers::default(), &[], None, DEFAULT_TIMEOUT)
    }
}
