//! The descriptor that announces a provider's work, and how far it can be trusted.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use lamellae_core::{Error, Result};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

pub(crate) enum Wakeup {
    /// The descriptor is readable exactly when there is work.
    Exact(OwnedFd),
    /// The descriptor stays readable after the first completion, as that of `net` does. Watching it for edges still
    /// shows new traffic, but not work left over from earlier traffic.
    Sticky { descriptor: OwnedFd, edges: OwnedFd },
    /// The provider has no descriptor.
    Missing,
}

impl Wakeup {
    pub(crate) fn new(descriptor: Option<OwnedFd>, sticky: bool) -> Result<Self> {
        match descriptor {
            Some(descriptor) if sticky => {
                let edges = watch(&descriptor, epoll::EventFlags::ET).map_err(|errno| Error::os("epoll", errno))?;
                Ok(Self::Sticky { descriptor, edges })
            }
            Some(descriptor) => Ok(Self::Exact(descriptor)),
            None => Ok(Self::Missing),
        }
    }

    /// If not, sleeps have to be short.
    pub(crate) fn is_exact(&self) -> bool {
        matches!(self, Self::Exact(_))
    }

    /// What a thread sleeps on.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Exact(descriptor) | Self::Sticky { edges: descriptor, .. } => Some(descriptor.as_fd()),
            Self::Missing => None,
        }
    }

    /// A new epoll set that stands in for [`descriptor`](Self::descriptor). It watches the provider directly, because
    /// the kernel limits how deeply sets nest.
    pub(crate) fn epoll(&self) -> Result<OwnedFd, Errno> {
        match self {
            Self::Exact(descriptor) => watch(descriptor, epoll::EventFlags::empty()),
            Self::Sticky { descriptor, .. } => watch(descriptor, epoll::EventFlags::ET),
            Self::Missing => epoll::create(epoll::CreateFlags::CLOEXEC),
        }
    }

    /// Forgets the edges that `set`, or else the [descriptor](Self::descriptor), has seen. Returns whether there were any.
    pub(crate) fn clear(&self, set: Option<&OwnedFd>) -> bool {
        matches!(self, Self::Sticky { edges, .. } if provider_is_ready(set.unwrap_or(edges)))
    }
}

/// Whether the provider's descriptor makes this [epoll set](Wakeup::epoll) readable.
pub(crate) fn provider_is_ready(set: &OwnedFd) -> bool {
    let mut events = [MaybeUninit::uninit(); 3];
    epoll::wait(set, &mut events, Some(&Timespec::default()))
        .is_ok_and(|(events, _)| events.iter().any(|event| event.data.u64() == PROVIDER))
}

/// Marks the provider's descriptor in an epoll set.
const PROVIDER: u64 = 1;

fn watch(descriptor: &OwnedFd, flags: epoll::EventFlags) -> Result<OwnedFd, Errno> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&set, descriptor, epoll::EventData::new_u64(PROVIDER), epoll::EventFlags::IN | flags)?;
    Ok(set)
}
