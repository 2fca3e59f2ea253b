//! The hooks of `gpu` in a build without that feature. They compile to nothing.

use std::time::Duration;

use lamellae_core::{Completion, Pe};

use crate::objects::Value;
use crate::runtime::Runtime;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Gpu {}

impl Gpu {
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        false
    }

    #[inline(always)]
    pub(crate) fn is_busy(&self) -> bool {
        false
    }

    #[inline(always)]
    pub(crate) fn poll(&self, _: &Runtime) -> Result<bool> {
        Ok(false)
    }

    #[inline(always)]
    pub(crate) fn longest_sleep(&self) -> Duration {
        Duration::MAX
    }

    #[inline(always)]
    pub(crate) fn flush(&self) {}

    pub(crate) fn quiet(&self, _: Option<u64>, _: &Completion) -> Result<()> {
        Ok(())
    }

    pub(crate) fn receive(&self, _: &Runtime, _: Pe, _: &[u8]) -> Result<()> {
        Err(Error::Decode("it is for a GPU, and this build has no `gpu` feature".into()))
    }

    pub(crate) fn is_device_memory(&self, _: &Value) -> bool {
        false
    }

    pub(crate) fn abandon(&self) {}

    pub(crate) fn log_use(&self, _: &Runtime) {}
}
