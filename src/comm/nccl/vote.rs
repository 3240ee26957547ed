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

use super::comm::NcclComm;
use super::ffi;
use super::operation::ordinal;
use super::trial::{first_error, try_out};
use crate::comm::group::{Call, MAIN};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::error::Error;

/// The environment variable that turns NCCL off if it is 1.
const NO_NCCL: &str = "BURN_DATA_PARALLEL_NO_NCCL";

/// The NCCL status of a set of GPUs: their communicator, `None` if they have none yet, or why they cannot use NCCL.
type NcclStatus = Result<Option<Arc<NcclComm>>, String>;

/// Identifies one rank of one process group, by the address of its connection to the group; see `Call::member`.
type RankHandle = Weak<dyn Send + Sync>;

struct Known {
    /// Identifies the process group, and the rank in it, that uses these GPUs. It is `None` if their NCCL communicator
    /// includes no other process.
    member: Option<RankHandle>,
    cards: Vec<Endpoint>,
    state: Arc<Mutex<NcclStatus>>,
    /// A weak handle for each model's `Transport` that has used these GPUs. Their NCCL communicator is kept while any
    /// of these is alive.
    users: Vec<Weak<()>>,
}

static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

/// What a process whose devices are all CUDA cards tells the other processes before they decide on NCCL.
#[derive(Serialize, Deserialize)]
struct Offer {
    cards: usize,
    /// When the process's NCCL communicator was made and how much it has run (`NcclComm::history`), which must match in
    /// all processes for reuse. It is `None` if there is no usable communicator, or else why NCCL cannot be used.
    history: Result<Option<(u64, usize)>, String>,
}

/// Returns the NCCL communicator among `cards` and the GPUs of the other processes of `call`, which must all call this.
///
/// Every process gets `None` if any has no device or a device that is not a CUDA card, if a process of the group takes
/// no part, or if NCCL does not work. In the last case the user is alerted once.
pub(crate) fn connect(
    call: &Call,
    cards: &[Endpoint],
    transport: &Transport,
) -> Result<Option<Arc<NcclComm>>, Error> {
    if call.lacks_cards {
        return Ok(None);
    }
    let is_enough = cards.len() > usize::from(call.is_alone()) && call.may_use_nccl();
    let are_cards = is_enough && cards.iter().all(|card| ordinal(card).is_some());
    let state = are_cards.then(|| state_of(call, cards, transport));
    let mut state = state.as_deref().map(Mutex::lock);
    let offer = |state: &NcclStatus| Offer {
        cards: cards.len(),
        history: state.clone().map(|comm| comm?.history()),
    };
    let offers = call.all_gather("its cards", state.as_deref().map(offer))?;
    let (Some(state), Some(offers)) = (state.as_deref_mut(), Option::<Vec<_>>::from_iter(offers))
    else {
        return Ok(None);
    };

    let counts = Vec::from_iter(offers.iter().map(|offer| offer.cards));
    let histories = Vec::from_iter(offers.into_iter().map(|offer| offer.history));
    let has_one_history = matches!(histories[MAIN], Ok(Some(_))) && histories.iter().all_equal();
    // A single process reuses its communicator without checking that all submitted NCCL calls have succeeded, because
    // its other threads may have some under way.
    let is_sound = |comm: &NcclComm| !comm.is_over() && (call.is_alone() || has_one_history);
    let outcome = match first_error(&histories) {
        Some(cause) => Err(cause),
        None if matches!(state, Ok(Some(comm)) if is_sound(comm)) => state.clone(),
        None => {
            // The old NCCL communicator is dropped first, so that its GPU memory is free for the new one.
            if let Ok(Some(old)) = std::mem::replace(state, Ok(None)) {
                old.retire();
            }
            *state = try_out(call, cards, &counts, transport)?.map(|comm| Some(Arc::new(comm)));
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
    let address = |member: &Option<RankHandle>| member.as_ref().map(|it| it.as_ptr().addr());
    let is_own = |known: &Known| address(&known.member) == address(&member);
    let is_live = |user: &Weak<()>| user.strong_count() > 0;
    let mut all = KNOWN.lock();
    let user = Arc::downgrade(&transport.token);
    if let Some(known) = all.iter_mut().find(|it| is_own(it) && it.cards == cards) {
        known.users.retain(|it| is_live(it) && !it.ptr_eq(&user));
        known.users.push(user);
        return known.state.clone();
    }
    // An NCCL communicator outlives its models, so that the next model on the same GPUs can reuse it. Unused
    // communicators are dropped now, because another set of GPUs is wanted.
    all.retain(|known| known.users.iter().any(is_live));
    // Only one NCCL communicator runs on a GPU at a time. Those of two ranks that are threads of this process could
    // reserve two GPUs in different orders and deadlock, so such ranks may not share a GPU.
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
