//! What can go wrong.

use std::fmt;

/// The result of a Lamellae call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The job can go on after any of these except [`PeerFailed`](Self::PeerFailed),
/// [`Deadlock`](Self::Deadlock), [`Transport`](Self::Transport) and [`Closed`](Self::Closed).
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A PE number is too large for its team.
    #[error("there is no PE {pe} in a team of {size}; PEs count from 0")]
    #[non_exhaustive]
    InvalidPe {
        /// The number given.
        pe: usize,
        /// The size of the team.
        size: usize,
    },
    /// An index or range reaches outside a region or array.
    #[error(
        "{len} element(s) from index {start} do not fit in a region or array of {size}{}",
        call.map_or(String::new(), |(name, site)| format!(", in `{name}` (at {site})"))
    )]
    #[non_exhaustive]
    OutOfBounds {
        /// The first index.
        start: usize,
        /// How many elements the access spans.
        len: usize,
        /// The length of the region or array.
        size: usize,
        /// The name of the call, and where the program made it.
        call: Option<(&'static str, &'static std::panic::Location<'static>)>,
    },
    /// An argument makes no sense, such as a size that overflows or a cast that does not fit.
    #[error("{0}")]
    InvalidArgument(String),
    /// A one-sided region lives on another PE.
    #[error("the region is not local: it lives on PE {owner}; reach it with put and get")]
    #[non_exhaustive]
    NotLocal {
        /// Its owner's number in the world.
        owner: usize,
    },
    /// A cast or a change of mode found another handle to the same memory.
    #[error(
        "{}; drop it, call `quiesce`, and try again",
        pe.map_or("a handle to the memory has been sent, and is not back".into(), |pe| format!("PE {pe} has another handle to the memory, such as a clone or a part of it"))
    )]
    #[non_exhaustive]
    HandleShared {
        /// The number in the world of a PE that has one; `None` if it is in a message, or on a PE that it was sent to.
        pe: Option<usize>,
    },
    /// The heap could not grow.
    #[error("PE {pe} cannot get {requested} bytes of memory: {detail}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The number in the world of the PE that ran out.
        pe: usize,
        /// The size that was asked for.
        requested: usize,
        /// What ran out, how much there is, and the fix.
        detail: String,
    },
    /// A PE has no GPU driver or no such device, or the driver refused to set something up.
    #[error("PE {pe} cannot use a GPU: {detail}")]
    #[non_exhaustive]
    Gpu {
        /// Its number in the world.
        pe: usize,
        /// The cause and the fix.
        detail: String,
    },
    /// The PEs of a team did not make the same collective call.
    #[error("mismatched collectives: {first}, but {second}; every PE of a team must make the same calls in order")]
    #[non_exhaustive]
    Mismatch {
        /// What one PE did.
        first: String,
        /// What another did.
        second: String,
    },
    /// A handler or a spawned task panicked.
    #[error("{what} panicked on PE {pe}: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The number in the world of the PE that ran it.
        pe: usize,
        /// The handler or task.
        what: String,
        /// The panic's message.
        message: String,
    },
    /// A call would have waited in a place where waiting can deadlock.
    #[error("`{call}` cannot wait {place}")]
    #[non_exhaustive]
    WouldDeadlock {
        /// The call.
        call: &'static str,
        /// Where it was made, and the fix.
        place: &'static str,
    },
    /// Waits form a cycle, or nobody is left who could end one. The job has ended.
    #[error("deadlock; {report}")]
    #[non_exhaustive]
    Deadlock {
        /// Who waits for what, and who holds which lock, a line each.
        report: String,
    },
    /// Several threads of a PE made collective calls on one team at once. Until the team's next
    /// [`barrier`](crate::Team::barrier), all of its collectives fail with this.
    #[error(
        "PE {pe} called collectives of one team from several threads at once, so they would pair up at random; call them \
         from one thread, or give each thread a team of its own from `split`"
    )]
    #[non_exhaustive]
    ConcurrentCollectives {
        /// Its number in the world.
        pe: usize,
    },
    /// Sends that cannot wait have queued up to the limit. This message was not sent.
    #[error(
        "over {limit} bytes of messages are queued by handlers, or under a lock that is holding up a handler; await \
         replies between sends, release the lock, or raise LAMELLAE_BACKLOG_LIMIT"
    )]
    #[non_exhaustive]
    BacklogFull {
        /// The limit in bytes.
        limit: usize,
    },
    /// A PE's handlers that have suspended hold too much memory, and pausing their senders did not help.
    #[error(
        "the suspended handlers of PE {pe} hold over {limit} bytes; await messages before sending more, recurse less \
         deeply, release the lock that they wait for, or raise LAMELLAE_BACKLOG_LIMIT, of which they may take four times"
    )]
    #[non_exhaustive]
    TooManySuspended {
        /// The PE that has them.
        pe: usize,
        /// The limit in bytes.
        limit: usize,
    },
    /// Every explicit context is in use.
    #[error("all {limit} contexts are in use; drop one, or raise LAMELLAE_CONTEXT_LIMIT")]
    #[non_exhaustive]
    ContextsExhausted {
        /// The limit.
        limit: usize,
    },
    /// A value could not be serialized, so nothing was sent.
    #[error("cannot encode the message: {0}")]
    Encode(String),
    /// Bytes from a peer could not be deserialized, so nothing was run for them.
    #[error("refused a message: {0}")]
    Decode(String),
    /// A file cannot be read or written, is damaged, or has a bad line.
    #[error("{}{}: {cause}", path.display(), line.map_or(String::new(), |line| format!(":{line}")))]
    #[non_exhaustive]
    File {
        /// The file, as the program named it.
        path: Box<std::path::Path>,
        /// The number of the line, from 1, if one is to blame.
        line: Option<u64>,
        /// What is wrong.
        cause: String,
    },
    /// A setting has a bad value.
    #[error("{name} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    Setting {
        /// The environment variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it accepts.
        expected: String,
    },
    /// The job could not start.
    #[error("cannot start: {0}")]
    Startup(String),
    /// Another PE died or gave up.
    #[error("PE {pe} failed: {cause}")]
    #[non_exhaustive]
    PeerFailed {
        /// Its number in the world.
        pe: usize,
        /// What is known about why.
        cause: String,
    },
    /// The handle has outlived its job.
    #[error("the job has ended; use the world and its handles only inside `lamellae::run`")]
    Closed,
    /// The call was made in a forked child of a PE. The job goes on without it.
    #[error("a forked child is no part of the job; use Lamellae in the parent, and pass it what the child finds")]
    Forked,
    /// The transport or the launcher failed. One that the program has converted from the error of a GPU's own `Device`,
    /// `Stream` or `Kernel` has not ended the job.
    #[error(transparent)]
    Transport(lamellae_core::Error),
}

impl From<lamellae_core::Error> for Error {
    fn from(error: lamellae_core::Error) -> Self {
        match error {
            lamellae_core::Error::PeerFailed { pe, cause } => Self::PeerFailed { pe, cause },
            lamellae_core::Error::Closed => Self::Closed,
            other => Self::Transport(other),
        }
    }
}

/// An [`Error`] in one word, for the paths that every message takes. A result that holds it fits in registers, where a
/// full-sized one is copied through memory at each return.
#[derive(Debug, PartialEq)]
pub(crate) struct Thin(Box<Error>);

pub(crate) type ThinResult<T> = Result<T, Thin>;

impl From<Error> for Thin {
    #[cold]
    fn from(error: Error) -> Self {
        Self(Box::new(error))
    }
}

impl From<lamellae_core::Error> for Thin {
    #[cold]
    fn from(error: lamellae_core::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<Thin> for Error {
    #[cold]
    fn from(thin: Thin) -> Self {
        *thin.0
    }
}

/// `unwrap`, and a `main` that returns an error, print this form, so it has the cause and the fix too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        macro_rules! name {
            ($($variant:ident)*) => { match self { $(Self::$variant { .. } => stringify!($variant),)* } };
        }
        let name = name!(
            InvalidPe OutOfBounds InvalidArgument NotLocal HandleShared OutOfMemory Gpu Mismatch Panicked WouldDeadlock Deadlock
            ConcurrentCollectives BacklogFull TooManySuspended ContextsExhausted Encode Decode File Setting Startup PeerFailed
            Closed Forked Transport
        );
        write!(f, "{name}: {self}")
    }
}

/// A cast or a change of mode that failed, with the handle that it was given.
pub struct CastError<H> {
    pub(crate) handle: H,
    pub(crate) error: Error,
}

impl<H> CastError<H> {
    /// Why it failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The handle, unchanged.
    pub fn into_handle(self) -> H {
        self.handle
    }
}

impl<H> From<CastError<H>> for Error {
    fn from(failure: CastError<H>) -> Self {
        failure.error
    }
}

impl<H> fmt::Debug for CastError<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<H> fmt::Display for CastError<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<H> std::error::Error for CastError<H> {}
