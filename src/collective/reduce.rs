//! The gradient sum: first among the replicas that share a rank, and then among the ranks.

use std::collections::BTreeSet;

use burn::tensor::DType;

use super::Collective;
use super::partial::{Addends, Partial, Sums};
use super::reduce_scatter::Summand;
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::runtime::{Executor, HOME};
use crate::tensor::{Tensors, wide};

/// Fewer elements than this are added faster than threads wake.
const WORTH_A_DISPATCH: usize = 1 << 17;

/// The sums of some replicas, in their order, each with the rank that it is on.
pub(crate) type RankedSums = Vec<(usize, Sums)>;

/// Brings the terms of each summand to its owner. Totals that have travelled have the type that
/// `total_type` gives. A summand of a parameter that no replica used has no terms.
pub(crate) fn reduce(
    executor: Executor<'_>,
    sums: RankedSums,
    summands: &[Summand],
    total_type: fn(DType) -> DType,
) -> Result<Vec<Addends>, Error> {
    let mut involved = BTreeSet::from_iter(summands.iter().map(|summand| summand.owner));
    let mut by_rank = vec![vec![Addends::default(); summands.len()]; executor.topology.ranks.len()];
    for (rank, sums) in sums {
        involved.insert(rank);
        for (addends, summand) in by_rank[rank].iter_mut().zip(summands) {
            addends
                .0
                .extend(sums.slice(summand.entry, summand.range.clone()));
        }
    }
    if involved.len() <= 1 {
        return Ok(by_rank.swap_remove(involved.pop_first().unwrap_or(HOME)));
    }
    let add = |(rank, own)| add_up(executor, rank, own, |_, sum| sum);
    let terms = by_rank
        .into_iter()
        .enumerate()
        .map(add)
        .collect::<Result<_, _>>()?;
    let totals = Collective::from(executor).reduce_scatter(terms, summands, total_type)?;
    Ok(totals.into_iter().map(Addends::from).collect())
}

/// The total for each of `entries`, at home and in the entry's type.
pub(crate) fn reduce_to_home(
    executor: Executor<'_>,
    sums: RankedSums,
    entries: &[Entry],
) -> Result<Values, Error> {
    let terms = reduce(
        executor,
        sums,
        &whole(entries, None),
        std::convert::identity,
    )?;
    add_up(executor, HOME, terms, |entry, sum| {
        sum.divide(1.0, entries[entry].dtype)
    })
}

/// The sum of each entry that has one, on the rank that `ports` gives it, and ready for a transfer as `dtype` or in its own type.
pub(super) fn partials_at(
    executor: Executor<'_>,
    sums: RankedSums,
    (entries, ports): (&[Entry], &[usize]),
    dtype: Option<DType>,
) -> Result<Vec<(usize, Partial)>, Error> {
    let mut summands = whole(entries, dtype);
    summands
        .iter_mut()
        .for_each(|summand| summand.owner = ports[summand.entry]);
    summands.retain(|summand| sums.iter().any(|(_, sums)| sums.has(summand.entry)));
    let weight = |summand: &Summand| {
        sums.iter()
            .map(|(_, sums)| sums.weight(summand.entry))
            .sum()
    };
    let weights: Vec<f64> = summands.iter().map(weight).collect();
    let terms = reduce(executor, sums, &summands, wide)?;
    let narrow = |at: usize, sum| {
        Partial {
            weight: weights[at],
            ..sum
        }
        .narrow(summands[at].dtype)
    };
    let sums = summands.iter().zip(add_up(executor, HOME, terms, narrow)?);
    Ok(sums
        .filter_map(|(summand, sum)| Some((summand.entry, sum?)))
        .collect())
}

/// All of each entry, for the home.
fn whole(entries: &[Entry], dtype: Option<DType>) -> Vec<Summand> {
    let whole = |(entry, of): (usize, &Entry)| Summand {
        entry,
        range: 0..of.len,
        dtype: dtype.unwrap_or(of.dtype),
        owner: HOME,
    };
    entries.iter().enumerate().map(whole).collect()
}

/// Adds up each of `all`, which are on `rank`, and gives what `finish` makes of its index and its sum.
/// On a CPU the replicas' threads share the work.
fn add_up<T: Tensors + Send>(
    executor: Executor<'_>,
    rank: usize,
    all: Vec<Addends>,
    finish: impl Fn(usize, Partial) -> T + Sync,
) -> Result<Vec<Option<T>>, Error> {
    let size = |terms: &Addends| terms.0.get(1).map_or(0, |second| second.tensor.dims()[0]);
    let sizes = Vec::from_iter(all.iter().map(size));
    let add =
        |(at, terms): (usize, Addends)| Some(finish(at, terms.0.into_iter().reduce(Partial::add)?));
    let all = all.into_iter().enumerate();
    if !executor.topology.ranks[rank].kind.is_cpu()
        || sizes.iter().sum::<usize>() < WORTH_A_DISPATCH
    {
        return Ok(all.map(add).collect());
    }
    let replicas = executor.topology.replicas_at(rank);
    let adders = balance(&sizes, replicas.len())
        .into_iter()
        .map(|at| replicas[at]);
    executor.map(adders.zip(all), |_, own| {
        Ok(own.into_iter().map(add).collect())
    })
}

/// Gives each item to one of `bins`, largest first and each to the emptiest.
pub(crate) fn balance(sizes: &[usize], bins: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|&item| std::cmp::Reverse(sizes[item]));
    let mut loads = vec![0; bins];
    let mut assigned = vec![0; sizes.len()];
    for item in order {
        assigned[item] = (0..bins).min_by_key(|&bin| loads[bin]).unwrap_or(0);
        loads[assigned[item]] += sizes[item];
    }
    assigned
}
