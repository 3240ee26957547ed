//! The all-reduce of the fake cards. Each card's call is matched with the first that the card has not joined, and
//! blocks until all have made theirs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::backend::Flex;
use burn::tensor::{DType, StreamId};
use parking_lot::Mutex;

use super::Call;
use super::world::World;
use crate::tensor::Flat;

#[derive(Debug)]
pub(super) struct AllReduce {
    stream: StreamId,
    len: usize,
    /// By card.
    terms: BTreeMap<usize, Flat>,
}

pub(super) fn all_reduce(shared: &Mutex<World>, buffer: Flat, own: usize, cards: &[usize]) -> Flat {
    let (stream, [len], dtype) = (StreamId::current(), buffer.dims(), buffer.dtype());
    let memory = buffer
        .clone()
        .try_into_primitive::<Flex>()
        .unwrap()
        .data_arc();
    // The cards are told one after another, with no common lock.
    std::thread::sleep(Duration::from_micros(50 * own as u64));
    let mut world = shared.lock();
    let at = world
        .all_reduces
        .iter()
        .position(|it| !it.terms.contains_key(&own))
        .unwrap_or_else(|| {
            world.calls.push(Call::AllReduce {
                bytes: (len * dtype.size()).saturating_sub(crate::transport::ALIGNMENT),
            });
            world.all_reduces.push(AllReduce {
                stream,
                len,
                terms: BTreeMap::new(),
            });
            world.all_reduces.len() - 1
        });
    let is_same = (world.all_reduces[at].stream, world.all_reduces[at].len) == (stream, len);
    let card = &mut world.devices[own];
    let rules = [
        (dtype == DType::Flex32, "NCCL refuses the type"),
        (
            card.queued.contains(&stream),
            "a buffer may have failed, which would strand the other cards",
        ),
        (
            Arc::strong_count(&memory) > 2,
            "a shared buffer is copied, which may fail unseen",
        ),
        (
            !is_same,
            "two cards got their all-reduces in different orders",
        ),
        (
            card.in_backward
                .take()
                .is_some_and(|it| it.value % 128 == stream.value % 128),
            "an all-reduce is in the stream of a backward pass",
        ),
    ];
    world
        .breaches
        .extend(rules.iter().filter(|rule| rule.0).map(|rule| rule.1));
    world.all_reduces[at].terms.insert(own, buffer.clone());
    let deadline = Instant::now() + world.patience.unwrap_or(Duration::from_secs(10));
    drop(world);
    loop {
        let mut world = shared.lock();
        let terms = &world.all_reduces[at].terms;
        if terms.len() == cards.len() {
            let fitting = terms.values().filter(|term| term.dims() == [len]).cloned();
            return fitting.reduce(|sum, term| sum + term).unwrap();
        }
        if Instant::now() > deadline {
            world
                .breaches
                .insert("a card waits for ever in an all-reduce");
            return buffer;
        }
        drop(world);
        std::thread::sleep(Duration::from_micros(100));
    }
}
