//! A session of each worker that works beside its replica.
//!
//! A session does its work in order, so an optimizer step would wait behind the whole backward pass. The
//! *background* session is another on the same device. It takes tensors from the main one without a copy, and
//! like that one it leaves its fetching to the inbox, so what it holds is safe from a peer's death.

use std::sync::Arc;

use super::sessions::{Sessions, answers};
use crate::devices::Endpoint;
use crate::error::Error;
use crate::transport::Transport;

impl Sessions {
    pub(super) fn background_of(
        &self,
        transport: &Transport,
        main: &Endpoint,
    ) -> Result<Option<Endpoint>, Error> {
        let find = || {
            let all = self.backgrounds.lock();
            let found = all
                .iter()
                .find(|(session, is_suspect)| session.main() == main && !is_suspect);
            found.map(|(session, _)| session.clone())
        };
        if let Some(known) = find() {
            return Ok(Some(known));
        }
        // One that has failed may hold optimizer state, so it is kept unless it has closed. Those from
        // before a restart of this worker are looked at too, since nobody else will.
        let is_old = |(session, _): &mut (Endpoint, bool)| session.main().name == main.name;
        let old = Vec::from_iter(self.backgrounds.lock().extract_if(.., is_old));
        for (session, _) in old {
            match answers(transport, &session) {
                Ok(_) => self.backgrounds.lock().push((session, false)),
                Err(_) => self.connector.retire(&session),
            }
        }
        if find().is_none()
            && self.has_inbox(transport, main)?
            && let Some(mut session) = self.open(transport, main)?
        {
            session.main = Some(Arc::new(main.clone()));
            self.backgrounds.lock().push((session, false));
        }
        Ok(find())
    }
}
