//! The layout of a *bundle*: a series of messages, each after an [`Envelope`].

use lamellae_core::Pe;

use crate::Error;
use crate::codec::{take, take_slice};
use crate::error::ThinResult;

/// A message's origin, its target, and its length with [`CONTROL`] set unless it is a frame.
pub(super) type Envelope = [u32; 3];

const CONTROL: usize = 1 << 31;

/// The three steps of a route. One from a PE to itself is taken like any other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Hop {
    /// From the origin to the gateway on its host.
    Gather,
    /// From there to the gateway on the target's host.
    Cross,
    /// From there to the target.
    Scatter,
}

/// What a bundle holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Cargo {
    /// Frames of active messages, and the control messages that ride with them. They are under flow control.
    Frames,
    /// Other services' control messages, which nothing may hold up.
    Control,
}

/// A message of this service. A bundle of frames takes its last hop on the bulk lane, and has no kind there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Bundle(Hop, Cargo),
    /// How many more bytes of frames the sender will take on this hop.
    Credit(Hop),
}

impl Kind {
    /// A kind travels as its place here.
    pub(super) const ALL: [Self; 7] = [
        Self::Bundle(Hop::Gather, Cargo::Frames),
        Self::Bundle(Hop::Cross, Cargo::Frames),
        Self::Bundle(Hop::Gather, Cargo::Control),
        Self::Bundle(Hop::Cross, Cargo::Control),
        Self::Bundle(Hop::Scatter, Cargo::Control),
        Self::Credit(Hop::Gather),
        Self::Credit(Hop::Cross),
    ];

    pub(super) fn number(self) -> Option<u8> {
        Self::ALL.iter().position(|&kind| kind == self).map(|place| place as u8)
    }
}

#[inline]
pub(super) fn envelope(origin: Pe, target: Pe, parts: [&[u8]; 2], is_control: bool) -> Envelope {
    let len = parts[0].len() + parts[1].len();
    [origin, target, if is_control { len | CONTROL } else { len }].map(|number| number as u32)
}

pub(super) struct Message<'a> {
    pub(super) origin: Pe,
    pub(super) target: Pe,
    pub(super) is_control: bool,
    /// Its envelope, and then its own bytes.
    pub(super) whole: &'a [u8],
}

impl<'a> Message<'a> {
    /// Takes one off the front of a bundle, in a job of `pes`.
    #[inline]
    pub(super) fn take(bundle: &mut &'a [u8], pes: usize) -> ThinResult<Self> {
        let [origin, target, len] = take::<Envelope>(&mut { *bundle })?.map(|number| number as usize);
        if origin.max(target) >= pes {
            return Err(Error::Decode(format!("a routed message is from PE {origin} for PE {target}, of {pes}")).into());
        }
        let whole = take_slice(bundle, size_of::<Envelope>() + (len & !CONTROL))?;
        Ok(Self { origin, target, is_control: len & CONTROL != 0, whole })
    }

    #[inline]
    pub(super) fn body(&self) -> &'a [u8] {
        &self.whole[size_of::<Envelope>()..]
    }
}
