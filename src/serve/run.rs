//! Answers one batch of requests: joins their inputs, runs the model, and splits the output among them.

use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;

use super::queue::{Request, RequestQueue};
use crate::engine::Spread;
use crate::engine::batch::{Gather, Join, Measure, Piece, Scatter, Split, Tracking};
use crate::error::{Error, FaultKind};
use crate::wrapper::DataParallel;

/// Runs the service's closure `f` on batches of requests, with one version of the model's weights.
pub(super) struct Runner<'a, M, F, I, O> {
    pub(super) model: &'a DataParallel<M>,
    pub(super) f: &'a F,
    pub(super) queue: &'a RequestQueue<I, O>,
}

impl<M: Module, F: Fn(&M, I) -> O + Sync, I: Scatter + Gather + Clone, O: Gather + Scatter>
    Runner<'_, M, F, I, O>
{
    /// Answers each request once. If the batch fails, it is halved and retried until the failing requests run alone.
    /// Each half frees its inputs once it is answered, which leaves the next half more memory.
    pub(super) fn answer(&self, mut batch: Vec<Request<I, O>>) {
        // Each lost device takes at least one replica out of use, so one retry per replica is enough. A request that
        // uses a value left on a replica (`Kept`), such as a KV cache, cannot move to another.
        let retries = match batch[0].is_kept {
            true => 0,
            false => self.model.replica_devices().len(),
        };
        let mut result = self.run(&batch);
        for _ in 0..retries {
            let Err(Error::Device {
                device,
                name,
                kind: FaultKind::Lost,
                message,
            }) = &result
            else {
                break;
            };
            if !self.model.finds_usable_replica() {
                for request in batch {
                    request.reply.send(Err(Error::Device {
                        device: device.clone(),
                        name: name.clone(),
                        kind: FaultKind::Lost,
                        message: message.clone(),
                    }));
                }
                return;
            }
            result = self.run(&batch);
        }
        match result {
            Ok(outputs) => {
                for (request, output) in batch.into_iter().zip(outputs) {
                    request.reply.send(Ok(output));
                }
            }
            Err(error) if batch.len() == 1 => batch.remove(0).reply.send(Err(error)),
            // The output cannot be split by rows among the requests, as when part of it stays on the replica (`Kept`).
            // Halving the batch would not help, so each request runs alone.
            Err(Error::Scatter { .. }) => {
                self.queue.pause_joining();
                batch.into_iter().for_each(|alone| self.answer(vec![alone]));
            }
            Err(_) => {
                let second = batch.split_off(batch.len() / 2);
                self.answer(batch);
                self.answer(second);
            }
        }
    }

    fn run(&self, batch: &[Request<I, O>]) -> Result<Vec<O>, Error> {
        let model = self.model;
        let transport = &model.mesh().transport;
        model.after(batch.iter().map(|request| &request.origin), |home| {
            if let [only] = batch {
                let spread = match only.rows > self.queue.max_batch {
                    true => Spread::Split,
                    false => Spread::Whole,
                };
                let output = model.run_spread(only.input.copy(), spread, self.f)?;
                if only.signature.is_some() {
                    self.note_rows(&output, only.rows);
                }
                return Ok(vec![output]);
            }
            let pieces = Vec::from_iter(batch.iter().map(|request| Piece::at(home, request.rows)));
            let rows = pieces.iter().map(|piece| piece.rows).sum();
            let each = pieces.iter().zip(batch);
            let shards = each.map(|(piece, request)| piece.clone().map(|()| request.input.copy()));
            let join = Join::new(&home.device, Tracking::Drop, transport);
            let input = join.gather(shards.collect())?;
            self.check_rows(&input, rows)?;

            let output = model.run_spread(input, Spread::Whole, self.f)?;
            self.note_rows(&output, rows);
            self.check_rows(&output, rows)?;
            let mut split = Split::new(&pieces, true, transport);
            split.copies = true;
            split.field(output)
        })
    }

    /// Fails unless `value` is known to consist of exactly `rows` rows and nothing else. Otherwise, batching could show
    /// one request the data of another.
    fn check_rows(&self, value: &impl Scatter, rows: usize) -> Result<(), Error> {
        let fits = |measure: Measure| measure.total() == rows && measure.signature.is_some();
        if !self.queue.has_other_rows.load(Relaxed) && fits(Measure::of(value, true)?) {
            return Ok(());
        }
        let reason = "it is not one row for each row of the requests";
        Err(Error::scatter("output", reason))
    }

    /// Turns batching off for good if `output`, which was computed from `rows` rows, has a different row count.
    fn note_rows(&self, output: &O, rows: usize) {
        // `signature`, a hash of types and shapes, is `None` for an output with a field that is not split by rows, such
        // as a cache kept on the replica. Such an output is never split among requests, so its row count is harmless.
        let fits = |measure: Measure| measure.signature.is_none() || measure.total() == rows;
        if !Measure::of(output, true).is_ok_and(fits) {
            self.queue.has_other_rows.store(true, Relaxed);
        }
    }
}
