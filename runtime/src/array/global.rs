//! Holding the team's lock of an array over several calls.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

use super::{Array, GlobalLock, LocalLock, Mode, ReadLocked};
use crate::lifetimes::Handle;
use crate::region::Access;
use crate::runtime::Runtime;
use crate::rwlock::{RawGuard, Scope};
use crate::{Element, Pending, Result};

/// The holding of the lock of a [`GlobalLock`] array. It dereferences to the array in a mode that does not take that
/// lock again.
///
/// Whatever comes from the guard keeps the lock for as long as it lives: a clone, a sub-array, an iterator, a local guard,
/// an `_async` call that is under way, and a handle that was sent in a message.
#[must_use = "the lock is released when this is dropped"]
pub struct GlobalGuard<T, M> {
    array: Array<T, M>,
}

/// What keeps the team's lock held for the handles that came from a guard.
pub(super) enum TeamLock {
    Held {
        _hold: RawGuard,
    },
    /// Another PE has sent such a handle, and keeps the lock for as long as this object has one anywhere.
    Lent {
        _object: Handle<Lender>,
    },
}

/// An object that has the lock on the PE that made it, and nothing elsewhere.
pub(super) struct Lender(Option<Arc<TeamLock>>);

impl TeamLock {
    /// What a message carries of `lock`.
    pub(super) fn lend(lock: &Arc<Self>, rt: &Runtime) -> Handle<Lender> {
        rt.lifetimes.add_alone(Vec::new(), Lender(Some(lock.clone())))
    }
}

/// The lock that a handle in a message keeps.
pub(super) struct Borrowed(pub(super) Arc<TeamLock>);

impl<'de> Deserialize<'de> for Borrowed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Handle::<Lender>::decode(deserializer, |_, _| Ok(Some(Box::new(Lender(None)))))?;
        Ok(Self(object.0.clone().unwrap_or_else(|| Arc::new(TeamLock::Lent { _object: object }))))
    }
}

impl<T, M> GlobalGuard<T, M> {
    fn new(mut array: Array<T, M>, mut hold: RawGuard) -> Self {
        array.mark = hold.mark.take().map(Arc::new);
        array.view.lock = Some(Arc::new(TeamLock::Held { _hold: hold }));
        Self { array }
    }
}

impl<T, M> Deref for GlobalGuard<T, M> {
    type Target = Array<T, M>;

    fn deref(&self) -> &Array<T, M> {
        &self.array
    }
}

impl<T, M> fmt::Debug for GlobalGuard<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GlobalGuard").field(&self.array).finish()
    }
}

/// Holding the team's lock over several calls. It covers the whole array, and is fair. While a thread has a guard from a
/// blocking call, its blocking calls on the same array must go through the guard.
impl<T: Element> Array<T, GlobalLock> {
    /// Waits until no PE is writing, and keeps writers out.
    #[track_caller]
    pub fn read(&self) -> Result<GlobalGuard<T, ReadLocked>> {
        self.take("read", Access::Read)
    }

    /// Starts a [`read`](Self::read).
    #[track_caller]
    pub fn read_async(&self) -> Pending<GlobalGuard<T, ReadLocked>> {
        self.start(Access::Read)
    }

    /// Waits until no PE is reading or writing, and keeps all others out.
    #[track_caller]
    pub fn write(&self) -> Result<GlobalGuard<T, LocalLock>> {
        self.take("write", Access::Write)
    }

    /// Starts a [`write`](Self::write).
    #[track_caller]
    pub fn write_async(&self) -> Pending<GlobalGuard<T, LocalLock>> {
        self.start(Access::Write)
    }

    #[track_caller]
    fn take<M: Mode>(&self, call: &'static str, access: Access) -> Result<GlobalGuard<T, M>> {
        RawGuard::take(&self.view.locks(), call, Scope::Global, access)
            .map(|hold| GlobalGuard::new(self.as_mode(), hold))
    }

    #[track_caller]
    fn start<M: Mode>(&self, access: Access) -> Pending<GlobalGuard<T, M>> {
        let array = self.as_mode();
        RawGuard::start(self.view.locks(), Scope::Global, access, |hold| GlobalGuard::new(array, hold))
    }
}
