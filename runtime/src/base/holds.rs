//! Which locks this PE holds, and since which line.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{ObjectId, Site, is_in_program};

/// This PE's guards of one lock.
pub(crate) struct Hold {
    /// The lock, for a report.
    pub(crate) name: String,
    /// The lock, if other PEs can queue for it.
    pub(crate) id: Option<ObjectId>,
    guards: AtomicUsize,
    since: AtomicPtr<Location<'static>>,
}

impl Hold {
    #[inline]
    pub(crate) fn begin(&self, site: Site) {
        if self.guards.fetch_add(1, Relaxed) == 0 {
            self.since.store(std::ptr::from_ref(site).cast_mut(), Relaxed);
        }
    }

    /// Call it before the lock is released.
    #[inline]
    pub(crate) fn end(&self) {
        self.guards.fetch_sub(1, Relaxed);
    }

    /// What follows "PE 1" in a report.
    pub(crate) fn describe(&self) -> String {
        // SAFETY: it is null or a `Site`.
        let site = unsafe { self.since.load(Relaxed).as_ref() }.filter(|site| is_in_program(site));
        format!("holds {}{}", self.name, site.map_or(String::new(), |site| format!(", since {site}")))
    }
}

#[derive(Default)]
pub(crate) struct Holds(Mutex<Vec<Weak<Hold>>>);

impl Holds {
    /// Adds a lock, until the result is dropped.
    pub(crate) fn add(&self, name: String, id: Option<ObjectId>) -> Arc<Hold> {
        let (hold, mut all) =
            (Arc::new(Hold { name, id, guards: 0.into(), since: AtomicPtr::default() }), self.0.lock());
        if all.len() == all.capacity() {
            all.retain(|hold| hold.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.push(Arc::downgrade(&hold));
        hold
    }

    /// Those that have a guard now.
    pub(crate) fn held(&self) -> Vec<Arc<Hold>> {
        self.0.lock().iter().filter_map(Weak::upgrade).filter(|hold| hold.guards.load(Relaxed) > 0).collect()
    }
}
