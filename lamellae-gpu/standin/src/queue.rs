//! Streams, events, and work that is done as late as possible.

use std::collections::{BTreeMap, VecDeque};

use crate::memory::Spaces;
use crate::work::{KERNELS, Work};
use crate::{BLOCKED, INVALID_HANDLE, NOT_FOUND, NOT_READY, Outcome, require, violation};

/// How many hardware queues HIP has for each priority.
const SHARED_QUEUES: usize = 4;

/// A hardware queue.
#[derive(Default)]
struct Queue {
    device: i32,
    done: u64,
    queries: u32,
    waiting: VecDeque<Work>,
}

#[derive(Clone, Copy)]
struct Stream {
    queue: usize,
    /// For a CUDA stream, the queue that it takes when one is free.
    home: Option<usize>,
    /// How much of the queue's work is done when this stream's is.
    end: u64,
}

#[derive(Default)]
struct Event {
    device: i32,
    /// A stream, and its state when the event was recorded.
    mark: Option<(u64, Stream)>,
    queries: u32,
}

#[derive(Default)]
pub(crate) struct Queues {
    /// How many hardware queues CUDA has for all priorities.
    pub(crate) connections: usize,
    last: u64,
    queues: Vec<Queue>,
    /// For each device and priority, HIP's queues, with the next to be shared first.
    shared: BTreeMap<(i32, i32), VecDeque<usize>>,
    streams: BTreeMap<u64, Stream>,
    events: BTreeMap<u64, Event>,
    modules: BTreeMap<u64, String>,
}

impl Queues {
    /// A stream with a `shared_priority` takes its turn among the queues of that priority.
    pub(crate) fn create_stream(&mut self, device: i32, shared_priority: Option<i32>) -> u64 {
        let mut pool = shared_priority.map(|priority| self.shared.entry((device, priority)).or_default());
        let reused = pool.as_mut().filter(|pool| pool.len() == SHARED_QUEUES).and_then(|pool| pool.pop_front());
        let queue = reused.unwrap_or_else(|| {
            self.queues.push(Queue { device, ..Queue::default() });
            self.queues.len() - 1
        });
        pool.into_iter().for_each(|pool| pool.push_back(queue));
        self.last += 1;
        self.streams.insert(self.last, Stream { queue, home: shared_priority.is_none().then_some(queue), end: 0 });
        self.last
    }

    fn stream(&self, stream: u64) -> Outcome<Stream> {
        self.streams.get(&stream).copied().ok_or(INVALID_HANDLE)
    }

    pub(crate) fn destroy_stream(&mut self, memory: &Spaces, stream: u64, waits: bool) -> Outcome {
        if waits {
            self.run(memory, self.stream(stream)?.queue, u64::MAX)?;
        }
        self.streams.remove(&stream).map(drop).ok_or(INVALID_HANDLE)
    }

    /// An idle CUDA stream goes behind another's wait if waits hold every connection. The real driver may also do that
    /// while other work holds some of them.
    pub(crate) fn push(&mut self, memory: &Spaces, device: i32, stream: u64, work: Work) -> Outcome {
        let stream = self.streams.get_mut(&stream).ok_or(INVALID_HANDLE)?;
        if let Some(home) = stream.home.filter(|_| self.queues[stream.queue].done >= stream.end) {
            let is_held = |queue: &Queue| {
                let waits = |work: &Work| matches!(work, Work::Wait { .. }) && work.is_spinning(memory);
                queue.device == device && queue.waiting.iter().any(waits)
            };
            let mut held = (0..self.queues.len()).filter(|&queue| is_held(&self.queues[queue]));
            stream.queue = held.nth(self.connections - 1).unwrap_or(home);
        }
        let queue = &mut self.queues[stream.queue];
        require(queue.device == device, INVALID_HANDLE)?;
        queue.waiting.push_back(work);
        stream.end = queue.done + queue.waiting.len() as u64;
        Ok(())
    }

    /// Does a queue's work until `until` items are done.
    fn run(&mut self, memory: &Spaces, queue: usize, until: u64) -> Outcome {
        let queue = &mut self.queues[queue];
        while let Some(work) = queue.waiting.pop_front_if(|work| queue.done < until && !work.is_spinning(memory)) {
            work.run(memory).unwrap_or_else(|_| violation("queued work reaches outside its allocation"));
            queue.done += 1;
        }
        require(queue.done >= until || queue.waiting.is_empty(), BLOCKED)
    }

    pub(crate) fn run_stream(&mut self, memory: &Spaces, stream: u64) -> Outcome {
        self.stream(stream).and_then(|Stream { queue, end, .. }| self.run(memory, queue, end))
    }

    pub(crate) fn query_stream(&mut self, memory: &Spaces, stream: u64) -> Outcome {
        let Stream { queue, end, .. } = self.stream(stream)?;
        self.queues[queue].queries += 1;
        let until = if self.queues[queue].queries.is_multiple_of(3) { end } else { 0 };
        self.run(memory, queue, until).or_else(|code| require(code == BLOCKED, code))?;
        require(self.queues[queue].done >= end, NOT_READY)
    }

    pub(crate) fn run_device(&mut self, memory: &Spaces, device: i32) -> Outcome {
        let queues: Vec<_> = (0..self.queues.len()).filter(|&queue| self.queues[queue].device == device).collect();
        queues.into_iter().map(|queue| self.run(memory, queue, u64::MAX)).fold(Ok(()), Result::and)
    }

    pub(crate) fn waiting(&self) -> u64 {
        self.queues.iter().map(|queue| queue.waiting.len() as u64).sum()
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
        let (state, event) = (self.stream(stream)?, self.events.get_mut(&event).ok_or(INVALID_HANDLE)?);
        require(event.device == self.queues[state.queue].device, INVALID_HANDLE)?;
        (event.mark, event.queries) = (Some((stream, state)), 0);
        Ok(())
    }

    /// The stream on which an event was last recorded, or zero.
    pub(crate) fn stream_of(&self, event: u64) -> u64 {
        self.events.get(&event).and_then(|event| event.mark).map_or(0, |(stream, _)| stream)
    }

    /// As in the real drivers, an event that was never recorded counts as done.
    pub(crate) fn query(&mut self, memory: &Spaces, event: u64) -> Outcome {
        let event = self.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        let is_ahead = |(_, state): &(u64, Stream)| self.queues[state.queue].done < state.end;
        let Some((_, Stream { queue, end, .. })) = event.mark.filter(is_ahead) else { return Ok(()) };
        event.queries += 1;
        require(event.queries >= 3, NOT_READY)?;
        self.run(memory, queue, end).map_err(|code| if code == BLOCKED { NOT_READY } else { code })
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
