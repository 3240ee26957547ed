//! Counting a wrapper's steps, and deciding which of its clones a watch follows.
//!
//! burn changes a module in place by cloning it, changing the clone and assigning the clone over the original. A watch
//! has to follow that clone, but not a clone that lives on beside the original, such as a moving average. The two
//! differ only in whether the original is then dropped. So a watch has one *owner*. A clone that changes while the
//! owner has not is a *successor*, and takes over if the owner is dropped unchanged.
//!
//! An edit runs once, so it cannot wait to see which clone takes over. It goes to the owner, or to a clone that makes a
//! step from the owner's gradients.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Error;

/// A model as it was between two optimizer steps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot<M> {
    /// The unwrapped module in validation mode, on the model's own device. Nothing done to it reaches the trainer,
    /// apart from state behind an `Arc`.
    pub model: M,
    /// The number of optimizer steps since the model was wrapped. A step of burn's own optimizer counts only if the
    /// wrapper computed gradients before it. Loading a record at that point also counts as a step.
    pub step: u64,
}

/// A callback that applies a change queued by `Watch::edit`. It receives the module, or the error that says why the
/// change is dropped.
type Apply<M> = Box<dyn FnOnce(Result<&mut M, Error>) + Send>;

/// A change to the model, queued by `Watch::edit`, that waits to be applied between two optimizer steps.
pub(super) struct PendingEdit<M> {
    pub(super) apply: Apply<M>,
    /// A checksum of the user's closure type and call site, by which the processes recognise the same queued change.
    pub(super) name: u32,
    /// When this change to the model was queued, or `None` once every process of the group has queued it too.
    pub(super) waiting_since: Option<Instant>,
    /// Keeps the `Watch` that queued this change alive after the user drops every handle, since it records which clone
    /// of the model is to apply the change.
    pub(super) _watch: Box<dyn Any + Send>,
}

pub(super) fn edited<M>(mut module: M, edits: Vec<PendingEdit<M>>) -> M {
    for edit in edits {
        (edit.apply)(Ok(&mut module));
    }
    module
}

/// The kind of change to its module that a `DataParallel` reports to the `Watch` handles that observe it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum News {
    Step,
    Change,
    /// No new change is counted, but the observers' copies of the model may be out of date and need refreshing.
    Same,
}

/// What all clones of one `Watch` share: the latest copy of the observed model, and which `DataParallel` supplies it.
pub(super) struct Followed<M> {
    pub(super) snapshot: Snapshot<M>,
    /// The id of the `DataParallel` that is observed, or `None` once it is dropped and no clone of it has taken its
    /// place.
    owner: Option<u64>,
    /// How many times the observed model has changed. A clone made before the last change cannot take its place.
    version: u64,
    successors: Vec<Successor<M>>,
    pub(super) edits: Weak<Edits<M>>,
}

/// The model changes queued by `Watch::edit`. Only a `DataParallel` holds the queue strongly, so it is dropped once no
/// model is left to apply them.
type Edits<M> = Mutex<Vec<PendingEdit<M>>>;

struct Successor<M> {
    id: u64,
    step: u64,
    /// The latest model of this clone, which observers get if the clone replaces the original. `None` if its latest
    /// change is a `DerefMut` write, of which no copy has been taken yet.
    snapshot: Option<Snapshot<M>>,
}

/// A `DataParallel`'s reference to a `Watch` that observes it, or that observes the original of which it is a clone and
/// whose place it may take.
#[derive(Clone)]
struct Link<M> {
    followed: Weak<Mutex<Followed<M>>>,
    /// Keeps the queue of changes from `Watch::edit` alive. A copy from `valid()` has `None` until that copy trains.
    edits: Option<Arc<Edits<M>>>,
    /// How many times the observed model had changed when this `DataParallel` last looked. A clone may replace the
    /// original as the observed model only while the original has not changed since.
    version: u64,
}

pub(super) struct History<M> {
    id: u64,
    pub(super) step: u64,
    /// Whether gradients were computed since the weights last changed. burn's optimizers, loads and freezes all arrive
    /// through `Module::map`, so this flag tells an optimizer step from the others.
    trained: AtomicBool,
    /// The id of the `DataParallel` that last computed gradients: this one, or one that it was cloned from.
    trained_by: AtomicU64,
    /// Whether the module was written through `DerefMut` and its observers (`Watch`) have not yet received a new copy.
    behind: AtomicBool,
    links: Mutex<Vec<Link<M>>>,
}

impl<M> History<M> {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            step: 0,
            trained: AtomicBool::new(false),
            trained_by: AtomicU64::new(u64::MAX),
            behind: AtomicBool::new(false),
            links: Mutex::default(),
        }
    }

    /// Returns this record for the model's copy in validation mode. That copy has computed no gradients, and does not
    /// keep the queues of `Watch::edit` alive, since it would never apply them.
    pub(super) fn untrained(&self) -> Self
    where
        M: Clone,
    {
        let copy = self.clone();
        copy.trained.store(false, Relaxed);
        for link in copy.links.lock().iter_mut() {
            link.edits = None;
        }
        copy
    }

    pub(super) fn note_training(&self) {
        self.trained.store(true, Relaxed);
        self.trained_by.store(self.id, Relaxed);
        let mut links = self.links.lock();
        for link in links.iter_mut().filter(|link| link.edits.is_none()) {
            link.edits = link.followed.upgrade().map(|watch| {
                let watch = &mut *watch.lock();
                let edits = watch.edits.upgrade().unwrap_or_default();
                watch.edits = Arc::downgrade(&edits);
                edits
            });
        }
    }

    /// Returns the queues of model changes (from `Watch::edit`) that this `DataParallel` should apply. In an optimizer
    /// step (`is_step`), they include the queue of the clone that computed the gradients.
    fn edits(&self, is_step: bool) -> Vec<Arc<Edits<M>>> {
        let source = is_step.then(|| self.trained_by.load(Relaxed));
        let own = |(watch, _): (Arc<Mutex<Followed<M>>>, u64)| {
            let watch = watch.lock();
            let is_ours = [None, Some(self.id), source].contains(&watch.owner);
            watch.edits.upgrade().filter(|_| is_ours)
        };
        self.watches().into_iter().filter_map(own).collect()
    }

    /// Removes and returns the model changes that every process has queued with `Watch::edit`. A single process
    /// (`is_alone`) takes all of them.
    pub(super) fn take_edits(&self, is_step: bool, is_alone: bool) -> Vec<PendingEdit<M>> {
        let is_due = |edit: &mut PendingEdit<M>| is_alone || edit.waiting_since.is_none();
        let take = |edits: Arc<Edits<M>>| Vec::from_iter(edits.lock().extract_if(.., is_due));
        self.edits(is_step).into_iter().flat_map(take).collect()
    }

    /// Returns the identifying checksums of the model changes that this process has queued with `Watch::edit`, and that
    /// still wait for the other processes to queue them too.
    pub(super) fn waiting_edits(&self) -> Vec<u32> {
        let name = |edit: &PendingEdit<M>| edit.waiting_since.map(|_| edit.name);
        let names = |edits: Arc<Edits<M>>| Vec::from_iter(edits.lock().iter().filter_map(name));
        self.edits(false).into_iter().flat_map(names).collect()
    }

    /// Marks a queued model change as ready to apply if every process has queued it, and drops with an error any that
    /// has waited longer than `timeout`. `others` lists, per process, the checksums that identify its queued changes.
    pub(super) fn release_edits(&self, mut others: Vec<Vec<u32>>, timeout: Duration) {
        let mut is_stale = |edit: &mut PendingEdit<M>| {
            let place = |list: &Vec<u32>| list.iter().position(|name| *name == edit.name);
            if let Some(places) = others.iter().map(place).collect::<Option<Vec<_>>>()
                && edit.waiting_since.take().is_some()
            {
                for (list, at) in others.iter_mut().zip(places) {
                    list.remove(at);
                }
            }
            edit.waiting_since
                .is_some_and(|since| since.elapsed() > timeout)
        };
        for edits in self.edits(false) {
            let stale = Vec::from_iter(edits.lock().extract_if(.., &mut is_stale));
            for edit in stale {
                (edit.apply)(Err(Error::config(format!(
                    "the edit was dropped, since not every process of the group has made it within \
                     {timeout:?}; make each edit in all of them"
                ))));
            }
        }
    }

    /// Counts the coming update as a step if gradients were computed for it, and returns which kind of change it is.
    pub(super) fn count_update(&mut self) -> News {
        if !std::mem::take(self.trained.get_mut()) {
            return News::Change;
        }
        self.step += 1;
        News::Step
    }

    pub(super) fn fall_behind(&mut self) {
        *self.behind.get_mut() = true;
        self.tell(News::Change, || None);
    }

    pub(super) fn is_behind(&self) -> bool {
        self.behind.load(Relaxed)
    }

    pub(super) fn publish(&self, news: News, snapshot: impl Fn() -> Snapshot<M>) {
        self.behind.store(false, Relaxed);
        self.tell(news, || Some(snapshot()));
    }

    /// Returns the shared state of the `Watch` that observes this `DataParallel`, with `snapshot` as its latest copy of
    /// the model. Creates that state if there is none.
    pub(super) fn watch(&self, snapshot: Snapshot<M>) -> Arc<Mutex<Followed<M>>> {
        let mut watches = self.watches().into_iter();
        if let Some((owned, _)) = watches.find(|(watch, _)| watch.lock().owner == Some(self.id)) {
            owned.lock().snapshot = snapshot;
            return owned;
        }
        let edits = Arc::default();
        let watch = Arc::new(Mutex::new(Followed {
            snapshot,
            owner: Some(self.id),
            version: 0,
            successors: Vec::new(),
            edits: Arc::downgrade(&edits),
        }));
        let followed = Arc::downgrade(&watch);
        self.links.lock().push(Link {
            followed,
            edits: Some(edits),
            version: 0,
        });
        watch
    }

    /// Returns each `Watch` that observes this `DataParallel`, or an original that has not changed since this clone was
    /// made, with the observed model's number of changes. Forgets all others, which can never pass to this clone.
    fn watches(&self) -> Vec<(Arc<Mutex<Followed<M>>>, u64)> {
        let mut watches = Vec::new();
        self.links.lock().retain_mut(|link| {
            let Some(watch) = link.followed.upgrade() else {
                return false;
            };
            let Followed { owner, version, .. } = *watch.lock();
            let is_current = owner == Some(self.id) || version == link.version;
            link.version = version;
            watches.extend(is_current.then_some((watch, version)));
            is_current
        });
        watches
    }

    fn tell(&self, news: News, snapshot: impl Fn() -> Option<Snapshot<M>>) {
        for (watch, version) in self.watches() {
            let snapshot = snapshot();
            let watch = &mut *watch.lock();
            // The observed model may be dropped before its clone starts to train. So a clone that makes an optimizer
            // step takes over a `Watch` that has no model left to observe.
            if watch.owner.is_none() && news == News::Step && watch.version == version {
                watch.owner = Some(self.id);
            }
            if watch.owner == Some(self.id) {
                watch.update(snapshot, news != News::Same);
            } else if watch.version == version && (watch.disown(self.id) || news != News::Same) {
                let (id, step) = (self.id, self.step);
                watch.successors.push(Successor { id, step, snapshot });
            }
        }
    }
}

impl<M> Followed<M> {
    fn update(&mut self, snapshot: Option<Snapshot<M>>, is_new_version: bool) {
        if let Some(snapshot) = snapshot {
            self.snapshot = snapshot;
        }
        if is_new_version {
            self.version += 1;
            self.successors.clear();
        }
    }

    /// Removes the clone `id` from the candidates to replace the observed model, and returns whether it was among them.
    fn disown(&mut self, id: u64) -> bool {
        self.successors.extract_if(.., |it| it.id == id).count() > 0
    }
}

impl<M: Clone> Clone for History<M> {
    fn clone(&self) -> Self {
        let mut copy = Self::new();
        copy.step = self.step;
        copy.trained = self.trained.load(Relaxed).into();
        copy.behind = self.behind.load(Relaxed).into();
        copy.trained_by = self.trained_by.load(Relaxed).into();
        // `watches` refreshes the recorded number of changes of each observed model. Without that the clone would look
        // outdated, and could never replace the original as the model that a `Watch` observes.
        self.watches();
        copy.links = self.links.lock().clone().into();
        copy
    }
}

impl<M> Drop for History<M> {
    fn drop(&mut self) {
        for (watch, _) in self.watches() {
            let watch = &mut *watch.lock();
            watch.disown(self.id);
            if watch.owner == Some(self.id) {
                // The observed model is being dropped, so its `Watch` passes to the changed clone with the most
                // optimizer steps. In a tie, the clone that changed last wins.
                let successor = watch.successors.drain(..).max_by_key(|it| it.step);
                watch.owner = successor.as_ref().map(|successor| successor.id);
                if let Some(successor) = successor {
                    watch.update(successor.snapshot, true);
                }
            }
        }
    }
}
