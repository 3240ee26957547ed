//! Adding up distinct devices, one bucket at a time along a route that ends at the home.

use super::partial::{Partial, Sums, accumulate};
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::params::{Role, Values};
use crate::report::Cargo;
use crate::tensor::Flat;
use crate::transfer::{HOME, Wire, pack, unpack};

pub(super) fn add_across_stops(
    mut sums: Vec<Sums>,
    blueprint: &Blueprint,
    wire: &Wire,
) -> Result<Values, Error> {
    let (entries, topology) = (&blueprint.layout.entries, &blueprint.topology);
    let mut totals = vec![None; entries.len()];
    for bucket in &blueprint.buckets {
        // A parameter that no replica used keeps having no gradient.
        let mut members = bucket.members.clone();
        members.retain(|&member| sums.iter().any(|sums| sums.0[member].is_some()));
        let has_part = |stop: usize| members.iter().any(|&m| sums[stop].0[m].is_some());
        let route = topology.route(bucket.owner, has_part);

        // Packing takes the tensors out of `sums`, so only one bucket is ever held twice.
        let mut take_part = |stop: usize| {
            let parts: Vec<_> = members.iter().map(|&m| sums[stop].0[m].take()).collect();
            let weights = parts.iter().flatten().map(|part| part.weight);
            let weight = weights.reduce(f64::max)?;
            let options = (&topology.stops[stop], bucket.dtype);
            let tensors = parts
                .into_iter()
                .zip(&members)
                .map(|(part, &m)| match part {
                    Some(part) => part.divide(weight, bucket.dtype),
                    None => Flat::zeros([entries[m].len], options),
                });
            Some(Partial::new(pack(tensors.collect()), weight))
        };
        let mut arrived: Vec<Option<Partial>> = topology.stops.iter().map(|_| None).collect();
        let mut total_at = |stop: usize, arrived: &mut Vec<Option<Partial>>| {
            if let Some(part) = take_part(stop) {
                accumulate(&mut arrived[stop], part);
            }
            arrived[stop].take()
        };

        let cargo = match bucket.role {
            Role::Statistic => Cargo::Statistics,
            _ => Cargo::Gradients,
        };
        for &(to, from) in route.iter().rev() {
            if let Some(sum) = total_at(from, &mut arrived) {
                let mut sum = sum.narrow(bucket.dtype);
                sum.tensor = wire.send(sum.tensor, &topology.stops[to], cargo)?;
                accumulate(&mut arrived[to], sum);
            }
        }
        if let Some(total) = total_at(HOME, &mut arrived) {
            let total = total.divide(1.0, bucket.dtype);
            unpack(total, &members, entries, &mut totals);
        }
    }
    Ok(totals)
}
