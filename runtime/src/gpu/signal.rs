//! Signals and waits in the order of a stream.

use std::time::{Duration, Instant};

use lamellae_core::Pe;
use lamellae_gpu::{CopyEngine, Stream};

use super::{DevicePart, DeviceRegion};
use crate::base::{CallSite, Progress};
use crate::device::{Place, SignalWrite, group, refusal};
use crate::observe::Flow;
use crate::{Element, Error, Result, context};

const NO_ROOM_TO_WAIT: &str = "in a wait for a GPU signal, for which the driver has no room; queue signals before \
    waits, wait on fewer streams at once, run the PEs as processes, or set CUDA_DEVICE_MAX_CONNECTIONS=32";

impl<T: Element> DevicePart<'_, T> {
    /// A [`put_from`](Self::put_from), and then a [`signal`](DevicePart::signal) of `value` to the word at `signal_index`
    /// of `signals`. Whoever sees the value finds the whole of the data.
    ///
    /// Both parts must be on the same PE. Both operations use this part's stream and context.
    ///
    /// ```no_run
    /// # lamellae::run(|world| {
    /// let (stream, next) = (world.gpu()?.stream()?, (world.my_pe() + 1) % world.num_pes());
    /// let (mine, inbox) = (world.device_region::<f32>(1000)?, world.device_region::<f32>(1000)?);
    /// let arrived = world.device_region::<u64>(1)?;
    /// inbox.at(next).on(&stream).put_signal_from(0, &mine, arrived.at(next), 0, 1)?;
    /// arrived.wait_until_at_least(&stream, 0, 1)?;
    /// // Neither call has waited. A kernel that is launched on the stream now finds `inbox` filled.
    /// stream.synchronize()?;
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn put_signal_from(
        self,
        index: usize,
        source: &DeviceRegion<T>,
        signals: DevicePart<'_, u64>,
        signal_index: usize,
        value: u64,
    ) -> Result<()> {
        let call = CallSite::new("put_signal_from");
        let (data, signals) = (self.made_by(call), signals.made_by(call).in_order_of(self));
        if !std::ptr::eq(data.rt(), signals.rt()) {
            return Err(Error::InvalidArgument("the signals belong to another PE or an earlier job".into()));
        }
        let (to, signalled) = (data.place(0, 0)?.0, signals.signal_words(signal_index, 1, value)?.0);
        if to != signalled {
            let detail = format!("the data goes to PE {to}, so the signal must, not to PE {signalled}");
            return Err(Error::InvalidArgument(detail));
        }
        data.put_from(index, source)?;
        signals.signal(signal_index, value)
    }
}

impl DevicePart<'_, u64> {
    /// Stores `value`, which must be below 2⁶³, to the word at `index` in one piece. A quiet completes it, like a put.
    ///
    /// [On a stream](Self::on) it is only queued, and arrives after the stream's earlier kernels, and its earlier puts
    /// and signals to the same PE. Otherwise it starts with a [`fence`](crate::World::fence).
    ///
    /// # Errors
    /// [`Error::Gpu`] if the device [has no signals](super::Device::has_signals).
    #[track_caller]
    pub fn signal(mut self, index: usize, value: u64) -> Result<()> {
        self = self.made_by(CallSite::new("signal"));
        let (rt, (pe, word)) = (self.rt(), self.signal_words(index, 1, value)?);
        let context = context::stream(rt, self.context)?;
        rt.count(Flow::Put, pe, 1, size_of::<u64>())?;
        if self.stream.is_none() {
            if self.context.is_none()
                && let Some(others) = context::start_quiet_of_other_threads(rt)?
            {
                rt.settle("signal", &others)?;
            }
            context::fence(rt, context)?;
        }
        let write = SignalWrite { pe, word, value, context: group(context, self.stream.is_some()) };
        // SAFETY: a checked element of a region.
        rt.submit(pe, || unsafe { write.try_start(&rt.gpu, self.stream) })
    }

    /// Checks a signal, or a wait for `len` of them.
    fn signal_words(self, index: usize, len: usize, value: u64) -> Result<(Pe, Place)> {
        let (rt, word) = (self.rt(), self.place(index, len)?);
        self.check_stream()?;
        if value > CopyEngine::MAX_SIGNAL {
            return Err(Error::InvalidArgument(format!("a GPU signal must be below 2^63, and {value} is not")));
        }
        rt.gpu.opened().engine.check_signal(value).map(|()| word).map_err(|error| refusal(rt, error))
    }
}

/// Whether a wait on the host should read its words again. The pauses grow with the wait, so that its thread can sleep.
fn is_time_to_look(blocked_since: &mut Option<Instant>, last_look: &mut Duration) -> bool {
    let waited = blocked_since.get_or_insert_with(Instant::now).elapsed();
    let is_time = waited - *last_look >= (waited / 4).min(Duration::from_millis(2));
    if is_time {
        *last_look = waited;
    }
    is_time
}

impl DeviceRegion<u64> {
    /// Holds up the work that is queued on `stream` from now on, until the word at `index` of this PE's part is at least
    /// `value`. The call itself only queues the wait, and no quiet waits for it. It blocks while the stream is 128
    /// operations behind. If CUDA has no hardware queue to spare, as when 31 other streams wait or over 16 PEs
    /// are threads on one device, it blocks until a queue is free, or the stream is idle and the word is that large.
    ///
    /// The word and the value must stay below 2⁶³. If the job ends first, the stream is let go, and the word is
    /// overwritten.
    ///
    /// # Errors
    /// [`Error::Gpu`] if the device [has no signals](super::Device::has_signals).
    #[track_caller]
    pub fn wait_until_at_least(&self, stream: &Stream, index: usize, value: u64) -> Result<()> {
        self.wait_on(stream, CallSite::new("wait_until_at_least"), index, 1, value)
    }

    /// A [`wait_until_at_least`](Self::wait_until_at_least) for every word of this PE's part; take a sub-region for fewer.
    /// On CUDA it costs less than a wait for each. Every 8 words count as an operation, so with over 1,024 it blocks until
    /// the first have come.
    #[track_caller]
    pub fn wait_until_all_at_least(&self, stream: &Stream, value: u64) -> Result<()> {
        self.wait_on(stream, CallSite::new("wait_until_all_at_least"), 0, self.len(), value)
    }

    fn wait_on(&self, stream: &Stream, call: CallSite, mut index: usize, len: usize, value: u64) -> Result<()> {
        let part = self.local().on(stream).made_by(call);
        let (rt, (pe, _)) = (part.rt(), part.signal_words(index, len, value)?);
        let (end, mut blocked_since, mut last_look) = (index + len, None, Duration::ZERO);
        rt.submit(pe, || {
            while index < end {
                let words = (self.device_ptr() + (index * size_of::<u64>()) as u64, end - index);
                // SAFETY: checked elements of this PE's part, which is freed only when the device is idle.
                let mut taken = unsafe { rt.gpu.opened().engine.try_wait(stream, words, value) }?;
                // The waits that leave no room may depend on this stream's next kernel, so the host waits in its place.
                if taken == 0 && is_time_to_look(&mut blocked_since, &mut last_look) && stream.is_idle()? {
                    let seen = &mut [0; 64][..(end - index).min(64)];
                    self.local().get(index, seen)?;
                    taken = seen.iter().take_while(|&&word| word >= value).count();
                }
                if taken == 0 {
                    break;
                }
                index += taken;
            }
            if index < end {
                rt.describe_stall(&|| NO_ROOM_TO_WAIT.into());
            }
            Ok(index == end)
        })
    }
}
