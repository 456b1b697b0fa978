//! A math library that is open on a device.

use std::fmt;
use std::sync::Arc;

use crate::plugin::RawLibrary;
use crate::{Device, Kind, Result};

/// Makes plans for one kind of op on one device.
#[derive(Clone)]
pub struct Library {
    pub(crate) raw: Arc<RawLibrary>,
    pub(crate) device: Device,
}

impl Library {
    /// What it provides.
    pub fn kind(&self) -> &Kind {
        &self.raw.factory.kind
    }

    /// The provider's name.
    pub fn provider(&self) -> &str {
        &self.raw.factory.provider
    }
}

impl Device {
    /// The library of a kind. It is opened at the first call.
    pub fn library(&self, kind: &Kind) -> Result<Library> {
        Ok(Library { raw: self.raw_library(kind)?, device: self.clone() })
    }

    /// The library for `gemm`.
    pub fn blas(&self) -> Result<Library> {
        self.library(&Kind::BLAS)
    }

    /// The library for convolutions, `pool`, `norm`, `softmax` and `attention`.
    pub fn dnn(&self) -> Result<Library> {
        self.library(&Kind::DNN)
    }

    /// The library for `fft`.
    pub fn fft(&self) -> Result<Library> {
        self.library(&Kind::FFT)
    }

    /// The library for `map`, `reduce`, `gather` and `scatter`.
    pub fn kernels(&self) -> Result<Library> {
        self.library(&Kind::KERNELS)
    }

    /// The library for `all_reduce`, `all_gather`, `reduce_scatter` and `broadcast`.
    pub fn collectives(&self) -> Result<Library> {
        self.library(&Kind::COLLECTIVES)
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Library({} from {} on {})", self.kind(), self.provider(), self.device.name())
    }
}
