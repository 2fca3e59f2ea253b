//! Who may touch an array's elements, and how that changes.

use super::Array;
use crate::team::{Call, CollectiveOp, Private, spawn_collective};
use crate::{CastError, Element, Error, Pending, Result};

/// What the operations of a mode have to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    /// Take the owner's lock.
    Locked,
    /// Take the team's lock, and then the owner's.
    GloballyLocked,
    /// Nothing: nobody writes.
    Frozen,
    /// Take the owner's lock to update an element, and nothing otherwise.
    Trusted,
}

impl Rules {
    /// Whether reads and range copies need no lock, and so are one-sided.
    #[inline(always)]
    pub(super) fn are_one_sided(self) -> bool {
        matches!(self, Self::Frozen | Self::Trusted)
    }
}

/// The access mode of an [`Array`]. This trait is sealed.
///
/// | Mode | Elements and ranges | This PE's part as a slice |
/// |---|---|---|
/// | [`Atomic`] | Each element is read or updated whole | No |
/// | [`ReadOnly`] | Reads only, with no lock | Shared, at no cost |
/// | [`LocalLock`] | As `Atomic`; they wait for the owner's guards | Under that PE's lock |
/// | [`GlobalLock`] | Each call but an iteration happens at once, under the team's lock | Under that lock |
/// | [`Unchecked`] | Reads and ranges take no lock, and must not race | `unsafe` |
pub trait Mode: 'static {
    #[doc(hidden)]
    fn rules(_: Private) -> Rules;
}

/// A [`Mode`] in which elements can be changed.
pub trait Writable: Mode {}

/// A [`Mode`] that [`into_mode`](Array::into_mode) can give.
pub trait SafeMode: Mode {}

macro_rules! modes {
    ($($(#[$doc:meta])* $name:ident = $rules:ident $(: $($marker:ident)+)?;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Mode for $name {
            #[inline(always)]
            fn rules(_: Private) -> Rules {
                Rules::$rules
            }
        }

        $($(impl $marker for $name {})+)?
    )*};
}

modes! {
    /// Every operation on an element is atomic, whatever its size, and no guard can hold one up.
    Atomic = Locked: Writable SafeMode;
    /// Nobody writes, so reads need neither a lock nor the owner.
    ///
    /// ```compile_fail,E0599
    /// # use lamellae::array::{Array, ReadOnly};
    /// # fn wrong(array: Array<u64, ReadOnly>) {
    /// array.store(0, 1);
    /// # }
    /// ```
    ReadOnly = Frozen: SafeMode;
    /// Each PE's part has a reader-writer lock.
    LocalLock = Locked: Writable SafeMode;
    /// The whole array has a reader-writer lock.
    GlobalLock = GloballyLocked: Writable SafeMode;
    /// A [`GlobalLock`] array as its [read guard](Array::read) shows it.
    ReadLocked = Locked;
    /// The program keeps accesses apart by itself. See [`into_unchecked`](Array::into_unchecked).
    Unchecked = Trusted: Writable;
}

/// Changing the mode is collective, and copies nothing.
///
/// This must be each PE's only handle to the array, sub-arrays and guards included; otherwise every PE gets
/// [`Error::HandleShared`] and its handle back. Operations that are under way are waited for. If handles have been sent in
/// messages, [`quiesce`](crate::World::quiesce) first.
impl<T: Element, M: Mode> Array<T, M> {
    /// Changes the mode to `N`.
    #[track_caller]
    pub fn into_mode<N: SafeMode>(self) -> Result<Array<T, N>, CastError<Self>> {
        self.change()
    }

    /// Starts an [`into_mode`](Self::into_mode). The outer error is that of a job that has ended.
    #[track_caller]
    pub fn into_mode_async<N: SafeMode>(self) -> Pending<Result<Array<T, N>, CastError<Self>>> {
        let team = self.team().clone();
        spawn_collective!(&team, |coll| async {
            let changed = coll.change_mode::<T, M, N>(&self).await;
            Ok(self.changed(changed))
        })
    }

    /// Changes the mode to [`Unchecked`].
    ///
    /// # Safety
    /// Until the mode changes again, nothing may read or write an element while something else writes it, on any PE,
    /// unless both are updates: stores, or calls with `update` in their name.
    #[track_caller]
    pub unsafe fn into_unchecked(self) -> Result<Array<T, Unchecked>, CastError<Self>> {
        self.change()
    }

    #[track_caller]
    fn change<N: Mode>(self) -> Result<Array<T, N>, CastError<Self>> {
        let changed = self.team().run("into_mode", async |coll| coll.change_mode::<T, M, N>(&self).await);
        self.changed(changed)
    }

    fn changed<N: Mode>(self, outcome: Result<()>) -> Result<Array<T, N>, CastError<Self>> {
        match outcome {
            Ok(()) => Ok(self.as_mode()),
            Err(error) => Err(CastError { handle: self, error }),
        }
    }
}

impl CollectiveOp<'_> {
    async fn change_mode<T: Element, M: Mode, N: Mode>(&mut self, array: &Array<T, M>) -> Result<()> {
        let (rt, shard) = (self.rt, &array.view.shard);
        let call = Call::new("into_mode").of::<Array<T, N>>().with(&["array number"], [shard.number()]);
        let _prompt = rt.lifetimes.prompt();
        self.agree(call).await?;
        let began = rt.transport.now();
        // The program's own handles are an error. Any other belongs to a message or an operation, and will go by itself.
        loop {
            rt.messaging.flush_all()?;
            rt.lifetimes.reap(rt)?;
            if let pe @ Some(_) = self.last_pe_that(call, shard.users() > 1).await? {
                return Err(Error::HandleShared { pe });
            }
            if self.has_sole_handles(call, shard).await? {
                break;
            }
            rt.back_off(began, || "in `into_mode` for operations on the array to finish".into()).await?;
        }
        // A PE that is done may send its new handle at once, so every PE has to expect the new mode first.
        shard.set_rules(N::rules(Private));
        self.agree(call).await
    }
}
