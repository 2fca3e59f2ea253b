//! Streams, events, and work that is done as late as possible.

use std::collections::{BTreeMap, VecDeque};

use crate::memory::Spaces;
use crate::{BLOCKED, INVALID_HANDLE, NOT_FOUND, NOT_READY, Outcome, require, violation};

/// The kernels of the tests and examples. Each takes a target, a source and a count.
/// `spin` holds up its stream until the word at its source is the count.
const KERNELS: [&str; 3] = ["add_one", "diffuse", "spin"];

pub(crate) enum Work {
    Copy { target: u64, source: u64, len: u64 },
    Fill { target: u64, byte: u8, len: u64 },
    Kernel { function: u64, threads: u64, arguments: [u64; 3] },
}

#[derive(Default)]
struct Stream {
    device: i32,
    done: u64,
    waiting: VecDeque<Work>,
}

#[derive(Default)]
struct Event {
    device: i32,
    /// A stream, and how much work came before the event.
    mark: Option<(u64, u64)>,
    queries: u32,
}

#[derive(Default)]
pub(crate) struct Queues {
    last: u64,
    streams: BTreeMap<u64, Stream>,
    events: BTreeMap<u64, Event>,
    modules: BTreeMap<u64, String>,
}

impl Queues {
    pub(crate) fn create_stream(&mut self, device: i32) -> u64 {
        self.last += 1;
        self.streams.insert(self.last, Stream { device, ..Stream::default() });
        self.last
    }

    pub(crate) fn destroy_stream(&mut self, memory: &Spaces, stream: u64) -> Outcome {
        self.run(memory, stream, u64::MAX).map(|()| drop(self.streams.remove(&stream)))
    }

    pub(crate) fn push(&mut self, device: i32, stream: u64, work: Work) -> Outcome {
        let stream = self.streams.get_mut(&stream).filter(|stream| stream.device == device).ok_or(INVALID_HANDLE)?;
        stream.waiting.push_back(work);
        Ok(())
    }

    /// Does a stream's work until `until` items are done.
    pub(crate) fn run(&mut self, memory: &Spaces, stream: u64, until: u64) -> Outcome {
        let stream = self.streams.get_mut(&stream).ok_or(INVALID_HANDLE)?;
        while let Some(work) = stream.waiting.pop_front_if(|work| stream.done < until && !work.is_spinning(memory)) {
            work.run(memory).unwrap_or_else(|_| violation("queued work reaches outside its allocation"));
            stream.done += 1;
        }
        require(stream.done >= until || stream.waiting.is_empty(), BLOCKED)
    }

    pub(crate) fn run_device(&mut self, memory: &Spaces, device: i32) -> Outcome {
        let streams: Vec<_> = self.streams.iter().filter(|(_, stream)| stream.device == device).map(|s| *s.0).collect();
        streams.into_iter().map(|stream| self.run(memory, stream, u64::MAX)).fold(Ok(()), Result::and)
    }

    pub(crate) fn waiting(&self) -> u64 {
        self.streams.values().map(|stream| stream.waiting.len() as u64).sum()
    }

    pub(crate) fn create_event(&mut self, device: i32) -> u64 {
        self.last += 1;
        self.events.insert(self.last, Event { device, ..Event::default() });
        self.last
    }

    pub(crate) fn destroy_event(&mut self, event: u64) -> Outcome {
        self.events.remove(&event).map(drop).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn record(&mut self, event: u64, stream: u64) -> Outcome {
        let (event, queue) = self.events.get_mut(&event).zip(self.streams.get(&stream)).ok_or(INVALID_HANDLE)?;
        require(event.device == queue.device, INVALID_HANDLE)?;
        (event.mark, event.queries) = (Some((stream, queue.done + queue.waiting.len() as u64)), 0);
        Ok(())
    }

    /// As in the real drivers, an event that was never recorded counts as done.
    pub(crate) fn query(&mut self, memory: &Spaces, event: u64) -> Outcome {
        let event = self.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        let is_ahead = |(stream, place): &(u64, u64)| self.streams.get(stream).is_some_and(|queue| queue.done < *place);
        let Some((stream, place)) = event.mark.filter(is_ahead) else { return Ok(()) };
        event.queries += 1;
        require(event.queries >= 3, NOT_READY)?;
        self.run(memory, stream, place).map_err(|code| if code == BLOCKED { NOT_READY } else { code })
    }

    pub(crate) fn load(&mut self, image: String) -> u64 {
        self.last += 1;
        self.modules.insert(self.last, image);
        self.last
    }

    pub(crate) fn unload(&mut self, module: u64) -> Outcome {
        self.modules.remove(&module).map(drop).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn function(&self, module: u64, name: &str) -> Outcome<u64> {
        require(self.modules.get(&module).ok_or(INVALID_HANDLE)?.contains(name), NOT_FOUND)?;
        KERNELS.iter().position(|known| *known == name).map(|index| index as u64 + 1).ok_or(NOT_FOUND)
    }
}

impl Work {
    fn is_spinning(&self, memory: &Spaces) -> bool {
        let &Self::Kernel { function, arguments: [_, source, count], .. } = self else { return false };
        // SAFETY: `find` checks the word, which is as aligned as its allocation.
        let differs = |word: *mut u8| unsafe { word.cast::<u64>().read_volatile() } != count;
        KERNELS[function as usize - 1] == "spin" && memory.find(source, 8).is_ok_and(differs)
    }

    fn run(self, memory: &Spaces) -> Outcome {
        // SAFETY: `find` checks each range, and a kernel's elements are as aligned as its allocation.
        unsafe {
            match self {
                Self::Copy { target, source, len } => {
                    if target.abs_diff(source) < len {
                        violation("the ranges of a copy overlap");
                    }
                    memory.find(target, len)?.copy_from(memory.find(source, len)?, len as usize);
                }
                Self::Fill { target, byte, len } => memory.find(target, len)?.write_bytes(byte, len as usize),
                Self::Kernel { function, .. } if KERNELS[function as usize - 1] == "spin" => {}
                Self::Kernel { function, threads, arguments: [target, source, count] } => {
                    let word = |base: u64, index: u64| memory.find(base + 8 * index, 8).map(<*mut u8>::cast::<u64>);
                    let cell = |index| word(source, index).map(|cell| f64::from_bits(*cell));
                    for index in 0..count.min(threads) {
                        if KERNELS[function as usize - 1] == "add_one" {
                            *word(target, index)? = *word(source, index)? + 1;
                        } else {
                            let (left, middle, right) = (cell(index)?, cell(index + 1)?, cell(index + 2)?);
                            *word(target, index + 1)? = (((left + right) + (middle + middle)) * 0.25).to_bits();
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
