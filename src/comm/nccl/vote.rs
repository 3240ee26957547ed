//! Deciding whether CUDA cards exchange through NCCL or through the host. The processes of a group decide together,
//! since all must take the same route.
//!
//! A communicator takes seconds to make, and much of a card's memory. So all models on the same cards share one, which
//! lasts until something fails. It starts with a trial. If that fails in any process, these cards keep to the host.

use std::sync::{Arc, Weak};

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

/// What is known of some cards: their clique if they have had one, or why they cannot use NCCL.
type State = Result<Option<Arc<Clique>>, String>;

struct Known {
    /// The place in a group that the cards have, unless they only work with each other.
    member: Option<Weak<dyn Send + Sync>>,
    cards: Vec<Endpoint>,
    state: Arc<Mutex<State>>,
    /// A token of each transport that has used the cards.
    users: Vec<Weak<()>>,
}

static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

/// What a process that has only cards tells the others.
#[derive(Serialize, Deserialize)]
struct Offer {
    cards: usize,
    /// The history of its clique, or why it cannot use NCCL.
    history: Result<Option<(u64, usize)>, String>,
}

/// The clique of `cards` and of those of the other processes of `call`, which all call this. It is `None`, in all, if
/// any has no device or another kind, if a process of the group takes no part, or if NCCL does not work, which is said once.
pub(crate) fn connect(
    call: &Call,
    cards: &[Endpoint],
    transport: &Transport,
) -> Result<Option<Arc<Clique>>, Error> {
    let is_enough = cards.len() > usize::from(call.is_alone()) && call.may_use_nccl();
    let are_cards = is_enough && cards.iter().all(|card| ordinal(card).is_some());
    let state = are_cards.then(|| state_of(call, cards, transport));
    let mut state = state.as_deref().map(Mutex::lock);
    let offer = |state: &State| Offer {
        cards: cards.len(),
        history: state.clone().map(|clique| clique?.history()),
    };
    let offers = call.all_gather("its cards", state.as_deref().map(offer))?;
    let Some((state, offers)) = state
        .as_deref_mut()
        .zip(Option::<Vec<_>>::from_iter(offers))
    else {
        return Ok(None);
    };

    let histories = || offers.iter().map(|offer| offer.history.as_ref());
    let has_one_history =
        histories().all(|it| matches!(it, Ok(Some(_))) && it == offers[MAIN].history.as_ref());
    // In a process that is alone, other threads may have jobs under way.
    let is_sound = |clique: &Clique| !clique.is_over() && (call.is_alone() || has_one_history);
    let outcome = match first_error(histories()) {
        Some(cause) => Err(cause),
        None if matches!(state, Ok(Some(clique)) if is_sound(clique)) => state.clone(),
        None => {
            // The old clique goes first, so that its memory is free for the new one.
            if let Ok(Some(old)) = std::mem::replace(state, Ok(None)) {
                old.retire();
            }
            let counts = Vec::from_iter(offers.iter().map(|offer| offer.cards));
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

fn state_of(call: &Call, cards: &[Endpoint], transport: &Transport) -> Arc<Mutex<State>> {
    let member = call.member();
    let is_own = |known: &Known| {
        known.member.as_ref().map(|it| it.as_ptr().addr())
            == member.as_ref().map(|it| it.as_ptr().addr())
    };
    let mut all = KNOWN.lock();
    let user = Arc::downgrade(&transport.token);
    if let Some(known) = all
        .iter_mut()
        .find(|known| is_own(known) && known.cards == cards)
    {
        known
            .users
            .retain(|other| other.strong_count() > 0 && !other.ptr_eq(&user));
        known.users.push(user);
        return known.state.clone();
    }
    // A clique outlasts its models, for the sake of the next on the same cards. It goes once other cards are wanted.
    all.retain(|known| known.users.iter().any(|user| user.strong_count() > 0));
    // Cliques take turns on a card. Those of two groups could take them in different orders on two cards, and deadlock.
    let mut rivals = all
        .iter()
        .filter(|known| known.member.is_some() && member.is_some() && !is_own(known));
    if rivals.any(|known| known.cards.iter().any(|card| cards.contains(card))) {
        let cause =
            "two threads that are ranks of a group share a card; give each a card of its own";
        return Arc::new(Mutex::new(Err(cause.to_owned())));
    }
    let state = Arc::new(Mutex::new(
        match std::env::var(NO_NCCL).is_ok_and(|value| value == "1") {
            true => Err(format!("{NO_NCCL} is 1")),
            false => ffi::check_library().map(|()| None),
        },
    ));
    all.push(Known {
        member,
        cards: cards.to_vec(),
        state: state.clone(),
        users: vec![user],
    });
    state
}
