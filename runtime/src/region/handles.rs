//! The two kinds of region.

use std::fmt;
use std::ops::RangeBounds;

use serde::{Deserialize, Deserializer, Serialize};

use super::block::Window;
use super::{Local, Part};
use crate::base::CallSite;
use crate::base::Progress;
use crate::lifetimes::Handle;
use crate::rma::Eager;
use crate::team::{Call, CollectiveOp, region_data, spawn_collective};
use crate::{CastError, Element, Error, Pending, Result, Sum, Team};

/// Memory with an equally long part on every PE of a team. Make one with [`Team::region`].
///
/// This is a handle: clone it, or send it to the team's members inside a message. The memory is freed when the last
/// handle anywhere, in flight or not, has gone.
///
/// ```
/// # lamellae::run(|world| {
/// let ranks = world.region::<u64>(world.num_pes())?;
/// ranks.put_all(world.my_pe(), &[world.my_pe() as u64])?;
/// ranks.at(0).fetch_add(0, 10)?;
/// world.barrier()?;
/// assert_eq!(ranks.local().get_value(0)?, 10);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Serialize)]
#[serde(transparent, bound = "")]
#[must_use]
pub struct SharedRegion<T>(pub(super) Window<T>);

/// Memory on one PE that any PE can reach. Make one with [`World::one_sided_region`](crate::World::one_sided_region).
///
/// This is a handle: clone it, or send it to any PE inside a message. The memory is freed when the last handle anywhere,
/// in flight or not, has gone.
///
/// ```
/// # lamellae::run(|world| {
/// let mine = world.one_sided_region::<u32>(2)?;
/// mine.local()?.put(0, &[7, 8])?;
/// world.quiet()?;
/// let first = world.broadcast_value(0, Some(mine))?; // PE 0's handle
/// assert_eq!(first.part().to_vec()?, [7, 8]);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Serialize)]
#[serde(transparent, bound = "")]
#[must_use]
pub struct OneSidedRegion<T>(pub(super) Window<T>);

macro_rules! region {
    ($name:ident, $shared:literal) => {
        impl<T: Element> $name<T> {
            /// How many elements there are on a PE.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// A handle to some of the elements. It keeps the whole region alive.
            #[track_caller]
            pub fn sub_region(&self, range: impl RangeBounds<usize>) -> Result<Self> {
                CallSite::new("sub_region").check(self.0.sub(range).map(Self))
            }
        }

        impl<'de, T: Element> Deserialize<'de> for $name<T> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Window::decode(deserializer, $shared).map(Self)
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.0.len).finish_non_exhaustive()
            }
        }
    };
}

region!(SharedRegion, true);
region!(OneSidedRegion, false);

impl<T: Element> SharedRegion<T> {
    /// The team that made the region.
    pub fn team(&self) -> &Team {
        self.0.block.team.as_ref().expect("a shared region has a team")
    }

    /// The part on `pe`. If the team has no such PE, every operation on the part fails with [`Error::InvalidPe`].
    #[inline(always)]
    pub fn at(&self, pe: usize) -> Part<'_, T> {
        Part::new(&self.0, pe)
    }

    /// The part on this PE.
    #[inline]
    pub fn local(&self) -> Local<'_, T> {
        Local::new(self.at(self.team().my_pe()))
    }

    /// [Puts](Part::put) `source` at `index` on every PE of the team, this one included. It is not collective.
    #[track_caller]
    pub fn put_all(&self, index: usize, source: &[T]) -> Result<()> {
        CallSite::new("put_all").check(Part::put_each(self.parts(), Eager::No, index, source))
    }

    /// Starts a [`put_all`](Self::put_all), and gives `source` back when it is reusable.
    #[track_caller]
    pub fn put_all_async(&self, index: usize, source: Vec<T>) -> Pending<Vec<T>> {
        Part::put_each_async(self.at(0), CallSite::new("put_all_async"), self.parts(), Eager::No, index, source)
    }

    /// Every part, starting after this PE's, so that PEs do not all begin with the same target.
    fn parts(&self) -> impl Iterator<Item = Part<'_, T>> {
        let (me, size) = (self.team().my_pe(), self.team().num_pes());
        (1..=size).map(move |distance| self.at((me + distance) % size))
    }

    /// Sees the same bytes as elements of type `U`, whose size must divide their length and whose alignment must fit.
    /// Collective.
    ///
    /// So that atomics of different widths never meet, this must be each PE's only handle to the region, sub-regions
    /// included. If handles have been sent in messages, [`quiesce`](crate::World::quiesce) first.
    #[track_caller]
    pub fn cast<U: Element>(self) -> Result<SharedRegion<U>, CastError<Self>> {
        let len = self.team().run("cast", async |coll| coll.cast::<T, U>(&self).await);
        self.into_cast(len)
    }

    /// Starts a [`cast`](Self::cast). The outer error is that of a job that has ended.
    #[track_caller]
    pub fn cast_async<U: Element>(self) -> Pending<Result<SharedRegion<U>, CastError<Self>>> {
        let team = self.team().clone();
        spawn_collective!(&team, |coll| async {
            let len = coll.cast::<T, U>(&self).await;
            Ok(self.into_cast(len))
        })
    }

    fn into_cast<U: Element>(self, len: Result<usize>) -> Result<SharedRegion<U>, CastError<Self>> {
        match len {
            Ok(len) => Ok(SharedRegion(self.0.retype(len))),
            Err(error) => Err(CastError { handle: self, error }),
        }
    }
}

impl CollectiveOp<'_> {
    /// Whether `handle` is each PE's only one to an object of this team, with none in flight or still to be decremented.
    pub(crate) async fn has_sole_handles<T>(&mut self, call: Call, handle: &Handle<T>) -> Result<bool> {
        let (objects, others) = (&self.rt.lifetimes, self.team.num_pes() as u64 - 1);
        // Each PE but the first accounts for one export. A handle that moves while the PEs count shows up as an import.
        let before = handle.census(objects);
        let mut extra = [before.handles - 1, before.exports];
        self.all_reduce_slice(call, None, &mut extra, &Sum).await?;
        let mut moved = [u64::from(handle.census(objects) != before)];
        self.all_reduce_slice(call, None, &mut moved, &Sum).await?;
        Ok((extra, moved) == ([0, others], [0]))
    }

    /// The highest number in the world of a member that passes `true`.
    pub(crate) async fn last_pe_that(&mut self, call: Call, is_so: bool) -> Result<Option<usize>> {
        let mut after = [if is_so { self.rt.me + 1 } else { 0 }];
        self.all_reduce_slice(call, None, &mut after, &crate::Max).await.map(|()| after[0].checked_sub(1))
    }

    /// Checks that every PE can cast `region`, and returns its new length.
    async fn cast<T: Element, U: Element>(&mut self, region: &SharedRegion<T>) -> Result<usize> {
        let window = &region.0;
        let place = [window.block.id()[1], window.offset as u64, window.len as u64].map(|number| number as i64);
        let call = Call::new("cast").of::<U>().with(&["region number", "offset", "length"], place);
        self.agree_after_reaping(call).await?;
        let len = window.len_as::<U>()?;
        if !self.has_sole_handles(call, &window.block).await? {
            let has_another = window.block.census(&self.rt.lifetimes).handles > 1;
            return Err(Error::HandleShared { pe: self.last_pe_that(call, has_another).await? });
        }
        // No other handle is left to start an operation of the old width.
        self.rt.quiet_all_async().await?;
        // A PE that is done may send its new handle at once, so every PE has to expect the new type first.
        window.clone().retype::<U>(len);
        self.agree(call).await.map(|()| len)
    }
}

impl<T: Element> OneSidedRegion<T> {
    /// The number in the world of the PE that has the memory.
    pub fn owner(&self) -> usize {
        self.0.block.pool.routes[0].segment.pe
    }

    /// The memory, wherever it is.
    #[inline(always)]
    pub fn part(&self) -> Part<'_, T> {
        Part::new(&self.0, 0)
    }

    /// The memory, or [`Error::NotLocal`] if another PE has it.
    pub fn local(&self) -> Result<Local<'_, T>> {
        let owner = self.owner();
        if owner == self.0.block.rt.me { Ok(Local::new(self.part())) } else { Err(Error::NotLocal { owner }) }
    }

    /// Sees the same bytes as elements of type `U`, whose size must divide their length and whose alignment must fit.
    ///
    /// So that atomics of different widths never meet, this must be the owner's and the only handle to the region,
    /// sub-regions included. If handles have been sent in messages, [`quiesce`](crate::World::quiesce) first.
    pub fn cast<U: Element>(self) -> Result<OneSidedRegion<U>, CastError<Self>> {
        let rt = &self.0.block.rt;
        let checked = self.local().and_then(|_| {
            let len = self.0.len_as::<U>()?;
            rt.reap_if_allowed()?;
            let census = self.0.block.census(&rt.lifetimes);
            if (census.handles, census.exports) == (1, 0) {
                rt.quiet(None).map(|()| len)
            } else {
                Err(Error::HandleShared { pe: (census.handles > 1).then_some(rt.me) })
            }
        });
        let window = match checked {
            Ok(len) => self.0.retype(len),
            Err(error) => return Err(CastError { handle: self, error }),
        };
        window.block.redescribe(window.block.describe());
        Ok(OneSidedRegion(window))
    }
}

region_data!(SharedRegion, |_region| Ok(()));
