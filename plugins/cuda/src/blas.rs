//! Sends each matrix product to cuBLASLt, or to cuDNN if only that can do its epilogue.

use std::sync::OnceLock;

use stream_executor_gpu::{Blas, Call, Context, Epilogue, GemmCall, variant_of, variants};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Error, Result};

use crate::cublaslt::CublasLt;
use crate::cudnn::{self, Cudnn};

const CUBLASLT: &str = "cublaslt";

struct Products {
    context: Context,
    cublaslt: CublasLt,
    /// Opened when it is first of use. Products work without it.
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
    /// The fused activations, other than ReLU, are too coarse for more than 16 bits.
    fn algorithms(&self, input: DType, output: DType, epilogue: Epilogue) -> Vec<String> {
        match epilogue.activation {
            None | Some(Activation::Relu) => variants(CUBLASLT, 12),
            Some(_) if !output.is_16_bit_float() => Vec::new(),
            Some(Activation::GeluTanh) => variants(CUBLASLT, 12),
            Some(Activation::Gelu | Activation::Silu)
                if input == output && self.cudnn().is_ok() =>
            {
                variants(cudnn::NAME, 8)
            }
            Some(_) => Vec::new(),
        }
    }

    fn leads_with_a_second_pass(&self) -> bool {
        true
    }

    fn gemm(&self, call: &GemmCall, algorithm: &str) -> Result<Box<dyn Call>> {
        match variant_of(algorithm) {
            (CUBLASLT, variant) => self.cublaslt.gemm(call, variant),
            (cudnn::NAME, variant) => self.cudnn()?.gemm(call, variant),
            _ => Err(Error::Unsupported(format!("there is no product named {algorithm}"))),
        }
    }
}
