//! Puts and gets on device memory.

use std::fmt;
use std::sync::Arc;

use lamellae_core::{Completion, Pe};
use lamellae_gpu::{Address, DeviceHeap, DevicePtr, Stream, Transfer};

use super::DeviceRegion;
use crate::base::{CallSite, Direction, Progress, TaskKind};
use crate::device::{Far, Place, group};
use crate::runtime::Runtime;
use crate::{Context, Element, Error, Pending, Result, context};

const NO_ROOM_ON_STREAM: &str = "in a transfer on a GPU stream, for the stream's earlier work; the events or pinned \
    buffers are all behind waits or kernels, so queue signals before waits";

/// The elements that one PE has of a [`DeviceRegion`]: the target of puts and gets.
///
/// They are ordered and completed with those on host memory, by [`fence`](crate::World::fence),
/// [`quiet`](crate::World::quiet) and [`barrier`](crate::Team::barrier). They do not wait for your kernels unless they are
/// [on your stream](Self::on). An index out of range is an error, and touches nothing. None of these calls runs handlers,
/// and a handler may make any of them.
#[derive(Clone, Copy)]
#[must_use]
pub struct DevicePart<'a, T> {
    region: &'a DeviceRegion<T>,
    rank: usize,
    pub(super) context: Option<&'a Context>,
    pub(super) stream: Option<&'a Stream>,
    call: Option<CallSite>,
}

/// A transfer that has been checked.
#[derive(Clone, Copy)]
struct Plan<'a> {
    rt: &'a Runtime,
    direction: Direction,
    pe: Pe,
    place: Place,
    local: Address,
    len: usize,
    context: &'a crate::base::Stream,
    stream: Option<&'a Stream>,
}

impl<'a, T: Element> DevicePart<'a, T> {
    #[inline]
    pub(super) fn new(region: &'a DeviceRegion<T>, rank: usize) -> Self {
        Self { region, rank, context: None, stream: None, call: None }
    }

    /// Has an index error name `call`, unless this is part of another call.
    pub(super) fn made_by(self, call: CallSite) -> Self {
        Self { call: self.call.or(Some(call)), ..self }
    }

    /// The same part, with the context and stream of `other`.
    pub(super) fn in_order_of<U>(self, other: DevicePart<'a, U>) -> Self {
        Self { context: other.context, stream: other.stream, ..self }
    }

    pub(super) fn rt(self) -> &'a Runtime {
        &self.region.team().rt
    }

    /// How many elements there are.
    pub fn len(self) -> usize {
        self.region.len()
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.region.is_empty()
    }

    /// The same part, whose operations go through `context` instead of the calling thread's own.
    pub fn via(self, context: &'a Context) -> Self {
        Self { context: Some(context), ..self }
    }

    /// The same part, whose operations come after the work that is on `stream`, and before work that is queued later.
    ///
    /// [`put_from`](Self::put_from), a [signal](DevicePart::signal), and [`get_into`](Self::get_into) from a mapped part
    /// are then only queued on the stream; a put to a part that is not mapped is in order only for its source and for
    /// later signals. Any other operation, `_async` or not, first waits for the stream and then completes.
    ///
    /// An operation on a stream that is capturing a graph is an error, and leaves the capture as it was.
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// The first element, for this PE's kernels to load and store; `None` if the part is not mapped here, as when it is
    /// on another host. It is valid while the region's handle lives.
    pub fn device_ptr(self) -> Result<Option<DevicePtr>> {
        Ok(match self.place(0, 0)?.1 {
            Place::Mapped(address) => Some(address),
            Place::Far(_) => None,
        })
    }

    /// Checks `len` elements from `index`.
    pub(super) fn place(self, index: usize, len: usize) -> Result<(Pe, Place)> {
        let (block, size) = (&self.region.block, self.len());
        self.rt().check()?;
        let &(pe, mapped) =
            block.routes.get(self.rank).ok_or(Error::InvalidPe { pe: self.rank, size: block.routes.len() })?;
        if len > size || index > size - len {
            let error = Error::OutOfBounds { start: index, len, size, call: None };
            return Err(self.call.into_iter().fold(error, |error, call| call.blame(error)));
        }
        let offset = self.region.offset + index * size_of::<T>();
        let mapped = mapped.map(|part| Place::Mapped(DeviceHeap::mapped(&part) + offset as u64));
        Ok((pe, mapped.unwrap_or(Place::Far(Far { pe, region: block.id(), offset }))))
    }

    pub(super) fn check_stream(self) -> Result<()> {
        let (Some(stream), device) = (self.stream, &self.rt().gpu.opened().device) else { return Ok(()) };
        let other = stream.device();
        if (other.vendor(), other.ordinal()) != (device.vendor(), device.ordinal()) {
            return Err(Error::InvalidArgument(format!("the stream is on {other:?}, but this PE uses {device:?}")));
        }
        if stream.is_capturing() {
            let detail = "the stream is capturing a graph, which cannot hold a transfer; end the capture first";
            return Err(Error::InvalidArgument(detail.into()));
        }
        Ok(())
    }

    fn plan(self, direction: Direction, index: usize, local: Address, len: usize) -> Result<Plan<'a>> {
        let (rt, (pe, place)) = (self.rt(), self.place(index, len)?);
        let (len, context) = (len * size_of::<T>(), context::stream(rt, self.context)?);
        self.check_stream()?;
        if let (Place::Mapped(there), Address::Device(here)) = (place, local)
            && there.abs_diff(here) < len as u64
        {
            return Err(Error::InvalidArgument("the source and target of a device copy overlap; use a third".into()));
        }
        rt.count(direction.flow(), pe, 1, len)?;
        Ok(Plan { rt, direction, pe, place, local, len, context, stream: self.stream })
    }

    fn plan_with(self, direction: Direction, index: usize, local: &DeviceRegion<T>) -> Result<Plan<'a>> {
        if !std::ptr::eq(&*local.team().rt, self.rt()) {
            return Err(Error::InvalidArgument("the region belongs to another PE or an earlier job".into()));
        }
        self.plan(direction, index, Address::Device(local.device_ptr()), local.len())
    }

    /// Copies `source` to the elements from `index` on. It returns when `source` is reusable; the data is certain to
    /// have arrived after a [`quiet`](crate::World::quiet) or [`barrier`](crate::Team::barrier).
    #[track_caller]
    pub fn put(mut self, index: usize, source: &[T]) -> Result<()> {
        self = self.made_by(CallSite::new("put"));
        let plan = self.plan(Direction::Put, index, Address::Host(source.as_ptr() as *mut u8), source.len())?;
        // SAFETY: a host source has been read when this returns.
        unsafe { plan.start(None) }
    }

    /// Starts a [`put`](Self::put), and gives `source` back when it is reusable.
    #[track_caller]
    pub fn put_async(mut self, index: usize, source: Vec<T>) -> Pending<Vec<T>> {
        self = self.made_by(CallSite::new("put_async"));
        Pending::finished(self.rt(), self.put(index, &source).map(|()| source))
    }

    /// [Puts](Self::put) one element.
    #[track_caller]
    pub fn put_value(mut self, index: usize, value: T) -> Result<()> {
        self = self.made_by(CallSite::new("put_value"));
        self.put(index, &[value])
    }

    /// Fills `target` with the elements from `index` on.
    #[track_caller]
    pub fn get(mut self, index: usize, target: &mut [T]) -> Result<()> {
        self = self.made_by(CallSite::new("get"));
        let plan = self.plan(Direction::Get, index, Address::Host(target.as_mut_ptr().cast()), target.len())?;
        // SAFETY: the slice is borrowed for the whole call.
        unsafe { plan.run("get") }
    }

    /// Starts to [get](Self::get) `len` elements from `index` on.
    #[track_caller]
    pub fn get_async(mut self, index: usize, len: usize) -> Pending<Vec<T>> {
        self = self.made_by(CallSite::new("get_async"));
        Pending::start(self.rt(), || {
            let mut target: Vec<T> = self.place(index, len).map(|_| bytemuck::zeroed_vec(len))?;
            let plan = self.plan(Direction::Get, index, Address::Host(target.as_mut_ptr().cast()), len)?;
            // SAFETY: the vector's elements do not move with it.
            unsafe { plan.spawn(target) }
        })
    }

    /// [Gets](Self::get) one element.
    #[track_caller]
    pub fn get_value(mut self, index: usize) -> Result<T> {
        self = self.made_by(CallSite::new("get_value"));
        let mut value = [T::zeroed()];
        self.get(index, &mut value).map(|()| value[0])
    }

    /// [Gets](Self::get) every element.
    pub fn to_vec(self) -> Result<Vec<T>> {
        let mut all = bytemuck::zeroed_vec(self.len());
        self.get(0, &mut all).map(|()| all)
    }

    /// Copies this PE's part of `source` to the elements from `index` on; take a sub-region for fewer. Like
    /// [`put`](Self::put), it returns when `source` is reusable. The two must not overlap.
    #[track_caller]
    pub fn put_from(mut self, index: usize, source: &DeviceRegion<T>) -> Result<()> {
        self = self.made_by(CallSite::new("put_from"));
        // SAFETY: a region is not freed before this PE has completed its transfers.
        unsafe { self.plan_with(Direction::Put, index, source)?.queue_or_run("put_from") }
    }

    /// Starts a [`put_from`](Self::put_from), which is done when `source` is reusable.
    #[track_caller]
    pub fn put_from_async(mut self, index: usize, source: &DeviceRegion<T>) -> Pending<()> {
        self = self.made_by(CallSite::new("put_from_async"));
        // SAFETY: a region is not freed before this PE has completed its transfers.
        Pending::start(self.rt(), || unsafe { self.plan_with(Direction::Put, index, source)?.spawn(()) })
    }

    /// Fills this PE's part of `target` with the elements from `index` on; take a sub-region for fewer. The two must not
    /// overlap.
    #[track_caller]
    pub fn get_into(mut self, index: usize, target: &DeviceRegion<T>) -> Result<()> {
        self = self.made_by(CallSite::new("get_into"));
        // SAFETY: a region is not freed before this PE has completed its transfers.
        unsafe { self.plan_with(Direction::Get, index, target)?.queue_or_run("get_into") }
    }

    /// Starts a [`get_into`](Self::get_into).
    #[track_caller]
    pub fn get_into_async(mut self, index: usize, target: &DeviceRegion<T>) -> Pending<()> {
        self = self.made_by(CallSite::new("get_into_async"));
        // SAFETY: a region is not freed before this PE has completed its transfers.
        Pending::start(self.rt(), || unsafe { self.plan_with(Direction::Get, index, target)?.spawn(()) })
    }

    /// A [`put_from`](Self::put_from) of `len` elements in device memory that another library owns.
    ///
    /// # Safety
    /// `source` must point to `len` elements on this PE's device, in its primary context. They must stay alive and
    /// unchanged until the call returns or, [on a stream](Self::on), until the stream has passed the copy.
    #[track_caller]
    pub unsafe fn put_from_raw(mut self, index: usize, source: DevicePtr, len: usize) -> Result<()> {
        self = self.made_by(CallSite::new("put_from_raw"));
        // SAFETY: the caller's promise.
        unsafe { self.plan_with_raw(Direction::Put, index, source, len)?.queue_or_run("put_from_raw") }
    }

    /// A [`get_into`](Self::get_into) of `len` elements, to device memory that another library owns.
    ///
    /// # Safety
    /// `target` must point to room for `len` elements on this PE's device, in its primary context. It must stay alive and
    /// unused until the call returns or, [on a stream](Self::on), until the stream has passed the copy.
    #[track_caller]
    pub unsafe fn get_into_raw(mut self, index: usize, target: DevicePtr, len: usize) -> Result<()> {
        self = self.made_by(CallSite::new("get_into_raw"));
        // SAFETY: the caller's promise.
        unsafe { self.plan_with_raw(Direction::Get, index, target, len)?.queue_or_run("get_into_raw") }
    }

    fn plan_with_raw(self, direction: Direction, index: usize, local: DevicePtr, len: usize) -> Result<Plan<'a>> {
        if local == 0 && len > 0 {
            return Err(Error::InvalidArgument("the device pointer is null; give the address of a buffer".into()));
        }
        self.plan(direction, index, Address::Device(local), len)
    }
}

impl Plan<'_> {
    /// Hands the whole transfer over, waiting for room if it must. After an error the job has ended.
    ///
    /// # Safety
    /// Local device memory must outlive the transfer. A host target must stay writable until `done` is finished or the
    /// job has ended, and a host source readable until this returns.
    unsafe fn start(self, done: Option<&Completion>) -> Result<()> {
        let Self { rt, direction, pe, place, local, len, context, stream } = self;
        let (engine, mut at) = (&rt.gpu.opened().engine, 0);
        let can_queue = matches!(
            (local, place, direction),
            (Address::Device(_), Place::Mapped(_), _) | (Address::Device(_), _, Direction::Put)
        );
        if let Some(stream) = stream.filter(|_| !can_queue) {
            let reached = Completion::new();
            rt.submit(pe, || Ok(engine.try_mark(stream, group(context, true), &reached)?))?;
            rt.settle("a wait for a GPU stream", &reached)?;
            // SAFETY: the caller's promise.
            return unsafe { Self { stream: None, ..self }.start(done) }.and_then(|()| rt.quiet(Some(context)));
        }
        let transfer = |at, there| {
            let (here, there) = (local.offset(at), Address::Device(there));
            let (target, source) = if direction == Direction::Put { (there, here) } else { (here, there) };
            let mut transfer = Transfer::new(source, target, len - at);
            (transfer.context, transfer.stream) = (group(context, stream.is_some()), stream);
            transfer
        };
        rt.submit(pe, || {
            while at < len {
                // SAFETY: the rest of the part's checked range, and of the local one that the caller vouches for.
                let taken = unsafe {
                    match place {
                        Place::Mapped(there) => engine.try_copy(transfer(at, there + at as u64), done)?,
                        Place::Far(far) => {
                            far.offset(at).try_start(&rt.gpu, direction, |slot| transfer(at, slot), done)?
                        }
                    }
                };
                match taken {
                    0 => {
                        stream.inspect(|_| rt.describe_stall(&|| NO_ROOM_ON_STREAM.into()));
                        return Ok(false);
                    }
                    taken => at += taken,
                }
            }
            Ok(true)
        })
    }

    /// Returns when the transfer has let go of its local end.
    ///
    /// # Safety
    /// The local end must be valid for the length of the call.
    unsafe fn run(self, call: &'static str) -> Result<()> {
        let done = Completion::new();
        // SAFETY: this waits for `done`, unless the job has ended.
        unsafe { self.start(Some(&done)) }.and_then(|()| self.rt.settle(call, &done).map(drop))
    }

    /// Only starts a transfer on a stream, and [runs](Self::run) any other.
    ///
    /// # Safety
    /// The local end must be device memory that outlives the transfer.
    unsafe fn queue_or_run(self, call: &'static str) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { if self.stream.is_some() { self.start(None) } else { self.run(call) } }
    }

    /// Keeps `buffer` until the transfer has let go of its local end.
    ///
    /// # Safety
    /// The local end must be valid for as long as `buffer` lives, or be device memory that outlives the transfer.
    unsafe fn spawn<B: Send + 'static>(self, buffer: B) -> Result<Pending<B>> {
        /// A task is dropped unfinished only when the job has ended, and the transfer has to be stopped first.
        struct Guard(Arc<Runtime>, Completion);
        impl Drop for Guard {
            fn drop(&mut self) {
                if self.1.status().is_pending() {
                    self.0.fail(Error::Closed);
                }
            }
        }

        let held = (Guard(self.rt.share(), Completion::new()), buffer);
        // SAFETY: the guard is dropped before the buffer.
        unsafe { self.start(Some(&held.0.1)) }?;
        Ok(Pending::spawn(self.rt, TaskKind::Work, async move {
            let held = held;
            held.0.0.completed(&held.0.1).await.map(|_| held.1)
        }))
    }
}

impl<T> fmt::Debug for DevicePart<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DevicePart").field("region", self.region).field("pe", &self.rank).finish_non_exhaustive()
    }
}
