//! Convolutions, attention and some fused products through the graph API of cuDNN 9.

pub(crate) mod api;
mod attention;
mod conv;
mod descriptor;
mod engine;
mod gemm;
mod graph;
mod launch;

use std::sync::Arc;

use api::CudnnApi;
use parking_lot::Mutex;
use stream_executor_gpu::{
    AttentionCall, Call, Context, ConvCall, Dnn, Epilogue, GemmCall, Owned, variant_of, variants,
};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{Algorithm, DType, Kind, Result};

pub(crate) const NAME: &str = "cudnn";
/// How many of the engines in cuDNN's ranking are offered to the tuner for a convolution.
const CONV_CANDIDATES: usize = 12;

#[derive(Clone)]
pub(crate) struct Cudnn {
    api: &'static CudnnApi,
    context: Context,
    version: Arc<str>,
    /// The handle for launches. A handle takes one call at a time.
    handle: Arc<Mutex<Owned>>,
    /// Idle handles for building plans, which may compile and so must hold up nothing else.
    builders: Arc<Mutex<Vec<Owned>>>,
}

fn create_handle(api: &'static CudnnApi, context: Context) -> Result<Owned> {
    // SAFETY: the first call only writes the handle, and `Owned` makes the second once, with the
    // GPU current.
    unsafe { Owned::new(context, |out| api.cudnnCreate(out), |handle| api.cudnnDestroy(handle)) }
}

impl Cudnn {
    pub fn open(context: Context) -> Result<Self> {
        let api = api::api()?;
        let version = context.version(&Kind::DNN)?.into();
        let handle = Arc::new(Mutex::new(create_handle(api, context)?));
        Ok(Self { api, context, version, handle, builders: Arc::default() })
    }

    pub fn gemm(&self, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
        gemm::plan(self, call, variant)
    }

    fn with_builder<T>(&self, build: impl FnOnce(&Owned) -> Result<T>) -> Result<T> {
        let idle = self.builders.lock().pop();
        let handle = idle.map_or_else(|| create_handle(self.api, self.context), Ok)?;
        let built = build(&handle);
        self.builders.lock().push(handle);
        built
    }
}

impl Dnn for Cudnn {
    /// cuDNN's activations other than ReLU are approximations, too coarse for more than 16 bits.
    fn conv_algorithms(&self, call: &ConvCall) -> Result<Vec<Algorithm>> {
        conv::check_size(self, call)?;
        let is_plain = !call.residual && call.epilogue == Epilogue::default();
        let is_exact =
            call.dtype == DType::F32 && call.epilogue.activation == Some(Activation::Relu);
        if !(is_plain || is_exact || call.dtype.is_16_bit_float()) {
            return Ok(Vec::new());
        }
        Ok(variants(NAME, CONV_CANDIDATES).into_iter().map(Algorithm::from).collect())
    }

    fn leads_with_a_second_pass(&self) -> bool {
        true
    }

    fn conv(&self, call: &ConvCall, algorithm: &str) -> Result<Box<dyn Call>> {
        conv::plan(self, call, variant_of(algorithm).index)
    }

    fn attention_algorithm(&self, call: &AttentionCall) -> Option<&'static str> {
        attention::is_supported(self, call).then_some(NAME)
    }

    fn attention(&self, call: &AttentionCall) -> Result<Box<dyn Call>> {
        attention::plan(self, call)
    }
}
