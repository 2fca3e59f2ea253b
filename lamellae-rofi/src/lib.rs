//! The ROFI transport of Lamellae: puts, gets, atomics and messages over ROFI's remote memory access.
//!
//! [`Rofi`] implements the traits of [`lamellae_core`], so [`Blocking`](lamellae_core::Blocking) or a runtime can drive
//! it. ROFI keeps global state and talks to the launcher by itself. So a process can open one transport of several PEs,
//! only under a PMI-1 launcher, and only on libfabric's TCP providers.
//!
//! ```
//! use lamellae_core::{Blocking, CommShutdown, Lane, bootstrap::Threads};
//! use lamellae_rofi::{Options, Rofi};
//!
//! // Under a launcher, pass `bootstrap::Pmi` instead.
//! let rofi = Rofi::open(&Threads::group(1)[0], &Options::default())?;
//! let link = Blocking::new(&rofi)?;
//! link.send(0, Lane::Control, b"hello")?;
//! assert_eq!(link.receive(Lane::Control)?, (0, b"hello".to_vec()));
//! rofi.shutdown()?;
//! # Ok::<(), lamellae_core::Error>(())
//! ```

mod arena;
mod calls;
mod choose;
mod context;
mod engine;
mod errors;
mod open;
mod rings;
mod sockets;
mod transport;
mod wire;

pub use choose::{Provider, providers};
pub use open::Options;
pub use transport::Rofi;

const NAME: &str = "rofi";

fn failure(message: impl Into<String>) -> lamellae_core::Error {
    lamellae_core::Error::Backend { backend: NAME, message: message.into() }
}
