//! Teams and their collectives.

mod blocks;
mod broadcast;
mod call;
mod collectives;
mod compound;
mod data;
mod exchange;
mod fast_path;
mod gateways;
mod merge;
mod native;
mod offers;
#[cfg(feature = "raw")]
mod one_way;
mod operation;
mod ops;
pub(crate) mod pairwise;
mod race;
#[cfg(feature = "raw")]
mod raw;
mod scalar;
mod signature;
mod split;
mod transfer;
mod two_level;
mod typed;
mod values;
mod varying;
mod vectors;
mod world;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use call::{Call, zero_sized};
pub use data::{Data, DataMut, Element};
pub(crate) use data::{Private, region_data};
pub(crate) use operation::CollectiveOp;
pub use ops::{And, Max, Min, Op, Or, Product, Sum, Xor};
#[cfg(feature = "raw")]
pub use raw::Signature;
pub(crate) use scalar::Unpacking;
pub use scalar::{Reducible, Scalar};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
pub(crate) use typed::bytes;
pub use world::{Traffic, World};

use crate::base::{InPool, Progress, in_handler};
use crate::collectives::{Hierarchy, TeamState};
use crate::lifetimes::{Handle, Imports};
use crate::members::Members;
use crate::runtime::Runtime;
use crate::{Error, Result};

/// An ordered group of PEs, numbered from 0. The [`World`] is one, and [splitting](Self::split) makes more.
///
/// Every PE number given to a team, or to a region that it made, is a number in that team. Teams run their collectives
/// independently of each other. A team is a handle: clone it, or send it to its own members inside a message.
///
/// ```
/// # lamellae::run(|world| {
/// let parity = world.split(Some(world.my_pe() % 2), 0)?.expect("every PE gave a colour");
/// assert_eq!(parity.my_pe(), world.my_pe() / 2);
/// assert_eq!(parity.translate(0, world), Some(world.my_pe() % 2));
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Team {
    pub(crate) rt: Arc<Runtime>,
    /// `None` for the world, whose state is in the runtime.
    pub(crate) part: Option<Handle<TeamState>>,
}

impl Team {
    #[inline]
    pub(crate) fn state(&self) -> &TeamState {
        self.part.as_deref().unwrap_or(&self.rt.collectives.world)
    }

    /// This PE's number in the team.
    #[inline]
    pub fn my_pe(&self) -> usize {
        self.state().hierarchy.all.rank
    }

    /// How many PEs the team has.
    #[inline]
    pub fn num_pes(&self) -> usize {
        self.state().hierarchy.all.len()
    }

    /// The world that the team is part of.
    pub fn world(&self) -> &World {
        // SAFETY: the team holds the runtime.
        unsafe { World::of(&self.rt) }
    }

    /// The number in `other` of this team's PE `pe`, or `None` if it is not in both teams.
    pub fn translate(&self, pe: usize, other: &Team) -> Option<usize> {
        other.state().hierarchy.all.rank_of(self.to_world(pe).ok()?)
    }

    /// Whether what `maker` has made can be the same for all members. Smaller teams may each have made their own.
    pub(crate) fn shares_objects_of(&self, maker: &Team) -> bool {
        let ([own, theirs], is_same) =
            ([self, maker].map(|team| &team.state().hierarchy.all), maker.state().id == self.state().id);
        maker.is_world() || is_same || own.pes.iter().all(|&pe| theirs.rank_of(pe).is_some())
    }

    pub(crate) fn is_world(&self) -> bool {
        self.part.is_none()
    }

    #[inline(always)]
    pub(crate) fn to_world(&self, pe: usize) -> Result<usize> {
        let found = match &self.part {
            None => Some(pe).filter(|&pe| pe < self.rt.pes),
            Some(state) => state.hierarchy.all.pes.get(pe).copied(),
        };
        found.ok_or_else(|| Error::InvalidPe { pe, size: self.num_pes() })
    }

    /// Takes the next place in the sequence for an `_async` form, which a handler may call.
    pub(crate) fn enqueue_in_background(&self) -> Result<u64> {
        if self.part.is_none() && in_handler() && self.rt.messaging.quiescing.load(Relaxed) {
            let place =
                "behind a `quiesce`, which waits for this handler; give handlers a team of their own, from `split`";
            return Err(Error::WouldDeadlock { call: "a collective of the world", place });
        }
        self.check_outside_pool("a collective")?;
        Ok(self.state().enqueue())
    }

    #[inline(always)]
    fn check_outside_pool(&self, call: &'static str) -> Result<()> {
        if InPool::is_in_task() && self.num_pes() > 1 {
            let place = "inside a task of a `work_pool`, where the other PEs cannot join it; call it afterwards";
            return Err(Error::WouldDeadlock { call, place });
        }
        Ok(())
    }

    /// Runs a collective and waits for it.
    #[inline]
    #[track_caller]
    pub(crate) fn run<T>(
        &self,
        call: &'static str,
        body: impl AsyncFnOnce(&mut CollectiveOp<'_>) -> Result<T>,
    ) -> Result<T> {
        self.run_at(call, self.enqueue_blocking(call)?, body)
    }

    #[inline(never)]
    #[track_caller]
    fn run_at<T>(
        &self,
        call: &'static str,
        number: u64,
        body: impl AsyncFnOnce(&mut CollectiveOp<'_>) -> Result<T>,
    ) -> Result<T> {
        let site = Some(std::panic::Location::caller());
        let operation = std::pin::pin!(async {
            let mut coll = CollectiveOp::begin(self, number).await?;
            coll.site = site;
            let output = body(&mut coll).await?;
            coll.until_fetched().await.map(|()| output)
        });
        self.rt.wait(call, operation)
    }
}

/// Starts, in the background, the collective that `$body` runs with `$coll`.
macro_rules! spawn_collective {
    ($team:expr, |$coll:ident| $body:expr) => {{
        let team = $crate::Team::clone($team);
        let is_race = team.would_race();
        match team.enqueue_in_background() {
            Ok(number) => {
                let task = async move {
                    let mut $coll = $crate::team::CollectiveOp::begin(&team, number).await?;
                    let output = if is_race { $coll.report_race().await } else { $body.await }?;
                    $coll.until_fetched().await.map(|()| output)
                };
                $team.note_waits(number, $crate::Pending::spawn(&$team.rt, $crate::base::TaskKind::Collective, task))
            }
            Err(error) => $crate::Pending::finished(&team.rt, Err(error)),
        }
    }};
}
pub(crate) use spawn_collective;

/// Defines the blocking and `_async` forms of collectives, each of which calls the method of [`CollectiveOp`] with its name.
/// After `=` comes a method that stands in for the blocking form.
macro_rules! collective {
    (@block $team:ident.$name:ident($($argument:ident),*)) => {
        $team.run(stringify!($name), async |coll| coll.$name($($argument),*).await)
    };
    (@block $team:ident.$name:ident($($argument:ident),*) $quickly:ident) => {
        $team.$quickly($($argument),*)
    };
    ($(
        $(#[$doc:meta])*
        fn $name:ident, $name_async:ident [$($generics:tt)*]($($argument:ident: $ty:ty),*) -> $output:ty $(= $quickly:ident)?;
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<$($generics)*>(&self, $($argument: $ty),*) -> $crate::Result<$output> {
            self.unless_raced($crate::team::collective!(@block self.$name($($argument),*) $($quickly)?))
        }

        #[doc = concat!("Starts a [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        #[allow(clippy::multiple_bound_locations, reason = "the blocking form shares the other bounds")]
        #[track_caller]
        pub fn $name_async<$($generics)*>(&self, $($argument: $ty),*) -> $crate::Pending<$output>
        where
            $($ty: Send + 'static,)*
        {
            $crate::team::spawn_collective!(self, |coll| coll.$name($($argument),*))
        }
    )*};
}
pub(crate) use collective;

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("my_pe", &self.my_pe()).field("num_pes", &self.num_pes()).finish()
    }
}

impl Serialize for Team {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.part.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Team {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let part = Deserialize::deserialize(deserializer)?;
        // SAFETY: a value is decoded only inside a call on the runtime.
        Imports::with_base(|base| Self { rt: unsafe { World::of(base) }.rt.clone(), part }).map_err(de::Error::custom)
    }
}
