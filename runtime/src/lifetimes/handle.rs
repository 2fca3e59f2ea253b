//! A counted reference to this PE's value of an object.

use std::any::{Any, TypeId, type_name};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use lamellae_core::Pe;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::table::{Counted, export_index, find_import, with_import};
use super::{Lease, Lifetimes, Value};
use crate::Result;
use crate::base::{Base, Engine, ObjectId};

pub(crate) struct Handle<T> {
    lease: Counted,
    /// Into the box that the lease's object holds, and never replaces.
    value: NonNull<T>,
}

// SAFETY: a handle is an `Arc` to a `T` in all but name.
unsafe impl<T: Send + Sync> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Handle<T> {}

impl<T: Any> Handle<T> {
    /// `None` if the object has no value here, or one of another type.
    #[inline]
    pub(super) fn new(lease: Arc<Lease>) -> Option<Self> {
        let value = NonNull::from(lease.object.value.get()?.downcast_ref::<T>()?);
        Some(Self { lease: Counted::new(lease), value })
    }

    /// A new handle to the object `id`, if this PE still has a lease on it.
    pub(crate) fn find(objects: &Lifetimes, id: ObjectId) -> Option<Self> {
        let lease = objects.entries.lock().get(&id)?.lease.upgrade()?;
        // A census has to notice this as it would a handle that arrives.
        lease.object.imports.fetch_add(1, SeqCst);
        Self::new(lease)
    }

    /// Decodes a handle. If the object is new to this PE, `make` builds its value from its descriptor.
    #[inline(always)]
    pub(crate) fn decode<'de, D: Deserializer<'de>>(
        deserializer: D,
        make: impl FnOnce(&Base, &[u8]) -> Result<Option<Value>>,
    ) -> Result<Self, D::Error> {
        let index = u32::deserialize(deserializer)?;
        match find_import(index, TypeId::of::<T>()) {
            Some((lease, value)) => Ok(Self { lease, value: value.cast() }),
            None => Self::decode_first(index, make),
        }
    }

    #[cold]
    #[inline(never)]
    fn decode_first<E: de::Error>(
        index: u32,
        make: impl FnOnce(&Base, &[u8]) -> Result<Option<Value>>,
    ) -> Result<Self, E> {
        with_import(index, |base, lease| {
            let object = &lease.object;
            if object.value.get().is_none()
                && let Some(value) = make(base, &object.descriptor.lock()).map_err(|error| error.to_string())?
            {
                // Another thread may have made an equal value meanwhile.
                let _ = object.value.set(value);
            }
            Self::new(lease.clone()).ok_or_else(|| format!("the handle is not to a `{}`", type_name::<T>()))
        })
        .map_err(E::custom)
    }
}

/// Who holds an object on one PE, at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Census {
    pub(crate) handles: u64,
    pub(crate) exports: u64,
    /// It differs in a later census if a handle has arrived in between.
    pub(crate) imports: u64,
}

impl<T> Handle<T> {
    pub(crate) fn id(&self) -> ObjectId {
        self.lease.object.id
    }

    /// Tells the object from its team's others of the same kind.
    pub(crate) fn number(&self) -> i64 {
        (self.id()[1] << 2 >> 2) as i64
    }

    /// Stands for the job, and this PE in it.
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.lease.deferred.engine
    }

    /// The first PE of the team that made the object, or `None` if no team did.
    pub(crate) fn root(&self) -> Option<Pe> {
        self.lease.object.members.as_ref().map(|members| members.pes[0])
    }

    /// A handle to a part of the value. It cannot be decoded.
    #[inline]
    pub(crate) fn project<U>(&self, part: impl FnOnce(&T) -> &U) -> Handle<U> {
        Handle { lease: self.lease.clone(), value: NonNull::from(part(self)) }
    }

    pub(crate) fn census(&self, objects: &Lifetimes) -> Census {
        let entries = objects.entries.lock();
        let exports = entries.get(&self.id()).and_then(|entry| entry.exports.as_ref()).map_or(0, |exports| exports.1);
        let handles = Arc::strong_count(&*self.lease) as u64 - u64::from(exports > 0);
        Census { handles, exports, imports: self.lease.object.imports.load(SeqCst) }
    }

    /// Has the object's release wait for the GPU's transfers, and not for the host's.
    #[cfg(feature = "gpu")]
    pub(crate) fn mark_on_device(&self) {
        self.lease.object.on_device.store(true, SeqCst);
    }

    /// Changes what other PEs will be told about an object that none of them holds.
    pub(crate) fn redescribe(&self, descriptor: Vec<u8>) {
        *self.lease.object.descriptor.lock() = descriptor;
    }
}

impl<T> Clone for Handle<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { lease: self.lease.clone(), value: self.value }
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lease keeps the object, whose value is set once and only ever shared.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Serialize for Handle<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        export_index(&self.lease)?.serialize(serializer)
    }
}

impl<'de, T: Any> Deserialize<'de> for Handle<T> {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::decode(deserializer, |_, _| Ok(None))
    }
}
