//! The GPU's service in a build without that feature. It compiles to nothing.

use std::sync::Arc;

use lamellae_core::{Completion, Pe};

use crate::base::{Base, Channel, Service, Stream};
use crate::{Error, Result};

pub(crate) struct Gpu;

impl Gpu {
    pub(crate) fn new(_: &Arc<Base>, _: Channel) -> Arc<Self> {
        Arc::new(Self)
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        false
    }

    #[inline(always)]
    pub(crate) fn flush(&self) {}

    #[inline(always)]
    pub(crate) fn start_quiet_off_streams(&self, _: &Stream, _: &Completion) -> Result<()> {
        Ok(())
    }

    pub(crate) fn log_use(&self) {}
}

impl Service for Gpu {
    fn receive(&self, _: Pe, _: u8, _: &[u8]) -> Result<()> {
        Err(Error::Decode("it is for a GPU, and this build has no `gpu` feature".into()))
    }
}
