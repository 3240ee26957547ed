//! The two kinds of trainer, which have the same methods.

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Error, ProcessGroup, ShardedTrainer, Trainer};

use crate::args::Args;
use crate::model::Gpt;

pub(crate) enum AnyTrainer {
    Whole(Trainer<Gpt>),
    Sharded(ShardedTrainer<Gpt>),
}

/// Calls a method of whichever it is.
macro_rules! on {
    ($trainer:expr, $($call:tt)*) => {
        match $trainer {
            AnyTrainer::Whole(trainer) => trainer.$($call)*,
            AnyTrainer::Sharded(trainer) => trainer.$($call)*,
        }
    };
}

pub(crate) use on;

impl AnyTrainer {
    pub(crate) fn new(
        args: &Args,
        net: Gpt,
        group: &ProcessGroup,
        devices: Vec<Device>,
    ) -> Result<Self, Error> {
        let optimizer = AdamWConfig::new().init();
        if args.sharded {
            return args
                .trainer()
                .init_sharded(net, group, &devices[0], optimizer)
                .map(Self::Sharded);
        }
        let model = DataParallelConfig::new()
            .with_group(group)
            .init(net, devices)?;
        args.trainer().init(model, optimizer).map(Self::Whole)
    }

    pub(crate) fn attempts(&self) -> u64 {
        on!(self, attempts())
    }
}
