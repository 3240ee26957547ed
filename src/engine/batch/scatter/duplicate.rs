//! Copying a batch that is not `Clone`.

use super::{Measure, Scatter, Split};
use crate::device::Endpoint;
use crate::device::report::Stage;
use crate::device::transport::Transport;
use crate::engine::batch::Piece;
use crate::error::Error;
use crate::util::panics::catch_stage;

/// Returns two copies of `input`, without moving any tensor. Returns only `input` itself if it has per-row data that
/// cannot be cloned: a list of any type (`Rows`), or values that were left on the replicas (`Kept`).
pub(crate) fn duplicate<I: Scatter>(
    input: I,
    home: &Endpoint,
    transport: &Transport,
) -> Result<Vec<I>, Error> {
    catch_stage(Stage::Scatter.name(), || {
        let batch = Measure::of(&input, true)?;
        if batch.is_opaque {
            return Ok(vec![input]);
        }
        let pieces = [(); 2].map(|()| Piece::at(home, batch.total()));
        let mut split = Split::new(&pieces, true, transport);
        split.duplicates = true;
        split.field(input)
    })
}
