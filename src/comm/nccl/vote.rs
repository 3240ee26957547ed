//! Deciding whether CUDA cards exchange through NCCL or through the host. The processes of a group decide together,
//! since all must take the same route.
//!
//! A communicator takes seconds to make, and much of a card's memory. So all models on the same cards share one, which
//! lasts until something fails. A new communicator first runs a trial. If the trial fails in any process, these cards
//! go through the host from then on.

use std::sync::{Arc, Weak};

use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::clique::Clique;
use super::ffi;
use super::operation::ordinal;
use super::trial::{first_error, try_out};
use crate::comm::group::{Call, MAIN};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::error::Error;

/// The environment variable that turns NCCL off if it is 1.
const NO_NCCL: &str = "BURN_DATA_PARALLEL_NO_NCCL";

/// The NCCL status of a set of cards: their clique, `None` if they have no clique yet, or why they cannot use NCCL.
type NcclStatus = Result<Option<Arc<Clique>>, String>;

/// The token that `Call::member` gives.
type Member = Weak<dyn Send + Sync>;

struct Known {
    /// The token of the group membership under which the cards are used, or `None` if they only work with each other.
    member: Option<Member>,
    cards: Vec<Endpoint>,
    state: Arc<Mutex<NcclStatus>>,
    /// A token of each transport that has used the cards.
    users: Vec<Weak<()>>,
}

static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

/// What a process whose devices are all CUDA cards tells the other processes before they decide on NCCL.
#[derive(Serialize, Deserialize)]
struct Offer {
    cards: usize,
    /// The `Clique::history` of the process's clique, `None` if it has no usable clique, or why the process cannot use
    /// NCCL.
    history: Result<Option<(u64, usize)>, String>,
}

/// Returns the clique of `cards` and of the cards of the other processes of `call`, which must all call this function.
///
/// Every process gets `None` if any has no device or a device that is not a CUDA card, if a process of the group takes
/// no part, or if NCCL does not work. In the last case the user is alerted once.
pub(crate) fn connect(
    call: &Call,
    cards: &[Endpoint],
    transport: &Transport,
) -> Result<Option<Arc<Clique>>, Error> {
    if call.lacks_cards {
        return Ok(None);
    }
    let is_enough = cards.len() > usize::from(call.is_alone()) && call.may_use_nccl();
    let are_cards = is_enough && cards.iter().all(|card| ordinal(card).is_some());
    let state = are_cards.then(|| state_of(call, cards, transport));
    let mut state = state.as_deref().map(Mutex::lock);
    let offer = |state: &NcclStatus| Offer {
        cards: cards.len(),
        history: state.clone().map(|clique| clique?.history()),
    };
    let offers = call.all_gather("its cards", state.as_deref().map(offer))?;
    let (Some(state), Some(offers)) = (state.as_deref_mut(), Option::<Vec<_>>::from_iter(offers))
    else {
        return Ok(None);
    };

    let counts = Vec::from_iter(offers.iter().map(|offer| offer.cards));
    let histories = Vec::from_iter(offers.into_iter().map(|offer| offer.history));
    let has_one_history = matches!(histories[MAIN], Ok(Some(_))) && histories.iter().all_equal();
    // A process that is alone skips the comparison of histories, because its other threads may have jobs under way.
    let is_sound = |clique: &Clique| !clique.is_over() && (call.is_alone() || has_one_history);
    let outcome = match first_error(&histories) {
        Some(cause) => Err(cause),
        None if matches!(state, Ok(Some(clique)) if is_sound(clique)) => state.clone(),
        None => {
            // The old clique is dropped first, so that its memory is free for the new clique.
            if let Ok(Some(old)) = std::mem::replace(state, Ok(None)) {
                old.retire();
            }
            *state = try_out(call, cards, &counts, transport)?.map(|clique| Some(Arc::new(clique)));
            state.clone()
        }
    };
    Ok(outcome.unwrap_or_else(|cause| {
        transport.meter.alert(&format!(
            "weights and gradients pass between CUDA cards through the host: {cause}"
        ));
        None
    }))
}

fn state_of(call: &Call, cards: &[Endpoint], transport: &Transport) -> Arc<Mutex<NcclStatus>> {
    let member = call.member();
    let address = |member: &Option<Member>| member.as_ref().map(|it| it.as_ptr().addr());
    let is_own = |known: &Known| address(&known.member) == address(&member);
    let is_live = |user: &Weak<()>| user.strong_count() > 0;
    let mut all = KNOWN.lock();
    let user = Arc::downgrade(&transport.token);
    if let Some(known) = all.iter_mut().find(|it| is_own(it) && it.cards == cards) {
        known.users.retain(|it| is_live(it) && !it.ptr_eq(&user));
        known.users.push(user);
        return known.state.clone();
    }
    // A clique outlives its models, so that the next model on the same cards can reuse it. Unused cliques are dropped
    // now, because another set of cards is wanted.
    all.retain(|known| known.users.iter().any(is_live));
    // Cliques take turns on a card. The cliques of two group members could take their turns in different orders on two
    // cards and deadlock, so members may not share a card.
    let is_rival = |known: &&Known| known.member.is_some() && member.is_some() && !is_own(known);
    let mut taken = all.iter().filter(is_rival).flat_map(|known| &known.cards);
    if taken.any(|card| cards.contains(card)) {
        let cause =
            "two threads that are ranks of a group share a card; give each a card of its own";
        return Arc::new(Mutex::new(Err(cause.to_owned())));
    }
    let usable = match std::env::var(NO_NCCL).is_ok_and(|value| value == "1") {
        true => Err(format!("{NO_NCCL} is 1")),
        false => ffi::check_library().map_err(|error| error.to_string()),
    };
    let state = Arc::new(Mutex::new(usable.map(|()| None)));
    all.push(Known {
        member,
        cards: cards.to_vec(),
        state: state.clone(),
        users: vec![user],
    });
    state
}
