//! Asking the threads that have waited long whether they still do.
//!
//! Such a thread enrols as a *witness*. When a *round* begins, each makes a pass, polls the tasks that poll and then its own
//! condition, and testifies that it is pending. One that is inside a handler cannot, so the round stays incomplete.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::threads::{Enrolled, Tid};
use super::{Base, Mode, ObjectId, Progress, Tickets};

/// A PE looks at itself this often in the time that it must stand still before it suspects a deadlock.
pub(crate) const LOOKS: u32 = 8;

/// A lock, or a team with the number of one of its collectives.
pub(crate) type Resource = (ObjectId, u64);

/// What a call of the program's waits for.
#[derive(Clone, Default)]
pub(crate) struct Testimony {
    pub(crate) text: String,
    /// Set if nothing else can end the wait.
    pub(crate) wants: Option<Resource>,
}

#[derive(Default)]
pub(crate) struct Witnesses {
    round: AtomicU64,
    /// How many have ever come or gone.
    changes: AtomicU64,
    /// Each one's thread, the latest round that it has testified in, and what it said.
    entries: Mutex<Tickets<(Tid, u64, Option<Testimony>)>>,
}

impl Witnesses {
    #[inline]
    pub(crate) fn round(&self) -> u64 {
        self.round.load(SeqCst)
    }

    pub(crate) fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// Their threads.
    pub(crate) fn threads(&self) -> Vec<Tid> {
        self.entries.lock().values_mut().map(|entry| entry.0).collect()
    }

    /// What the program's calls wait for, once every witness has testified in this round.
    pub(crate) fn testimonies(&self) -> Option<Vec<Testimony>> {
        let (mut entries, round) = (self.entries.lock(), self.round());
        let has_all = entries.values_mut().all(|entry| entry.1 == round);
        has_all.then(|| entries.values_mut().filter_map(|entry| entry.2.clone()).collect())
    }
}

impl Base {
    pub(crate) fn begin_round(&self) {
        self.witnesses.round.fetch_add(1, SeqCst);
        self.engine.progress_thread.get().inspect(|thread| thread.unpark());
        self.engine.notify();
    }
}

/// A thread's place among the witnesses.
pub(super) struct Witness<'a> {
    all: &'a Witnesses,
    ticket: u64,
    round: u64,
    _enrolled: Enrolled,
}

impl<'a> Witness<'a> {
    pub(super) fn new(base: &'a Base) -> Self {
        let (all, _enrolled) = (&base.witnesses, Enrolled::new(base.settings.job));
        let ticket = all.entries.lock().issue((_enrolled.0, 0, None));
        all.changes.fetch_add(1, SeqCst);
        Self { all, ticket, round: 0, _enrolled }
    }

    /// Testifies, if a round has begun. `look` polls the thread's own condition; one that it finds met has stirred the PE.
    pub(super) fn attend(&mut self, rt: &impl Progress, look: impl FnOnce() -> Option<Testimony>) {
        let round = self.all.round();
        if std::mem::replace(&mut self.round, round) == round {
            return;
        }
        // A failure has ended the job, which the next pass finds.
        let _ = rt.pass(Mode::Handlers);
        let _ = rt.guard("a task", || rt.tasks.run_pollers()).map_err(|error| rt.fail(error.into()));
        let (testimony, _) = (look(), rt.flush());
        if let Some(entry) = self.all.entries.lock().get_mut(self.ticket) {
            (entry.1, entry.2) = (round, testimony);
        }
    }
}

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        self.all.changes.fetch_add(1, SeqCst);
        self.all.entries.lock().redeem(self.ticket);
    }
}
