//! A distributed `Arc`.

mod rw;
mod weak;

use std::fmt;
use std::ops::Deref;

pub use rw::RwDarc;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use weak::WeakDarc;

use crate::lifetimes::Handle;
use crate::team::{Call, CollectiveOp, collective};
use crate::{Result, Team};

/// A handle to a value of which every PE of a team has its own.
///
/// It dereferences to the value of the PE that it is on. Put it in an [active message](crate::Am), and the handler sees
/// the target's value; `T` itself never travels. All the values are dropped once no PE has a handle and none is in
/// flight. Dropping a handle never blocks.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Hit(lamellae::Darc<AtomicUsize>);
///
/// impl lamellae::Am for Hit {
///     type Output = ();
///
///     async fn run(self, _: &lamellae::World) {
///         self.0.fetch_add(1, Relaxed); // the target's counter
///     }
/// }
///
/// # lamellae::run(|world| {
/// let hits = world.darc(AtomicUsize::new(0))?;
/// world.send_all(Hit(hits.clone()))?;
/// world.quiesce()?;
/// assert_eq!(hits.load(Relaxed), world.num_pes());
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[must_use]
pub struct Darc<T>(Handle<Own<T>>);

/// Keeps a handle to one of the runtime's own objects from being decoded as a `Darc`.
struct Own<T>(T);

impl Team {
    collective! {
        /// Makes a [`Darc`] from each PE's `value`. Collective.
        fn darc, darc_async [T: Send + Sync + 'static](value: T) -> Darc<T>;
    }
}

impl CollectiveOp<'_> {
    async fn darc<T: Send + Sync + 'static>(&mut self, value: T) -> Result<Darc<T>> {
        self.publish(Call::new("darc").of::<T>(), Own(value)).await.map(Darc)
    }

    /// Makes an object of each PE's `value`, if they agree on `call`.
    pub(crate) async fn publish<T: Send + Sync + 'static>(&mut self, call: Call, value: T) -> Result<Handle<T>> {
        let objects = &self.rt.lifetimes;
        let handle = objects.add_for_team(self.object_id(), &self.team.state().hierarchy.all, value);
        match self.agree(call).await {
            Ok(()) => Ok(handle),
            Err(error) => {
                objects.withdraw(handle.id());
                Err(error)
            }
        }
    }
}

// Derived ones would not be inlined into a message's.
impl<T> Serialize for Darc<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for Darc<T>
where
    T: 'static,
{
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Handle::deserialize(deserializer).map(Self)
    }
}

impl<T> Clone for Darc<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Darc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.0
    }
}

impl<T: fmt::Debug> fmt::Debug for Darc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Darc").field(&**self).finish()
    }
}
