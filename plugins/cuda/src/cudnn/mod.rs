//! Convolutions and attention through the graph API of cuDNN 9.

pub(crate) mod api;
mod attention;
mod conv;
mod descriptor;
mod engine;
mod graph;

use std::sync::Arc;

use api::CudnnApi;
use parking_lot::Mutex;
use stream_executor_gpu::{AttentionCall, Call, Context, ConvCall, Dnn, Owned};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Result};

#[derive(Clone)]
struct Cudnn {
    api: &'static CudnnApi,
    context: Context,
    /// It takes one call at a time.
    handle: Arc<Mutex<Owned>>,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Dnn>> {
    let api = api::api()?;
    // SAFETY: see the crate's header.
    let handle = unsafe {
        Owned::new(context, |out| api.cudnnCreate(out), |handle| api.cudnnDestroy(handle))
    }?;
    Ok(Box::new(Cudnn { api, context, handle: Arc::new(Mutex::new(handle)) }))
}

impl Dnn for Cudnn {
    fn conv_algorithms(&self, _: &ConvCall) -> Result<Vec<String>> {
        Ok(vec!["cudnn".to_owned()])
    }

    /// Its other activations are approximations, too coarse for more than 16 bits.
    fn fuses(&self, dtype: DType, activation: Option<Activation>) -> bool {
        dtype.size() == 2 || (dtype == DType::F32 && activation == Some(Activation::Relu))
    }

    fn conv(&self, call: &ConvCall, _algorithm: &str) -> Result<Box<dyn Call>> {
        conv::plan(self, call)
    }

    fn attention_algorithm(&self, call: &AttentionCall) -> Option<&'static str> {
        attention::is_supported(self, call).then_some("cudnn")
    }

    fn attention(&self, call: &AttentionCall) -> Result<Box<dyn Call>> {
        attention::plan(self, call)
    }
}
