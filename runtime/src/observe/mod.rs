//! Recording what a PE does, for `LAMELLAE_STATS`, `LAMELLAE_TRACE` and `tracing`.
//!
//! With all three off there is no recorder, and a hook is one test of a pointer that never changes. No hook is on the
//! path of a single small put, get, atomic or send: each thread counts those by [`Flow`] in any case.

mod file;
mod report;
mod tally;
mod timeline;

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use file::TraceFile;
use lamellae_core::Pe;
use parking_lot::Mutex;
pub(crate) use report::{Report, Share};
use serde::{Deserialize, Serialize};
pub(crate) use tally::Tally;
use timeline::{Timeline, Track};

use crate::settings::Settings;

/// A copy to or from mapped memory is timed from this many bytes on.
pub(crate) const LARGE_COPY: usize = 4096;

/// A failing PE writes no more events than this, because the job has to end soon.
const LAST_EVENTS: usize = 20_000;

/// The kinds of traffic that are counted for each peer.
#[derive(Clone, Copy)]
pub(crate) enum Flow {
    Put,
    Get,
    Atomic,
    /// Active messages and their replies.
    Message,
    /// The messages of collectives.
    Collective,
}

/// Operations and bytes, by [`Flow`].
pub(crate) type Flows<T> = [[T; 2]; 5];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    Wait,
    Collective,
    /// Its amount is the messages that started.
    Handler,
    /// Its amount is bytes.
    Transfer,
}

/// Times are nanoseconds since 1970.
#[derive(Clone, Copy)]
struct Event {
    kind: Kind,
    name: &'static str,
    began: u64,
    nanos: u64,
    peer: Option<Pe>,
    amount: u64,
}

pub(crate) struct Observer(Option<Box<Recorder>>);

pub(crate) struct Recorder {
    me: Pe,
    /// When it was made, by the wall clock that PEs share and by one that never jumps.
    pub(crate) born: u64,
    clock: Instant,
    tally: Option<Mutex<Tally>>,
    timeline: Option<Mutex<Timeline>>,
    pub(crate) file: OnceLock<TraceFile>,
    is_written: AtomicBool,
}

/// Records an event when it is dropped, which must be on the thread that made it.
pub(crate) struct Span<'a>(&'a Recorder, Event);

impl Drop for Span<'_> {
    #[cold]
    fn drop(&mut self) {
        self.0.record(Track::Thread(std::thread::current().id()), self.1);
    }
}

impl Observer {
    pub(crate) fn new(me: Pe, pes: usize, settings: &Settings) -> Self {
        let is_heard = tracing::event_enabled!(target: "lamellae::collective", tracing::Level::TRACE);
        Self((settings.stats || settings.trace.is_some() || is_heard).then(|| {
            Box::new(Recorder {
                me,
                born: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
                clock: Instant::now(),
                tally: settings.stats.then(|| Mutex::new(Tally::new(pes))),
                timeline: settings.trace.as_ref().map(|_| Mutex::new(Timeline::new(me, pes))),
                file: OnceLock::new(),
                is_written: AtomicBool::new(false),
            })
        }))
    }

    #[inline(always)]
    pub(crate) fn recorder(&self) -> Option<&Recorder> {
        self.0.as_deref()
    }

    /// Times what this thread does until the result is dropped.
    #[inline(always)]
    pub(crate) fn span(&self, kind: Kind, name: &'static str, peer: Option<Pe>, amount: usize) -> Option<Span<'_>> {
        self.recorder().map(|recorder| recorder.span(kind, name, peer, amount))
    }

    /// Adds to the statistics, if they are kept.
    #[inline(always)]
    pub(crate) fn count(&self, add: impl FnOnce(&mut Tally)) {
        if let Some(recorder) = self.recorder() {
            recorder.count(add);
        }
    }
}

impl Recorder {
    #[cold]
    pub(crate) fn now(&self) -> u64 {
        self.born + self.age().as_nanos() as u64
    }

    pub(crate) fn age(&self) -> Duration {
        self.clock.elapsed()
    }

    #[cold]
    fn span(&self, kind: Kind, name: &'static str, peer: Option<Pe>, amount: usize) -> Span<'_> {
        Span(self, Event { kind, name, began: self.now(), nanos: 0, peer, amount: amount as u64 })
    }

    #[cold]
    #[inline(never)]
    fn count(&self, add: impl FnOnce(&mut Tally)) {
        if let Some(tally) = &self.tally {
            add(&mut tally.lock());
        }
    }

    /// Records an event that ends now.
    fn record(&self, track: Track, mut event: Event) {
        event.nanos = self.now() - event.began;
        self.count(|tally| tally.add(&event));
        if let Some(timeline) = &self.timeline {
            timeline.lock().add(track, event);
        }
    }

    /// Records a collective of `team`, which has `size` members, that ends now.
    #[cold]
    pub(crate) fn collective(&self, team: u64, size: usize, name: &'static str, began: u64) {
        let event = Event { kind: Kind::Collective, name, began, nanos: 0, peer: None, amount: size as u64 };
        self.record(Track::Team(team), event);
        let (pe, nanos) = (self.me, self.now() - began);
        tracing::trace!(target: "lamellae::collective", pe, call = name, team, size, nanos, "a collective has ended");
    }

    /// The statistics so far, if they are kept.
    pub(crate) fn tally(&self) -> Option<Tally> {
        self.tally.as_ref().map(|tally| tally.lock().clone())
    }

    /// Takes the timeline so far, for [`TraceFile::append`], and counts the events that it lacks. There is one only once.
    pub(crate) fn take_timeline(&self, failure: Option<&str>) -> Option<(String, u64)> {
        let (timeline, file) = self.timeline.as_ref().zip(self.file.get())?;
        let most = if failure.is_some() { LAST_EVENTS } else { usize::MAX };
        let failure = failure.map(|cause| (self.now(), cause));
        (!self.is_written.swap(true, Relaxed)).then(|| timeline.lock().to_json(file.origin, most, failure))
    }

    /// Adds this PE's last events to the file, if it can reach that, because no PE will collect them.
    #[cold]
    pub(crate) fn salvage(&self, cause: &str) {
        if let Some((file, (events, _))) = self.file.get().zip(self.take_timeline(Some(cause))) {
            // The job's failure is what gets reported.
            let _ = file.append(events.as_bytes());
        }
    }
}
