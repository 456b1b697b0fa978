//! Offers each matrix product to hipBLASLt, if that is installed for the GPU, and to rocBLAS.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use stream_executor_gpu::{
    Blas, Call, Context, Epilogue, GemmCall, RankedName, variant_of, variants,
};
use stream_executor_sdk::{DType, Error, Result};

use crate::hipblaslt::{self, HipblasLt};
use crate::rocblas::{self, Rocblas};
use crate::tensile;

const HIPBLASLT: &str = "hipblaslt";
const ROCBLAS: &str = "rocblas";

struct Libraries {
    context: Context,
    hipblaslt: Option<HipblasLt>,
    rocblas: Rocblas,
}

/// The libraries of one GPU, which its products and its convolutions share.
pub(crate) struct Products(Arc<Libraries>);

impl Products {
    /// The caller has checked that rocBLAS has kernels for the GPU. Without them it would abort.
    pub fn open(context: Context) -> Result<Self> {
        static OPEN: Mutex<Vec<Weak<Libraries>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|libraries| libraries.strong_count() > 0);
        let is_of_this_gpu = |it: &Arc<Libraries>| std::ptr::eq(it.context.gpu(), context.gpu());
        if let Some(libraries) = open.iter().filter_map(Weak::upgrade).find(is_of_this_gpu) {
            return Ok(Self(libraries));
        }
        let rocblas = Rocblas::open(context)?;
        let libraries =
            Arc::new(Libraries { context, hipblaslt: open_hipblaslt(context)?, rocblas });
        open.push(Arc::downgrade(&libraries));
        Ok(Self(libraries))
    }
}

fn open_hipblaslt(context: Context) -> Result<Option<HipblasLt>> {
    // hipBLASLt keeps one table of kernels for a process.
    if tensile::claim_kernel_tables(context.gpu()).is_err() {
        tracing::info!("products go without hipBLASLt, which serves one architecture in a process");
        return Ok(None);
    }
    match HipblasLt::open(context) {
        Err(Error::Unavailable(reason)) => {
            tracing::info!("products go without hipBLASLt: {reason}");
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

impl Blas for Products {
    fn algorithms(&self, input: DType, output: DType, epilogue: Epilogue) -> Vec<String> {
        let mut names = Vec::new();
        if self.0.hipblaslt.is_some() && HipblasLt::takes(input, output, epilogue) {
            names.extend(variants(HIPBLASLT, hipblaslt::MAX_CHOICES));
        }
        if epilogue == Epilogue::default() && self.0.rocblas.takes(input) {
            names.extend(variants(ROCBLAS, 1 + rocblas::MAX_OTHER_SOLUTIONS));
        }
        names
    }

    fn leads_with_a_second_pass(&self) -> bool {
        false
    }

    fn gemm(&self, call: &GemmCall, algorithm: &str) -> Result<Box<dyn Call>> {
        let RankedName { name, index } = variant_of(algorithm);
        match (name, &self.0.hipblaslt) {
            (HIPBLASLT, Some(hipblaslt)) => hipblaslt.gemm(call, index),
            (ROCBLAS, _) => self.0.rocblas.gemm(call, index),
            _ => Err(Error::Unsupported(format!("there is no product named {algorithm}"))),
        }
    }
}
