//! The models that the examples run and the benchmarks time.
//!
//! A model is a function from values to values. It declares its weights as constants of the
//! program that its input belongs to, and knows nothing of devices.

pub mod command;
pub mod decoder;
pub mod denoiser;
pub mod gpt2;
pub mod llama;
pub mod mel;
pub mod quantize;
pub mod sampling;

pub use stream_executor_models::{Harness, bert, resnet, weights};
