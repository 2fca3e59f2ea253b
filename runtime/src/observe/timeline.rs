//! One PE's latest events, and their form in Chrome's trace format.

use std::collections::{HashMap, VecDeque};
use std::fmt::{self, Display, Write};
use std::thread::ThreadId;

use lamellae_core::Pe;

use super::{Event, Kind};

/// The PEs share this many events, which make a file that a browser can still open.
const JOB_EVENTS: usize = 1 << 21;

/// The most tracks of one PE.
const TRACKS: usize = 1000;

/// Events on one track never overlap without nesting. A background collective moves between threads, but a team runs
/// one at a time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Track {
    Thread(ThreadId),
    Team(u64),
}

pub(super) struct Timeline {
    me: Pe,
    pes: usize,
    capacity: usize,
    /// Each with the number of its track.
    events: VecDeque<(usize, Event)>,
    dropped: u64,
    numbers: HashMap<Track, usize>,
    names: Vec<String>,
}

impl Timeline {
    pub(super) fn new(me: Pe, pes: usize) -> Self {
        let (events, dropped, numbers, names) = Default::default();
        Self { me, pes, capacity: (JOB_EVENTS / pes).clamp(1 << 9, 1 << 17), events, dropped, numbers, names }
    }

    /// Call it on the event's thread.
    pub(super) fn add(&mut self, track: Track, event: Event) {
        let Some(number) = self.numbers.get(&track).copied().or_else(|| self.open(track)) else {
            return self.dropped += 1;
        };
        if self.events.len() == self.capacity {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.events.push_back((number, event));
    }

    fn open(&mut self, track: Track) -> Option<usize> {
        let number = Some(self.names.len()).filter(|&number| number < TRACKS)?;
        self.numbers.insert(track, number);
        self.names.push(match track {
            Track::Thread(_) => std::thread::current().name().unwrap_or("thread").into(),
            Track::Team(0) => "collectives of the world".into(),
            Track::Team(id) => format!("collectives of team {id:x}"),
        });
        Some(number)
    }

    /// The last `most` events, each after a comma, and how many others there were. A `failure` has a time and a cause.
    pub(super) fn to_json(&self, origin: u64, most: usize, failure: Option<(u64, &str)>) -> (String, u64) {
        // Perfetto takes process 0 for the kernel's, and wants no two processes or threads to share a number.
        let (me, pid, first_tid) = (self.me, self.me + 1, self.pes + 1 + self.me * TRACKS);
        let mut json = String::new();
        let mut add = |phase: char, name: &str, tid: usize, rest: fmt::Arguments<'_>| {
            let _ =
                write!(json, ",\n{{\"ph\":\"{phase}\",\"name\":{},\"pid\":{pid},\"tid\":{tid},{rest}}}", Text(name));
        };
        let time = |nanos: u64| Micros(nanos.saturating_sub(origin));
        add('M', "process_name", pid, format_args!(r#""args":{{"name":"PE {me}"}}"#));
        add('M', "process_sort_index", pid, format_args!(r#""args":{{"sort_index":{me}}}"#));
        for (number, name) in self.names.iter().enumerate() {
            add('M', "thread_name", first_tid + number, format_args!(r#""args":{{"name":{}}}"#, Text(name)));
        }
        let skipped = self.events.len().saturating_sub(most);
        for (number, event) in self.events.range(skipped..) {
            let (category, unit) = match event.kind {
                Kind::Wait => ("wait", None),
                Kind::Collective => ("collective", Some("members")),
                Kind::Handler => ("handler", Some("messages")),
                Kind::Transfer => ("transfer", Some("bytes")),
            };
            let arguments = fmt::from_fn(|f| {
                unit.map_or(Ok(()), |unit| write!(f, r#""{unit}":{}"#, event.amount))?;
                event.peer.map_or(Ok(()), |peer| write!(f, r#","peer":{peer}"#))
            });
            let (ts, dur) = (time(event.began), Micros(event.nanos));
            let rest = format_args!(r#""cat":"{category}","ts":{ts},"dur":{dur},"args":{{{arguments}}}"#);
            add('X', event.name, first_tid + number, rest);
        }
        let dropped = self.dropped + skipped as u64;
        let lack = format!("{dropped} events were dropped");
        let first = self.events.get(skipped).map_or(origin, |(_, event)| event.began + event.nanos);
        let notes = [(dropped > 0).then_some((first, &*lack)), failure].into_iter().zip(["dropped", "failure"]);
        for ((at, text), category) in notes.filter_map(|(note, category)| Some((note?, category))) {
            add('i', text, pid, format_args!(r#""cat":"{category}","s":"p","ts":{}"#, time(at)));
        }
        (json, dropped)
    }
}

/// Nanoseconds, written as microseconds.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// A JSON string.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        let mut rest = self.0;
        while let Some(at) = rest.bytes().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
            write!(f, "{}\\u{:04x}", &rest[..at], rest.as_bytes()[at])?;
            rest = &rest[at + 1..];
        }
        write!(f, "{rest}\"")
    }
}
