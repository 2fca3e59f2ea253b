//! References that do not keep a `Darc` alive.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use lamellae_core::Pe;
use serde::{Deserialize, Serialize};

use super::Darc;
use crate::base::{Engine, ObjectId, check_may_wait};
use crate::lifetimes::{Handle, Imports};
use crate::{Am, Error, Pending, Result, World};

/// A reference to a [`Darc`] that does not keep it alive, for breaking cycles. It can travel in messages.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
#[must_use]
pub struct WeakDarc<T> {
    id: ObjectId,
    /// The PE whose lease is the last to end.
    root: Pe,
    /// Another job uses the same ids.
    #[serde(skip, default = "current_job")]
    job: Weak<Engine>,
    value: PhantomData<fn() -> T>,
}

fn current_job() -> Weak<Engine> {
    Imports::with_base(|base| Arc::downgrade(&base.engine)).unwrap_or_default()
}

impl<T> Darc<T> {
    /// Makes a weak reference.
    pub fn downgrade(this: &Self) -> WeakDarc<T> {
        let (root, job) = (this.0.root().expect("a team makes a `Darc`"), Arc::downgrade(this.0.engine()));
        WeakDarc { id: this.0.id(), root, job, value: PhantomData }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Upgrade<T>(WeakDarc<T>);

impl<T: Send + Sync + 'static> Am for Upgrade<T> {
    type Output = Option<Darc<T>>;

    async fn run(self, world: &World) -> Self::Output {
        Handle::find(&world.rt.lifetimes, self.0.id).map(Darc)
    }
}

impl<T: Send + Sync + 'static> WeakDarc<T> {
    /// A handle, if any PE still has one. If this PE has none, it asks the first PE of the team.
    ///
    /// News of a dropped handle takes time to travel, so this is certain to give `None` only after a
    /// [`quiesce`](World::quiesce).
    #[track_caller]
    pub fn upgrade(&self, world: &World) -> Result<Option<Darc<T>>> {
        check_may_wait("upgrade")?;
        self.upgrade_async(world).wait()
    }

    /// Starts an [`upgrade`](Self::upgrade).
    #[track_caller]
    pub fn upgrade_async(&self, world: &World) -> Pending<Option<Darc<T>>> {
        if !std::ptr::eq(self.job.as_ptr(), &*world.rt.engine) {
            return Pending::finished(&world.rt, Err(Error::Closed));
        }
        match Handle::find(&world.rt.lifetimes, self.id) {
            Some(handle) => Pending::ready(Some(Darc(handle))),
            None => world.call_async(self.root, Upgrade(self.clone())),
        }
    }
}

impl<T> Clone for WeakDarc<T> {
    fn clone(&self) -> Self {
        Self { job: self.job.clone(), ..*self }
    }
}

impl<T> fmt::Debug for WeakDarc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakDarc").finish_non_exhaustive()
    }
}
