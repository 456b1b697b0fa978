//! The models that `stream-executor bench` times and the examples run, and a way to run any program.
//!
//! A model is a function from values to values. It declares its weights as constants of the
//! program that its input belongs to, and knows nothing of devices.
//!
//! This crate is internal to the command and the examples, and any release may change it.

pub mod bert;
mod harness;
pub mod resnet;
pub mod weights;

pub use harness::Harness;
