//! Device regions where host memory is expected: as the local end of a put or get on a host region, and in collectives.

use lamellae_core::Completion;
use lamellae_gpu::{Address, DevicePtr, Transfer};

use super::DeviceRegion;
use crate::base::CallSite;
use crate::base::Progress;
use crate::device::group;
use crate::device::pieces::{finished, report, until};
use crate::runtime::Runtime;
use crate::team::region_data;
use crate::{Element, Part, Pending, Result};

/// A long copy goes through a host buffer of about this many bytes.
const PIECE: usize = 1 << 20;

/// Between a host region on any PE and this PE's GPU (feature `gpu`).
impl<T: Element> Part<'_, T> {
    /// Copies this PE's part of `source` to the elements from `index` on, as [`put`](Self::put) does.
    #[track_caller]
    pub fn put_from(self, index: usize, source: &DeviceRegion<T>) -> Result<()> {
        let call = CallSite::new("put_from");
        self.in_pieces(call, index, source.len(), |at, buffer| {
            source.local().get(at, buffer).and_then(|()| self.put(index + at, buffer))
        })
    }

    /// Starts a [`put_from`](Self::put_from). The elements have been read from the device when this returns.
    #[track_caller]
    pub fn put_from_async(self, index: usize, source: &DeviceRegion<T>) -> Pending<()> {
        let call = CallSite::new("put_from_async");
        Pending::start(&source.team().rt, || {
            call.check(self.place(index, source.len()))?;
            let put = self.put_async(index, source.local().to_vec()?);
            Ok(Pending::watch(&source.team().rt, async { put.await.map(drop) }))
        })
    }

    /// Fills this PE's part of `target` with the elements from `index` on.
    #[track_caller]
    pub fn get_into(self, index: usize, target: &DeviceRegion<T>) -> Result<()> {
        let call = CallSite::new("get_into");
        self.in_pieces(call, index, target.len(), |at, buffer| {
            self.get(index + at, buffer).and_then(|()| target.local().put(at, buffer))
        })?;
        complete_uploads(&target.team().rt)
    }

    /// Starts a [`get_into`](Self::get_into).
    #[track_caller]
    pub fn get_into_async(self, index: usize, target: &DeviceRegion<T>) -> Pending<()> {
        let call = CallSite::new("get_into_async");
        Pending::start(&target.team().rt, || {
            let (rt, stream, mut got) = (target.team().rt.clone(), self.stream_of(&target.team().rt)?.id, None);
            // SAFETY: the vector goes to a piece, which is dropped early only after the transport has let go of it.
            let buffer = call.check(unsafe { self.start_get(index, target.len(), &mut got) })?;
            let (adding, done) = (rt.gpu.pieces.adding(&rt).map_err(|error| rt.fail(error))?, Completion::new());
            let (shared, to, token) = (rt.clone(), target.device_ptr(), done.begin());
            adding.add(Some(stream), async move { report(Some(token), upload(&shared, got, buffer, to).await) });
            rt.engine.notify();
            let shared = rt.clone();
            Ok(Pending::watch(&rt, async move { shared.completed(&done).await.map(drop) }))
        })
    }

    /// Checks `len` elements from `index`, and then calls `copy` with the start of each piece and a buffer for it.
    fn in_pieces(
        self,
        call: CallSite,
        index: usize,
        len: usize,
        mut copy: impl FnMut(usize, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        call.check(self.place(index, len))?;
        let step = PIECE.div_ceil(size_of::<T>());
        let mut buffer = bytemuck::zeroed_vec(step.min(len));
        (0..len.max(1)).step_by(step).try_for_each(|at| copy(at, &mut buffer[..step.min(len - at)]))
    }
}

/// Copies `buffer` to `target` once it has been `got`. The calling piece keeps that memory from being freed.
async fn upload<T: Element>(rt: &Runtime, got: Option<Completion>, buffer: Vec<T>, target: DevicePtr) -> Result<()> {
    finished(&got.unwrap_or_default()).await?;
    let (engine, bytes, mut at) = (&rt.gpu.opened().engine, bytemuck::cast_slice::<T, u8>(&buffer), 0);
    while at < bytes.len() {
        until(|| {
            let (target, source) =
                (Address::Device(target + at as u64), Address::Host(bytes[at..].as_ptr().cast_mut()));
            // SAFETY: the rest of both ranges; a host source is read before the call returns.
            let taken = unsafe { engine.try_copy(Transfer::new(source, target, bytes.len() - at), None) }?;
            at += taken;
            Ok(taken > 0)
        })
        .await?;
    }
    let done = Completion::new();
    engine.quiet(Some(0), &done)?;
    finished(&done).await
}

/// Waits for this thread's copies into its own device.
fn complete_uploads(rt: &Runtime) -> Result<()> {
    let (done, context) = (Completion::new(), rt.rma.stream()?);
    for is_on_gpu_stream in [false, true] {
        rt.gpu.opened().engine.quiet(Some(group(context, is_on_gpu_stream)), &done)?;
    }
    rt.settle("a copy to the GPU", &done).map(drop)
}

region_data!(DeviceRegion, |region| complete_uploads(&region.team().rt));
