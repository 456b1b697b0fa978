//! Sends each matrix product to cuBLASLt, or to cuDNN if only that can do its epilogue.

use std::sync::OnceLock;

use stream_executor_gpu::{
    Blas, Call, Context, Epilogue, GemmCall, RankedName, variant_of, variants,
};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Error, Result};

use crate::cublaslt::CublasLt;
use crate::cudnn::{self, Cudnn};

const CUBLASLT: &str = "cublaslt";
/// How many of the kernels in each library's ranking are offered to the tuner.
const CUBLASLT_CANDIDATES: usize = 12;
const CUDNN_CANDIDATES: usize = 8;

struct Products {
    context: Context,
    cublaslt: CublasLt,
    /// cuDNN is opened when a product first needs it. Other products work without it.
    cudnn: OnceLock<Result<Cudnn>>,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Blas>> {
    Ok(Box::new(Products { context, cublaslt: CublasLt::open(context)?, cudnn: OnceLock::new() }))
}

impl Products {
    fn cudnn(&self) -> Result<&Cudnn> {
        self.cudnn.get_or_init(|| Cudnn::open(self.context)).as_ref().map_err(Clone::clone)
    }
}

impl Blas for Products {
    /// Both libraries' fused activations, other than ReLU, are too coarse for more than 16 bits.
    fn algorithms(&self, input: DType, output: DType, epilogue: Epilogue) -> Vec<String> {
        match epilogue.activation {
            None | Some(Activation::Relu) => variants(CUBLASLT, CUBLASLT_CANDIDATES),
            Some(_) if !output.is_16_bit_float() => Vec::new(),
            Some(Activation::GeluTanh) => variants(CUBLASLT, CUBLASLT_CANDIDATES),
            Some(Activation::Gelu | Activation::Silu)
                if input == output && self.cudnn().is_ok() =>
            {
                variants(cudnn::NAME, CUDNN_CANDIDATES)
            }
            Some(_) => Vec::new(),
        }
    }

    fn leads_with_a_second_pass(&self) -> bool {
        true
    }

    fn gemm(&self, call: &GemmCall, algorithm: &str) -> Result<Box<dyn Call>> {
        let RankedName { name, index } = variant_of(algorithm);
        match name {
            CUBLASLT => self.cublaslt.gemm(call, index),
            cudnn::NAME => self.cudnn()?.gemm(call, index),
            _ => Err(Error::Unsupported(format!("there is no product named {algorithm}"))),
        }
    }
}
