//! A byte payload that travels at the speed of a copy.

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A buffer for large message payloads. It is encoded with at most one copy and decoded with at most one, and unlike a
/// `Vec<u8>` it can cross a network with neither. Cloning it copies nothing.
#[derive(Clone, Default)]
pub struct Bytes {
    buffer: Arc<Vec<u8>>,
    /// At least half of the buffer.
    range: Range<usize>,
}

thread_local! {
    static ENCODING: Cell<*const Bytes> = const { Cell::new(std::ptr::null()) };
    static SHARED: Cell<Option<Arc<Vec<u8>>>> = const { Cell::new(None) };
}

/// Replaces the frame that this thread is sharing. A thread that is ending shares none.
fn swap_shared(frame: Option<Arc<Vec<u8>>>) -> Option<Arc<Vec<u8>>> {
    SHARED.try_with(|shared| shared.replace(frame)).ok()?
}

impl Bytes {
    /// The buffer itself. It is copied if it has been cloned, or still lies in the message that a network brought it in.
    pub fn into_vec(self) -> Vec<u8> {
        if self.range.len() == self.buffer.len() { Arc::unwrap_or_clone(self.buffer) } else { self.to_vec() }
    }

    /// Passes `frame` to `read`. A payload that is decoded from most of it meanwhile keeps it, instead of a copy.
    pub(crate) fn sharing<R>(frame: Vec<u8>, read: impl FnOnce(&[u8]) -> R) -> R {
        struct Sharing;
        impl Drop for Sharing {
            fn drop(&mut self) {
                swap_shared(None);
            }
        }

        let (frame, _sharing) = (Arc::new(frame), Sharing);
        swap_shared(Some(frame.clone()));
        read(&frame)
    }

    /// `bytes` in place, if they are most of the frame that this thread is sharing.
    fn share(bytes: &[u8]) -> Option<Self> {
        let buffer = swap_shared(None)?;
        let start = bytes.as_ptr().addr().wrapping_sub(buffer.as_ptr().addr());
        let is_most = (buffer.len() / 2..=buffer.len().saturating_sub(start)).contains(&bytes.len());
        if !is_most || bytes.is_empty() {
            swap_shared(Some(buffer));
            return None;
        }
        Some(Self { buffer, range: start..start + bytes.len() })
    }

    /// The buffer that this thread is encoding, if `bytes` is all of it.
    pub(crate) fn being_encoded(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the pointer is null, or to a buffer that a call further up this stack has borrowed.
        unsafe { ENCODING.get().as_ref() }.filter(|own| std::ptr::eq(&own[..], bytes)).cloned()
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), buffer: Arc::new(bytes) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bytes").field(&&self[..]).finish()
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl Eq for Bytes {}

impl Hash for Bytes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self[..].hash(state);
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Encoding;
        impl Drop for Encoding {
            #[inline]
            fn drop(&mut self) {
                ENCODING.set(std::ptr::null());
            }
        }

        let _encoding = Encoding;
        ENCODING.set(self);
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Copier;

        impl<'de> Visitor<'de> for Copier {
            type Value = Bytes;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Bytes, E> {
                Ok(Bytes::share(bytes).unwrap_or_else(|| bytes.to_vec().into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<Bytes, A::Error> {
                std::iter::from_fn(|| bytes.next_element().transpose()).collect::<Result<Vec<_>, _>>().map(Bytes::from)
            }
        }

        deserializer.deserialize_bytes(Copier)
    }
}

#[cfg(test)]
mod tests {
    use serde::de::value::{self, BytesDeserializer};

    use super::*;

    #[test]
    fn only_a_payload_that_is_most_of_a_shared_frame_keeps_it() {
        let decode = |bytes: &[u8]| Bytes::deserialize(BytesDeserializer::<value::Error>::new(bytes)).unwrap();
        let frame = Vec::from_iter((0..1000).map(|at| at as u8));
        let (elsewhere, place, ranges) = (frame.clone(), frame.as_ptr_range(), [0..10, 10..990, 990..990]);
        let decoded =
            Bytes::sharing(frame, |frame| [&elsewhere, frame].map(|it| ranges.clone().map(|range| decode(&it[range]))));
        let sent = ranges.map(|range| Bytes::from(elsewhere[range].to_vec()));
        assert_eq!(decoded, [sent.clone(), sent.clone()]);
        let kept = decoded.each_ref().map(|all| all.each_ref().map(|bytes| place.contains(&bytes.as_ptr())));
        assert_eq!(kept, [[false; 3], [false, true, false]]);
        let [_, [_, shared, _]] = decoded;
        assert_eq!((Arc::strong_count(&shared.buffer), shared.into_vec()), (1, sent[1].to_vec()));
    }
}
