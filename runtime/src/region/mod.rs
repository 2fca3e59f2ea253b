//! Memory regions, and the one-sided operations on them.

mod allocate;
mod atomic;
mod block;
mod handles;
mod local;
mod lock;
mod part;
#[cfg(feature = "raw")]
mod raw;

pub(crate) use allocate::layout;
pub use atomic::{AtomicElement, AtomicInteger, Signal};
pub(crate) use block::sub_range;
pub use handles::{OneSidedRegion, SharedRegion};
pub use local::Local;
pub(crate) use lock::Access;
pub use lock::{DistributedLock, DistributedLockGuard};
pub use part::Part;
