//! Deferred release: work that `Drop` and the control lane leave for a thread that may run destructors.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::task::Poll;

use crossbeam_queue::SegQueue;
use lamellae_core::{Completion, Pe};
use parking_lot::Mutex;

use super::{DECREMENT, FREE, Lifetimes, Object, children};
use crate::Result;
use crate::base::{Engine, Inside, Mode, ObjectId, Place, Progress, Service};
use crate::routing::Cargo;

pub(super) enum Step {
    /// A lease has ended.
    Release(Arc<Object>, Option<Pe>),
    /// A handle arrived that was not needed.
    Decrement(ObjectId, Pe),
    /// No PE holds this object of a team.
    Free(ObjectId),
}

/// Releases that wait for the transfers before them: a put through a dropped handle must land before its memory is reused.
struct Parked {
    releases: Vec<Step>,
    done: Completion,
    /// Whether those are the GPU's transfers, which can be behind a kernel for as long as the program likes.
    on_device: bool,
}

pub(super) struct ReleaseQueue {
    pub(super) engine: Arc<Engine>,
    queue: SegQueue<Step>,
    parked: Mutex<Vec<Parked>>,
    has_parked: AtomicBool,
    /// The transport has closed and nobody will do these any more, so an object may simply be dropped.
    over: AtomicBool,
}

impl ReleaseQueue {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        let (queue, parked, has_parked, over) = Default::default();
        Self { engine, queue, parked, has_parked, over }
    }

    pub(super) fn add(&self, step: Step) {
        if !self.over.load(SeqCst) {
            self.engine.begin_work();
            self.queue.push(step);
        }
    }

    /// Drops every step, now and from now on.
    pub(super) fn close(&self) {
        self.over.store(true, SeqCst);
        let parked = std::mem::take(&mut *self.parked.lock());
        drop(parked);
        while self.queue.pop().is_some() {}
    }

    /// Parks `new`, and takes out whatever has finished waiting.
    fn exchange(&self, new: Vec<Parked>) -> Vec<Parked> {
        let mut parked = self.parked.lock();
        parked.extend(new);
        let ready = parked.extract_if(.., |batch| batch.done.status().is_ready() || self.over.load(SeqCst)).collect();
        self.has_parked.store(!parked.is_empty(), Relaxed);
        ready
    }

    #[cold]
    fn has_finished_waiting(&self) -> bool {
        self.parked.lock().iter().any(|batch| batch.done.status().is_ready())
    }
}

impl Lifetimes {
    /// Whether there is a step that can be done now.
    #[inline]
    pub(super) fn has_steps(&self) -> bool {
        !self.deferred.queue.is_empty()
            || self.owed.is_due()
            || self.deferred.has_parked.load(Relaxed) && self.deferred.has_finished_waiting()
    }

    /// Frees what has been dropped here, and what peers have said is free.
    pub(crate) fn reap(&self, rt: &impl Progress) -> Result<()> {
        rt.pass(Mode::Transport)?;
        let (mut waited, _prompt) = (false, self.prompt());
        loop {
            while self.has_steps() && self.release_some().map_err(|error| rt.fail(error))? {}
            // Waiting once is enough for what was dropped before this call, and other threads may go on dropping.
            let latest =
                self.deferred.parked.lock().iter().rfind(|batch| !batch.on_device).map(|batch| batch.done.clone());
            let Some(done) = latest.filter(|_| !waited) else { return self.routing.flush() };
            waited = rt.settle("freeing a region", &done).map(|_| true)?;
        }
    }

    /// Sends the decrements of ended leases and frees dead objects, in one message per PE. It never waits, and returns whether it did
    /// anything.
    pub(super) fn release_some(&self) -> Result<bool> {
        let (mut steps, mut releases, mut new) = (self.owed.take(), [Vec::new(), Vec::new()], Vec::new());
        for step in std::iter::from_fn(|| self.deferred.queue.pop()).take(4096) {
            match &step {
                Step::Release(object, _) => {
                    releases[usize::from(object.on_device.load(Relaxed))].push(step);
                }
                _ => steps.push(step),
            }
        }
        fence(SeqCst);
        let mut started = Ok(());
        for (releases, on_device) in releases.into_iter().zip([false, true]).filter(|(some, _)| !some.is_empty()) {
            let done = Completion::new();
            started = started.and(if on_device {
                self.gpu.start_quiet(None, &done)
            } else {
                self.rma.start_quiet(None, &done)
            });
            new.push(Parked { releases, done, on_device });
        }
        // After a failure, the transport has to let go of the memory before anything is dropped.
        started.map_err(|error| self.base.fail(error))?;
        let (parked_some, ready) = (!new.is_empty(), self.deferred.exchange(new));
        for Parked { releases, done, .. } in ready {
            if let Poll::Ready(Err(error)) = done.status() {
                return Err(self.base.fail(error.into()));
            }
            steps.extend(releases);
        }
        Ok(self.finish_steps(steps)? || parked_some)
    }

    pub(super) fn finish_steps(&self, steps: Vec<Step>) -> Result<bool> {
        let mut notes = BTreeMap::<(Pe, u8, Cargo), BTreeMap<ObjectId, u64>>::new();
        let mut note = |way, id| *notes.entry(way).or_default().entry(id).or_default() += 1;
        let (mut dead, mut entries) = (Vec::new(), self.entries.lock());
        for step in &steps {
            let freed = match *step {
                Step::Decrement(id, pe) => {
                    // It takes the same way as the replies to the frame that caused it.
                    note((pe, DECREMENT, Cargo::Frames), id);
                    continue;
                }
                Step::Release(ref object, Some(parent)) => {
                    match entries.get(&object.id) {
                        // The entry of a withdrawn object is gone, and nobody is owed anything for it.
                        None if object.members.is_some() => continue,
                        Some(entry) if entry.resident.is_none() && entry.lease.strong_count() == 0 => {
                            entries.remove(&object.id);
                        }
                        _ => {}
                    }
                    note((parent, DECREMENT, Cargo::Control), object.id);
                    continue;
                }
                Step::Release(ref object, None) => object.id,
                Step::Free(id) => id,
            };
            if let Some(object) = entries.remove(&freed).and_then(|entry| entry.resident) {
                object
                    .members
                    .iter()
                    .flat_map(|members| children(members))
                    .for_each(|pe| note((pe, FREE, Cargo::Control), freed));
                dead.push(object);
            }
        }
        drop(entries);
        let count = steps.len() as u64;
        // The values go first, so that a PE's memory is free by the time others hear of it.
        self.base.guard("a destructor", || {
            let _inside = Inside::new(Place::Handler);
            drop((dead, steps));
        })?;
        for ((pe, kind, cargo), counts) in notes {
            let records: Vec<_> = counts.into_iter().map(|([scope, number], count)| [scope, number, count]).collect();
            for batch in records.chunks(128) {
                self.base.engine.begin_work();
                self.routing.send_control(cargo, self.channel, pe, kind, bytemuck::cast_slice(batch))?;
            }
        }
        self.base.engine.finished.fetch_add(count, SeqCst);
        Ok(count > 0)
    }
}
