//! The factories that a GPU plugin registers. Each starts the vendor's runtime when first used.

use stream_executor_sdk::{Error, Factory, Kind, Library, Result};

use crate::kernels::Kernels;
use crate::libraries::{GpuLibrary, VendorLibrary};
use crate::{Context, Start, Vendor, collectives};

/// Opens one of the kinds that need only one GPU.
pub(crate) struct GpuFactory {
    pub start: Start,
    pub kind: &'static Kind,
    /// Whether the vendor's library for the kind takes part, or only the portable kernels.
    pub uses_vendor: bool,
}

impl GpuFactory {
    /// The kind whose vendor libraries this factory loads.
    fn loaded_kind(&self) -> &Kind {
        if self.uses_vendor { self.kind } else { &Kind::KERNELS }
    }

    fn open_vendor_library(&self, vendor: &dyn Vendor, context: Context) -> Result<VendorLibrary> {
        let opened = match self.loaded_kind() {
            kind if *kind == Kind::BLAS => vendor.blas(context).map(VendorLibrary::Blas),
            kind if *kind == Kind::DNN => vendor.dnn(context).map(VendorLibrary::Dnn),
            kind if *kind == Kind::FFT => vendor.fft(context).map(VendorLibrary::Fft),
            _ => Ok(VendorLibrary::None),
        };
        if let Err(Error::Unsupported(reason)) = &opened {
            tracing::warn!("`{}` has only the portable kernels: {reason}", self.kind);
            return Ok(VendorLibrary::None);
        }
        opened
    }
}

impl Factory for GpuFactory {
    fn probe(&self) -> Result<()> {
        (self.start)()?.probe(self.loaded_kind()).map(drop)
    }

    fn open(&self, ordinal: usize) -> Result<Box<dyn Library>> {
        let vendor = (self.start)()?;
        let context = Context::new(vendor, ordinal)?;
        let library = context.enter(|| {
            let kernels = Kernels::new(context)?;
            let vendor_library = self.open_vendor_library(vendor, context)?;
            GpuLibrary::new(self.kind, context, kernels, vendor_library, self.loaded_kind())
        })?;
        Ok(Box::new(library))
    }
}

/// Opens NCCL or RCCL.
pub(crate) struct CollectivesFactory {
    pub start: Start,
}

impl Factory for CollectivesFactory {
    fn probe(&self) -> Result<()> {
        (self.start)()?.nccl().map(drop)
    }

    fn open(&self, ordinal: usize) -> Result<Box<dyn Library>> {
        let vendor = (self.start)()?;
        let context = Context::new(vendor, ordinal)?;
        Ok(collectives::open(context, vendor.nccl()?))
    }
}
