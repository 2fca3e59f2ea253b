//! Counting the streams that wait for a signal.
//!
//! A stream that waits holds one of the driver's hardware queues. If such streams held them all, the copy or signal that
//! ends a wait would be queued behind it. The queues belong to the process, so the count covers PEs that are threads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use parking_lot::Mutex;

use crate::device::BusId;
use crate::driver::Raw;
use crate::{Device, Stream};

/// For each device, how many waits each of its streams has. No count is zero.
static WAITS: Mutex<BTreeMap<BusId, BTreeMap<Raw, usize>>> = Mutex::new(BTreeMap::new());

/// Stands for a stream's wait for a signal.
pub(crate) struct Waiting {
    bus: BusId,
    stream: Raw,
}

impl Waiting {
    /// Counts a wait on `stream`, unless that would leave no hardware queue free.
    pub(crate) fn begin(stream: &Stream) -> Option<Self> {
        let (device, stream, mut all) = (stream.device(), stream.as_raw() as Raw, WAITS.lock());
        let streams = all.entry(*device.bus()).or_default();
        if !streams.contains_key(&stream) && streams.len() + 1 >= device.hardware_queues() {
            return None;
        }
        *streams.entry(stream).or_default() += 1;
        Some(Self { bus: *device.bus(), stream })
    }

    /// Whether there is a wait on `device`, so that waiting for the whole device may never end.
    pub(crate) fn any(device: &Device) -> bool {
        WAITS.lock().get(device.bus()).is_some_and(|streams| !streams.is_empty())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = WAITS.lock().entry(self.bus).or_default().entry(self.stream) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
