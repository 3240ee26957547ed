//! A session of each server that works beside its replica.
//!
//! A session does its work in order, so an optimizer step would wait behind the whole backward pass. A
//! *side session* is another on the same device. It takes tensors from the main one without a copy, and
//! like that one it leaves its fetching to the inbox, so what it holds is safe from a peer's death.

use std::sync::Arc;

use super::inbox::MOMENT;
use super::{Endpoint, Transport};
use crate::compat::Kind;
use crate::error::Error;

#[derive(Clone, Debug)]
pub(super) struct SideSession {
    pub(super) endpoint: Endpoint,
    /// Whether it has failed since it was last looked at.
    pub(super) is_suspect: bool,
}

impl Transport {
    /// Where work beside that of `rank` goes, unless it is a server that allows no second session.
    pub(crate) fn side_of(&self, rank: &Endpoint) -> Result<Option<Endpoint>, Error> {
        if rank.kind != Kind::Remote {
            return Ok(Some(rank.clone()));
        }
        let sides = &self.driver.sessions().sides;
        let find = || {
            let is_it = |side: &&SideSession| side.endpoint.server() == rank && !side.is_suspect;
            sides
                .lock()
                .iter()
                .find(is_it)
                .map(|side| side.endpoint.clone())
        };
        if let Some(known) = find() {
            return Ok(Some(known));
        }
        // Those of the same device under an earlier name are looked at too, since nobody else will.
        let is_old = |side: &mut SideSession| side.endpoint.server().has_the_label_of(rank);
        let old = Vec::from_iter(sides.lock().extract_if(.., is_old));
        for mut side in old {
            side.is_suspect = false;
            match self
                .start_probe(&side.endpoint)
                .and_then(|mut probe| probe.wait_for(MOMENT))
            {
                Ok(_) => sides.lock().push(side),
                Err(_) => self.driver.retire(&side.endpoint),
            }
        }
        if find().is_none() && self.has_inbox(rank)? {
            let opened = self.open_session(rank)?.map(|session| SideSession {
                endpoint: Endpoint {
                    main: Some(Arc::new(rank.clone())),
                    ..session
                },
                is_suspect: false,
            });
            sides.lock().extend(opened);
        }
        Ok(find())
    }

    pub(super) fn suspect(&self, session: &Endpoint) {
        for side in self.driver.sessions().sides.lock().iter_mut() {
            side.is_suspect |= side.endpoint == *session;
        }
    }
}
