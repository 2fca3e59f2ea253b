//! Puts and gets.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::task::Poll;

use lamellae_core::{Completion, racy};

use super::block::{Block, Window};
use crate::base::{CallSite, Direction, Progress, Stream, TaskKind};
use crate::lifetimes::Handle;
use crate::observe::{Flow, LARGE_COPY};
use crate::rma::{Eager, Operation, Request, Target};
use crate::{Context, Element, Error, Pending, Result, context};

/// The elements that one PE has of a region: the target of puts, gets and atomics.
///
/// Elements are copied in and out, never lent, because a peer may write them at any time. A race between a copy and a
/// write is no undefined behaviour, but may tear a value; [atomics](Self::fetch_add) never tear. An index out of range
/// is an error, and touches nothing. None of these calls runs handlers, and a handler may make any of them.
#[derive(Clone, Copy)]
#[must_use]
pub struct Part<'a, T> {
    pub(super) block: &'a Handle<Block>,
    /// The index of the route in the pool, if there is such a route.
    rank: usize,
    /// In bytes from the start of the pool.
    offset: usize,
    len: usize,
    context: Option<&'a Context>,
    element: PhantomData<fn() -> T>,
}

impl<'a, T: Element> Part<'a, T> {
    #[inline(always)]
    pub(super) fn new(window: &'a Window<T>, rank: usize) -> Self {
        Self { block: &window.block, rank, offset: window.offset, len: window.len, context: None, element: PhantomData }
    }

    /// How many elements there are.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The same part, whose operations go through `context` instead of the calling thread's own.
    pub fn via(self, context: &'a Context) -> Self {
        Self { context: Some(context), ..self }
    }

    #[inline]
    pub(super) fn in_context_of<U>(self, other: Part<'a, U>) -> Self {
        Self { context: other.context, ..self }
    }

    /// Checks `len` elements from `index`.
    #[inline(always)]
    pub(crate) fn place(self, index: usize, len: usize) -> Result<Target<'a>> {
        #[cold]
        fn refuse(block: &Block, pe: usize, start: usize, len: usize, size: usize) -> Error {
            match block.pool.routes.len() {
                _ if block.rt.has_ended() => block.rt.ending(),
                pes if pe >= pes => Error::InvalidPe { pe, size: pes },
                _ => Error::OutOfBounds { start, len, size, call: None },
            }
        }

        let block: &'a Block = self.block;
        match block.pool.routes.get(self.rank) {
            Some(route) if len <= self.len && index <= self.len - len && !block.rt.has_ended() => {
                Ok(Target { route, offset: self.offset + index * size_of::<T>() })
            }
            _ => Err(refuse(block, self.rank, index, len, self.len)),
        }
    }

    /// The address of the first element, if the part is mapped here.
    #[inline(always)]
    pub(crate) fn mapped(self) -> Result<Option<*mut T>> {
        Ok(self.place(0, 0)?.direct().map(<*mut u8>::cast))
    }

    /// Checks `len` elements from `index`, and counts an operation that moves `moved` of them.
    #[inline(always)]
    pub(super) fn access(self, flow: Flow, index: usize, len: usize, moved: usize) -> Result<Target<'a>> {
        let place = self.place(index, len)?;
        self.block.rt.count(flow, place.route.segment.pe, 1, moved * size_of::<T>())?;
        Ok(place)
    }

    pub(super) fn stream(self) -> Result<&'a Stream> {
        context::stream(&self.block.rt, self.context)
    }

    /// Copies `len` bytes between `place` and `local`, or starts to; then `done` counts the transfer.
    ///
    /// # Safety
    /// `place` must have been checked for `len` bytes, and `local` must stay valid until `done` is finished or the job
    /// has failed.
    #[inline(always)]
    pub(super) unsafe fn start(
        self,
        direction: Direction,
        place: Target<'_>,
        local: *const T,
        len: usize,
        done: &mut Option<Completion>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start_as(direction, Eager::No, place, local, len, done) }
    }

    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    unsafe fn start_as(
        self,
        direction: Direction,
        eager: Eager,
        place: Target<'_>,
        local: *const T,
        len: usize,
        done: &mut Option<Completion>,
    ) -> Result<()> {
        let local = local.cast::<u8>().cast_mut();
        // SAFETY: the caller's promise; and the region's memory is not reused before this PE has completed its transfers.
        unsafe {
            match (place.direct(), direction) {
                (Some(remote), _) if len >= LARGE_COPY => {
                    self.block.rt.rma.copy_large(direction, place.route.segment.pe, local, remote, len)
                }
                (Some(remote), Direction::Put) => racy::copy(local, remote, len),
                (Some(remote), Direction::Get) => racy::copy(remote, local, len),
                (None, _) => {
                    self.start_unmapped(direction, eager, place, slice_from_raw_parts_mut(local, len), done)?
                }
            }
        }
        Ok(())
    }

    /// Starts a transfer as requests of software RMA where that is quicker, and otherwise on the transport.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(never)]
    unsafe fn start_unmapped(
        self,
        direction: Direction,
        eager: Eager,
        mut target: Target<'_>,
        mut local: *mut [u8],
        done: &mut Option<Completion>,
    ) -> Result<()> {
        let (rt, stream) = (&*self.block.rt, self.stream()?);
        let piece = match direction {
            _ if !rt.software_rma || local.is_empty() => None,
            Direction::Put => rt.rma.piece_of_put(local.len(), eager),
            Direction::Get => Some(local.len())
                .filter(|&len| len <= rt.rma.longest_request() && !rt.rma.take_lone(target.route.segment.pe)),
        };
        // SAFETY: the caller's promise; and the two ends advance together, to no further than their end.
        unsafe {
            while let Some(len) = piece.map(|piece| piece.min(local.len())) {
                let first = slice_from_raw_parts_mut(local.cast::<u8>(), len);
                let operation = match direction {
                    Direction::Put => Operation::Put(&*first),
                    Direction::Get => Operation::Get(first, done.get_or_insert_default()),
                };
                let request = Request { region: self.block.id(), target, operation };
                let add = || rt.rma.try_request(rt, stream, &request);
                // A word waits for room, because a library's own put may store it twice.
                if direction == Direction::Put && len <= size_of::<u64>() {
                    rt.submit(target.route.segment.pe, add)?;
                } else if !rt.attempt(add)? {
                    break;
                }
                if len == local.len() {
                    return Ok(());
                }
                target.offset += len;
                local = slice_from_raw_parts_mut(local.cast::<u8>().add(len), local.len() - len);
            }
            rt.rma.start_transfer(rt, stream, direction, target, local, done.get_or_insert_default())
        }
    }

    /// Runs `start`, and returns only when the transfers that it started have let go of their local buffers.
    #[inline(always)]
    fn blocking(self, call: &'static str, start: impl FnOnce(&mut Option<Completion>) -> Result<()>) -> Result<()> {
        let mut done = None;
        let started = start(&mut done);
        if let Some(done) = done {
            self.block.rt.settle(call, &done)?;
        }
        fence(Acquire);
        started
    }

    /// Keeps `buffer`, and the region, until `done`; then gives what `finish` makes of the buffer and the fetched bits.
    pub(super) fn pending<B: Send + 'static, R: Send + 'static>(
        self,
        started: Result<()>,
        done: Option<Completion>,
        buffer: B,
        finish: fn(B, u64) -> R,
    ) -> Pending<R> {
        let (rt, done) = (&self.block.rt, done.unwrap_or_default());
        if let Poll::Ready(bits) = done.status() {
            fence(Acquire);
            return Pending::finished(
                rt,
                started.and(bits.map_err(|error| rt.fail(error.into()))).map(|bits| finish(buffer, bits)),
            );
        }
        /// A task is dropped unfinished only when the job has ended, and the transport has to let go first.
        struct Held<B>(Handle<Block>, Completion, Option<B>);
        impl<B> Drop for Held<B> {
            fn drop(&mut self) {
                if self.1.status().is_pending() {
                    self.0.rt.fail(Error::Closed);
                }
            }
        }
        let held = Held(self.block.clone(), done, Some(buffer));
        Pending::spawn(rt, TaskKind::Work, async move {
            let mut held = held;
            let bits = held.0.rt.completed(&held.1).await?;
            started.map(|()| finish(held.2.take().expect("the buffer is taken once"), bits))
        })
    }

    /// Copies `source` to the elements from `index` on. It returns when `source` is reusable; the data is certain to
    /// have arrived after a [`quiet`](crate::World::quiet) or [`barrier`](crate::Team::barrier).
    #[inline]
    #[track_caller]
    pub fn put(self, index: usize, source: &[T]) -> Result<()> {
        let call = CallSite::new("put");
        call.check(Self::put_each([self], Eager::No, index, source))
    }

    /// Puts to several parts of one region.
    #[inline(always)]
    pub(super) fn put_each(
        parts: impl IntoIterator<Item = Self>,
        eager: Eager,
        index: usize,
        source: &[T],
    ) -> Result<()> {
        let mut parts = parts.into_iter().peekable();
        let Some(&first) = parts.peek() else { return Ok(()) };
        // SAFETY: `blocking` outlasts the transfers.
        first.blocking("put", |done| parts.try_for_each(|part| unsafe { part.start_put(eager, index, source, done) }))
    }

    /// # Safety
    /// `source` must stay as it is until `done` is finished or the job has failed.
    #[inline(always)]
    pub(super) unsafe fn start_put(
        self,
        eager: Eager,
        index: usize,
        source: &[T],
        done: &mut Option<Completion>,
    ) -> Result<()> {
        let place = self.access(Flow::Put, index, source.len(), source.len())?;
        // SAFETY: the place was just checked, and the caller keeps the source.
        unsafe { self.start_as(Direction::Put, eager, place, source.as_ptr(), size_of_val(source), done) }
    }

    /// Starts a [`put`](Self::put), and gives `source` back when it is reusable.
    #[track_caller]
    pub fn put_async(self, index: usize, source: Vec<T>) -> Pending<Vec<T>> {
        let call = CallSite::new("put_async");
        self.put_each_async(call, [self], Eager::No, index, source)
    }

    pub(super) fn put_each_async(
        self,
        call: CallSite,
        parts: impl IntoIterator<Item = Self>,
        eager: Eager,
        index: usize,
        source: Vec<T>,
    ) -> Pending<Vec<T>> {
        let mut done = None;
        // SAFETY: `pending` keeps the vector, whose elements do not move with it.
        let started =
            parts.into_iter().try_for_each(|part| unsafe { part.start_put(eager, index, &source, &mut done) });
        self.pending(call.check(started), done, source, |source, _| source)
    }

    /// [Puts](Self::put) one element.
    #[inline(always)]
    #[track_caller]
    pub fn put_value(self, index: usize, value: T) -> Result<()> {
        let call = CallSite::new("put_value");
        let place = call.check(self.access(Flow::Put, index, 1, 1))?;
        match place.direct() {
            // SAFETY: a checked element of a region, which is aligned for `T`.
            Some(target) => unsafe { racy::copy_one(&raw const value, target.cast()) },
            None => self.transfer_one(Direction::Put, place, value).map(drop)?,
        }
        Ok(())
    }

    /// [Gets](Self::get) one element.
    #[inline(always)]
    #[track_caller]
    pub fn get_value(self, index: usize) -> Result<T> {
        let call = CallSite::new("get_value");
        let (place, mut value) = (call.check(self.access(Flow::Get, index, 1, 1))?, T::zeroed());
        let Some(source) = place.direct() else { return self.transfer_one(Direction::Get, place, value) };
        // SAFETY: a checked element of a region, which is aligned for `T`.
        unsafe { racy::copy_one(source.cast(), &raw mut value) };
        fence(Acquire);
        Ok(value)
    }

    #[inline(never)]
    fn transfer_one(self, direction: Direction, place: Target<'_>, mut value: T) -> Result<T> {
        let local = &raw mut value;
        // SAFETY: the caller checked one element, and `blocking` outlasts the transfer.
        self.blocking("put or get", |done| unsafe { self.start(direction, place, local, size_of::<T>(), done) })?;
        Ok(value)
    }

    /// Fills `target` with the elements from `index` on.
    #[inline]
    #[track_caller]
    pub fn get(self, index: usize, target: &mut [T]) -> Result<()> {
        let call = CallSite::new("get");
        let (place, len) =
            (call.check(self.access(Flow::Get, index, target.len(), target.len()))?, size_of_val(target));
        // SAFETY: the place was just checked, and `blocking` outlasts the transfer.
        self.blocking("get", |done| unsafe { self.start(Direction::Get, place, target.as_mut_ptr(), len, done) })
    }

    /// Starts to [get](Self::get) `len` elements from `index` on.
    #[track_caller]
    pub fn get_async(self, index: usize, len: usize) -> Pending<Vec<T>> {
        let call = CallSite::new("get_async");
        Pending::start(&self.block.rt, || {
            let mut done = None;
            // SAFETY: `pending` keeps the vector, whose elements do not move with it.
            let target = call.check(unsafe { self.start_get(index, len, &mut done) })?;
            Ok(self.pending(Ok(()), done, target, |target, _| target))
        })
    }

    /// Starts to fill a new vector. After an error, nothing is in flight.
    ///
    /// # Safety
    /// The vector must be kept, and not be read, until `done` is finished or the job has failed.
    pub(crate) unsafe fn start_get(self, index: usize, len: usize, done: &mut Option<Completion>) -> Result<Vec<T>> {
        let (place, mut target) = (self.access(Flow::Get, index, len, len)?, bytemuck::zeroed_vec(len));
        // SAFETY: the place was just checked, and the caller keeps the vector.
        unsafe { self.start(Direction::Get, place, target.as_mut_ptr(), len * size_of::<T>(), done) }.map(|()| target)
    }

    /// Its stream, if it is a part of `rt`.
    #[cfg(feature = "gpu")]
    pub(crate) fn stream_of(self, rt: &crate::runtime::Runtime) -> Result<&'a Stream> {
        if !std::ptr::eq(&*self.block.rt, rt) {
            return Err(Error::InvalidArgument("the region belongs to another PE or an earlier job".into()));
        }
        self.stream()
    }

    /// [Gets](Self::get) every element.
    pub fn to_vec(self) -> Result<Vec<T>> {
        let mut all = bytemuck::zeroed_vec(self.len);
        self.get(0, &mut all).map(|()| all)
    }

    /// [Puts](Self::put) every `source_stride`th element of `source`, from the first on, to every `stride`th element from
    /// `index` on.
    #[track_caller]
    pub fn put_strided(self, index: usize, stride: usize, source: &[T], source_stride: usize) -> Result<()> {
        let call = CallSite::new("put_strided");
        // SAFETY: a put only reads the slice.
        call.check(unsafe {
            self.strided(Direction::Put, index, stride, std::ptr::from_ref(source).cast_mut(), source_stride)
        })
    }

    /// Fills every `target_stride`th element of `target`, from the first on, with every `stride`th element from `index`
    /// on.
    #[track_caller]
    pub fn get_strided(self, index: usize, stride: usize, target: &mut [T], target_stride: usize) -> Result<()> {
        let call = CallSite::new("get_strided");
        // SAFETY: the slice is borrowed mutably.
        call.check(unsafe { self.strided(Direction::Get, index, stride, target, target_stride) })
    }

    /// # Safety
    /// `local` must be valid for the direction, for the length of the call.
    unsafe fn strided(
        self,
        direction: Direction,
        index: usize,
        stride: usize,
        local: *mut [T],
        local_stride: usize,
    ) -> Result<()> {
        if stride == 0 || local_stride == 0 {
            return Err(Error::InvalidArgument("a stride must be at least 1".into()));
        }
        let count = local.len().div_ceil(local_stride);
        let span = count.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(1));
        let first = self.access(direction.flow(), index, span, count)?;
        self.blocking("a strided put or get", |done| {
            (0..count).try_for_each(|at| {
                let place = Target { offset: first.offset + at * stride * size_of::<T>(), ..first };
                let element = local.cast::<T>().wrapping_add(at * local_stride);
                // SAFETY: the element is inside both the checked span and the slice, and `blocking` outlasts the transfer.
                unsafe { self.start(direction, place, element, size_of::<T>(), done) }
            })
        })
    }
}

impl<T> fmt::Debug for Part<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("len", &self.len).finish_non_exhaustive()
    }
}
