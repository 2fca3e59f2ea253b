//! Counting the streams that wait for a signal.
//!
//! A stream that waits holds one of the driver's hardware queues. CUDA gives new work an idle queue if it has one, and
//! otherwise any, so the copy or signal that ends a wait could be queued behind it. The queues belong to the process, so
//! the count covers PEs that are threads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use parking_lot::Mutex;

use crate::device::BusId;
use crate::driver::Raw;
use crate::{Device, Stream};

static DEVICES: Mutex<BTreeMap<BusId, Use>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Use {
    engines: usize,
    /// How many waits each stream has. No count is zero.
    waits: BTreeMap<Raw, usize>,
}

fn with_use<T>(bus: &BusId, change: impl FnOnce(&mut Use) -> T) -> T {
    change(DEVICES.lock().entry(*bus).or_default())
}

/// Stands for an engine that uses a device.
pub(crate) struct Sharing(BusId);

impl Sharing {
    pub(crate) fn begin(device: &Device) -> Self {
        with_use(device.bus(), |it| it.engines += 1);
        Self(*device.bus())
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        with_use(&self.0, |it| it.engines -= 1);
    }
}

/// Stands for a stream's wait for a signal.
pub(crate) struct Waiting {
    bus: BusId,
    stream: Raw,
}

impl Waiting {
    /// Counts a wait on `stream`, unless that would leave no hardware queue free.
    ///
    /// Engines queue work in no agreed order, so they must not share a queue with each other's waits. If there are not
    /// two for each, one for its own stream and one for its caller's, none may wait.
    pub(crate) fn begin(stream: &Stream) -> Option<Self> {
        let (bus, queues, stream) = (*stream.device().bus(), stream.device().hardware_queues(), stream.as_raw() as Raw);
        with_use(&bus, |Use { engines, waits }| {
            if 2 * *engines > queues || !waits.contains_key(&stream) && waits.len() + 1 >= queues {
                return None;
            }
            *waits.entry(stream).or_default() += 1;
            Some(Self { bus, stream })
        })
    }

    /// Whether there is a wait on `device`, so that waiting for the whole device may never end.
    pub(crate) fn any(device: &Device) -> bool {
        with_use(device.bus(), |it| !it.waits.is_empty())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        with_use(&self.bus, |it| {
            if let Entry::Occupied(mut count) = it.waits.entry(self.stream) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        });
    }
}
