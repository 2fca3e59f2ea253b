//! What can go wrong in a transport.

use std::io;

use crate::Pe;

/// The result of a transport call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A transport or bootstrap failure. "Try again" is not an error: the `try_` calls say so in their return value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Memory could not be reserved or registered. The transport stays usable.
    #[error("cannot get {requested} bytes of memory: {detail}")]
    OutOfMemory {
        /// The size that was asked for.
        requested: usize,
        /// What ran out, how much there is, and the fix.
        detail: String,
    },
    /// Another PE died or gave up. Every later call that waits fails too.
    #[error("PE {pe} failed: {cause}")]
    PeerFailed {
        /// The PE that failed.
        pe: Pe,
        /// What is known about why.
        cause: String,
    },
    /// The transport has been shut down.
    #[error("the transport is shut down")]
    Closed,
    /// The PE does not exist, or this transport has no path to it.
    #[error("this transport cannot reach PE {0}")]
    Unreachable(Pe),
    /// A message is longer than [`Caps::max_message`](crate::Caps::max_message).
    #[error("a message of {len} bytes is over the transport's limit of {limit}; split it, or use a put")]
    MessageTooLarge {
        /// The message's length.
        len: usize,
        /// The longest message allowed.
        limit: usize,
    },
    /// The transport's capabilities do not cover the call.
    #[error("not supported by this transport: {0}")]
    Unsupported(String),
    /// Bytes from a peer make no sense.
    #[error("refused corrupt data: {0}")]
    Corrupt(String),
    /// The launcher could not be reached, or refused a request.
    #[error("cannot talk to the launcher: {0}")]
    Bootstrap(String),
    /// A system call failed.
    #[error("{call} failed: {}{}", io::Error::from_raw_os_error(*errno), remedy(*errno))]
    Os {
        /// What was being attempted.
        call: &'static str,
        /// The operating system's error number.
        errno: i32,
    },
    /// The library under the transport reported a failure.
    #[error("{backend}: {message}{}", remedy_in(message))]
    Backend {
        /// The transport's name.
        backend: &'static str,
        /// The cause and, where known, the fix.
        message: String,
    },
}

impl Error {
    /// Wraps the failure of a system call.
    pub fn os(call: &'static str, error: impl Into<io::Error>) -> Self {
        Self::Os { call, errno: error.into().raw_os_error().unwrap_or(libc::EIO) }
    }
}

/// Libraries tend to give the system's reason only as text.
fn remedy_in(message: &str) -> String {
    if message.contains("Too many open files") && !message.contains("ulimit") {
        remedy(libc::EMFILE)
    } else {
        String::new()
    }
}

fn remedy(errno: i32) -> String {
    let limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the call to write.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit.rlim_cur
    };
    match errno {
        libc::EMFILE => format!("; the limit is {} open files: raise it with `ulimit -n`", limit(libc::RLIMIT_NOFILE)),
        libc::ENOMEM => "; free some memory, or raise `ulimit -v`".into(),
        _ => String::new(),
    }
}
