//! The lifetimes of objects that many PEs hold, by indirect reference counting.
//!
//! On each PE, all handles to an object share one [`Lease`]. A PE that sends a handle counts an *export*, which holds
//! its own lease. A PE that receives one starts a lease with the sender as its *parent* or, if it has a lease already,
//! owes the decrement for that export. When a lease ends, its parent gets a decrement. So the leases form a tree, only
//! decrements travel, and when the root's lease ends no handle exists anywhere, in flight or not.
//!
//! An object that a team made has a value on every member. That value stays, lease or not, until the root says so.

mod handle;
mod owed;
mod release;
mod table;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

pub(crate) use handle::Handle;
use lamellae_core::Pe;
use parking_lot::Mutex;
use release::{ReleaseQueue, Step};
pub(crate) use table::{Exports, Imports, Recipients};

use crate::base::{Base, Channel, Mode, ObjectId, Progress, Service, unknown_kind};
use crate::codec::take;
use crate::device::Gpu;
use crate::error::ThinResult;
use crate::members::Members;
use crate::rma::Rma;
use crate::routing::Routing;
use crate::{Error, Result};

/// Both messages list ids with counts. This one is for handles that the sender no longer holds.
const DECREMENT: u8 = 0;
/// For objects that no PE holds any more.
const FREE: u8 = 1;

/// The scope of objects that one PE makes alone is this bit and the PE's number.
const SOLO: u64 = 1 << 63;

/// How many children a member has in the tree that a team's object starts with.
const FAN_OUT: usize = 8;

pub(crate) type Value = Box<dyn Any + Send + Sync>;

/// One PE's record of an object.
pub(crate) struct Object {
    id: ObjectId,
    /// The team that made it, and the only PEs that may hold it. `None` if one PE did, and any may.
    members: Option<Arc<Members>>,
    /// What another PE needs in order to make its value, if one PE made it.
    descriptor: Mutex<Vec<u8>>,
    value: OnceLock<Value>,
    /// How often a handle has arrived here.
    imports: AtomicU64,
    /// Whether transfers of the GPU's can refer to it.
    on_device: AtomicBool,
}

pub(crate) struct Lease {
    object: Arc<Object>,
    parent: Option<Pe>,
    deferred: Arc<ReleaseQueue>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.deferred.add(Step::Release(self.object.clone(), self.parent));
    }
}

#[derive(Default)]
struct Entry {
    /// A team's object, until it is freed.
    resident: Option<Arc<Object>>,
    lease: Weak<Lease>,
    /// The lease and the number of exports that hold it.
    exports: Option<(Arc<Lease>, u64)>,
}

pub(crate) struct Lifetimes {
    pub(crate) base: Arc<Base>,
    channel: Channel,
    routing: Arc<Routing>,
    /// These complete the transfers that may still refer to an object.
    rma: Arc<Rma>,
    gpu: Arc<Gpu>,
    entries: Mutex<BTreeMap<ObjectId, Entry>>,
    deferred: Arc<ReleaseQueue>,
    owed: owed::Owed,
    made_alone: AtomicU64,
}

impl Lifetimes {
    pub(crate) fn new(
        base: &Arc<Base>,
        channel: Channel,
        routing: &Arc<Routing>,
        rma: &Arc<Rma>,
        gpu: &Arc<Gpu>,
    ) -> Arc<Self> {
        let (deferred, (entries, made_alone)) = (Arc::new(ReleaseQueue::new(base.engine.clone())), Default::default());
        Arc::new(Self {
            base: base.clone(),
            channel,
            routing: routing.clone(),
            rma: rma.clone(),
            gpu: gpu.clone(),
            entries,
            deferred,
            owed: owed::Owed::default(),
            made_alone,
        })
    }

    fn lease(&self, object: Arc<Object>, parent: Option<Pe>) -> Arc<Lease> {
        Arc::new(Lease { object, parent, deferred: self.deferred.clone() })
    }

    /// Adds this member's value of a team's object. No member may send a handle until all have done so.
    pub(crate) fn add_for_team<T: Any + Send + Sync>(
        &self,
        id: ObjectId,
        members: &Arc<Members>,
        value: T,
    ) -> Handle<T> {
        Handle::new(self.add_value(id, members, Box::new(value))).expect("the value was just stored")
    }

    fn add_value(&self, id: ObjectId, members: &Arc<Members>, value: Value) -> Arc<Lease> {
        let object = Object::new(id, Some(members.clone()), Vec::new(), Some(value));
        let parent = members.rank.checked_sub(1).map(|above| members.pes[above / FAN_OUT]);
        let lease = self.lease(object.clone(), parent);
        let exports = Some((lease.clone(), children(members).count() as u64)).filter(|(_, count)| *count > 0);
        let entry = Entry { resident: Some(object), lease: Arc::downgrade(&lease), exports };
        self.entries.lock().insert(id, entry);
        lease
    }

    /// Adds an object that this PE has made alone.
    pub(crate) fn add_alone<T: Any + Send + Sync>(&self, descriptor: Vec<u8>, value: T) -> Handle<T> {
        let id = [SOLO | self.base.me as u64, self.made_alone.fetch_add(1, Relaxed)];
        let lease = self.lease(Object::new(id, None, descriptor, Some(Box::new(value))), None);
        let entry = Entry { lease: Arc::downgrade(&lease), ..Entry::default() };
        self.entries.lock().insert(id, entry);
        Handle::new(lease).expect("the value was just stored")
    }

    fn export(&self, lease: &Arc<Lease>, count: u64) {
        if let Some(entry) = self.entries.lock().get_mut(&lease.object.id).filter(|_| count > 0) {
            entry.exports.get_or_insert_with(|| (lease.clone(), 0)).1 += count;
        }
    }

    fn import(&self, from: Pe, id: ObjectId, descriptor: &[u8]) -> Result<Arc<Lease>> {
        let mut entries = self.entries.lock();
        let entry = if id[0] & SOLO != 0 { Some(entries.entry(id).or_default()) } else { entries.get_mut(&id) };
        let entry = entry.ok_or_else(unknown)?;
        let lease = entry.lease.upgrade().inspect(|_| self.owe(id, from)).unwrap_or_else(|| {
            let object = entry.resident.clone().unwrap_or_else(|| Object::new(id, None, descriptor.to_vec(), None));
            self.lease(object, Some(from))
        });
        entry.lease = Arc::downgrade(&lease);
        lease.object.imports.fetch_add(1, SeqCst);
        Ok(lease)
    }

    /// Calls `visit` on this PE's value of a team's object, if that is a `T`.
    pub(crate) fn with<T: Any, R>(&self, id: ObjectId, visit: impl FnOnce(&T) -> R) -> Option<R> {
        let object = self.entries.lock().get(&id)?.resident.clone()?;
        object.value.get()?.downcast_ref().map(visit)
    }

    /// Calls `visit` on every `T` that a team made.
    pub(crate) fn try_for_each<T: Any>(&self, visit: impl FnMut(&T) -> Result<()>) -> Result<()> {
        let objects: Vec<_> = self.entries.lock().values().filter_map(|entry| entry.resident.clone()).collect();
        objects.iter().filter_map(|object| object.value.get()?.downcast_ref()).try_for_each(visit)
    }

    /// Takes back a team's object whose creation failed on every member.
    pub(crate) fn withdraw(&self, id: ObjectId) {
        let entry = self.entries.lock().remove(&id);
        drop(entry);
    }
}

impl Service for Lifetimes {
    fn receive(&self, _: Pe, kind: u8, mut body: &[u8]) -> Result<()> {
        while !body.is_empty() {
            let (id, count) = (take::<ObjectId>(&mut body)?, take::<u64>(&mut body)?);
            match kind {
                FREE => self.deferred.add(Step::Free(id)),
                DECREMENT => {
                    let mut entries = self.entries.lock();
                    let exports = &mut entries.get_mut(&id).ok_or_else(unknown)?.exports;
                    let (_, left) = exports.as_mut().ok_or_else(unknown)?;
                    *left = left.checked_sub(count).ok_or_else(unknown)?;
                    // An ending lease only queues its release, so it may end under the lock.
                    exports.take_if(|(_, left)| *left == 0);
                }
                _ => return Err(unknown_kind(kind)),
            }
        }
        self.base.engine.finish_work();
        Ok(())
    }

    #[inline]
    fn poll(&self, _: &impl Progress, mode: Mode) -> ThinResult<bool> {
        Ok(mode == Mode::Handlers && self.has_steps() && self.release_some()?)
    }

    fn longest_sleep(&self, mode: Mode) -> Duration {
        if mode == Mode::Handlers && self.has_steps() { Duration::ZERO } else { Duration::MAX }
    }

    /// A value lives on while a local handle to it does.
    fn clear(&self) {
        self.deferred.close();
        let entries = std::mem::take(&mut *self.entries.lock());
        drop(entries);
    }
}

impl Object {
    fn new(id: ObjectId, members: Option<Arc<Members>>, descriptor: Vec<u8>, value: Option<Value>) -> Arc<Self> {
        let value = value.map_or_else(OnceLock::new, OnceLock::from);
        Arc::new(Self {
            id,
            members,
            descriptor: Mutex::new(descriptor),
            value,
            imports: 0.into(),
            on_device: false.into(),
        })
    }
}

fn children(members: &Members) -> impl Iterator<Item = Pe> {
    members.pes.iter().copied().skip(members.rank * FAN_OUT + 1).take(FAN_OUT)
}

fn unknown() -> Error {
    Error::Decode("it names an object that this PE does not hold".into())
}
