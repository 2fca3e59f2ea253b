//! A byte payload that travels at the speed of a copy.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A buffer for large message payloads. Serde walks a `Vec<u8>` byte by byte; this is encoded with at most one copy and
/// decoded with one. Cloning it copies nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bytes(Arc<Vec<u8>>);

thread_local! {
    static ENCODING: Cell<*const Bytes> = const { Cell::new(std::ptr::null()) };
}

impl Bytes {
    /// The buffer itself, which is copied only if it has been cloned.
    pub fn into_vec(self) -> Vec<u8> {
        Arc::unwrap_or_clone(self.0)
    }

    /// The buffer that this thread is encoding, if `bytes` is all of it.
    pub(crate) fn being_encoded(bytes: &[u8]) -> Option<Self> {
        // SAFETY: the pointer is null, or to a buffer that a call further up this stack has borrowed.
        unsafe { ENCODING.get().as_ref() }.filter(|own| std::ptr::eq(&own[..], bytes)).cloned()
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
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
            type Value = Vec<u8>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
                Ok(bytes.to_vec())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<Vec<u8>, A::Error> {
                std::iter::from_fn(|| bytes.next_element().transpose()).collect()
            }
        }

        deserializer.deserialize_bytes(Copier).map(Self::from)
    }
}
