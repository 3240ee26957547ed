//! The entry points of `Join`: joining shards, joining the outputs of processes, and listing an output's tensors.

use burn::tensor::Device;

use super::{Join, OutputLeaf, Tracking};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::batch::{Gather, Piece, Shard};
use crate::error::Error;

/// Joins the outputs of all processes of `group`. This process's `output` is on the device `home`, covers `rows` rows,
/// and has `weight` in means.
pub(crate) fn join_processes<O: Gather>(
    output: O,
    rows: usize,
    weight: f64,
    group: &Call,
    home: &Endpoint,
    transport: &Transport,
) -> Result<O, Error> {
    if group.is_alone() {
        return Ok(output);
    }
    let shard = |(rows, weight)| Piece {
        weight,
        ..Piece::at(home, rows)
    };
    let sizes = group.all_gather("its output", (rows, weight))?;
    let mut is_tracked = false;
    let mut join = Join::new(&home.device, Tracking::Keep(&mut is_tracked), transport);
    join.shards = sizes.into_iter().map(shard).collect();
    join.group = group.clone();
    join.run(vec![output])
}

impl<'a> Join<'a> {
    pub(crate) fn new(home: &'a Device, tracking: Tracking<'a>, transport: &'a Transport) -> Self {
        Self {
            shards: Vec::new(),
            home,
            endpoint: transport.locate(home),
            joined: Vec::new(),
            transport,
            is_whole: matches!(tracking, Tracking::List(_)),
            tracking,
            context: None,
            path: "output".to_owned(),
            converts_ints: false,
            group: Call::default(),
            reached: 0,
            dim: None,
            pad: None,
        }
    }

    /// Joins the values of `shards` into one value on the device that `new` was given.
    pub(crate) fn gather<O: Gather>(mut self, shards: Vec<Shard<O>>) -> Result<O, Error> {
        if shards.is_empty() {
            return Err(Error::EmptyBatch);
        }
        let (parts, shards) = shards.into_iter().map(Shard::open).unzip();
        self.shards = shards;
        self.run(parts)
    }

    fn run<O: Gather>(mut self, parts: Vec<O>) -> Result<O, Error> {
        let (home, transport) = (self.endpoint.clone(), self.transport);
        let gather = || self.join(parts).map(|output| (self.joined, output));
        Ok(transport.compute(&home, gather)?.1)
    }
}

/// Reads every tensor and number of `output`, the output of a whole batch, into host memory.
pub(crate) fn leaves<O: Gather>(
    mut output: Shard<O>,
    transport: &Transport,
) -> Result<Vec<OutputLeaf>, Error> {
    let mut leaves = Vec::new();
    let home = output.device.clone();
    output.weight = 1.0;
    Join::new(&home, Tracking::List(&mut leaves), transport).gather(vec![output])?;
    Ok(leaves)
}
