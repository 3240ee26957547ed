//! The all-gather that runs into the next call, in a group on threads.

use std::sync::Arc;

use burn::tensor::{Device, TensorData};

use super::{LateGather, Slice};
use crate::comm::group::ProcessGroup;
use crate::device::Endpoint;
use crate::device::transport::Drivers;
use crate::util::panics::catch;

/// Two processes each own one element of two weights, and rank 1 leaves when it has sent only the first weight.
#[test]
fn a_weight_that_a_lost_process_has_not_sent_names_that_process_to_its_reader() {
    let results =
        ProcessGroup::threads(2, |group| {
            let rank = group.rank();
            let entries = Vec::from_iter(0..2 - rank);
            let bucket = |&entry: &usize| {
                let slice = Slice {
                    entry,
                    range: rank..rank + 1,
                    process: rank,
                    owner: 0,
                };
                (vec![slice], vec![TensorData::from([rank as f32 + 1.0])])
            };
            let weights = group.call(|call| {
                call.vote()?;
                let gather = LateGather {
                    call: call.clone(),
                    driver: Drivers::default().devices,
                    home: Endpoint::new(&Device::flex()),
                    buffers: Arc::default(),
                    buckets: entries.iter().map(bucket).collect(),
                    entries: entries.clone(),
                };
                Ok(gather.start())
            });
            let weights = weights.unwrap();
            Vec::from_iter(weights.iter().map(|(_, weight)| {
                catch(|| Vec::from_iter(weight.wait().into_data().iter::<f32>()))
            }))
        });
    assert_eq!(results[0][0], Ok(vec![1.0, 2.0]));
    let message = results[0][1].as_ref().unwrap_err();
    assert!(
        message.contains("cannot arrive: the process of rank 1 failed: it has left the group"),
        "{message}"
    );
}
