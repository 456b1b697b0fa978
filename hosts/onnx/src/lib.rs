//! Runs ONNX models on any device of [`stream_executor`].
//!
//! ```no_run
//! # use stream_executor_onnx::{Session, stream_executor::Tensors};
//! let mut session = Session::open("model.onnx")?;
//! let inputs = Tensors::open("inputs.safetensors")?;
//! let outputs = session.run(&inputs)?;
//! # Ok::<(), stream_executor::Error>(())
//! ```
//!
//! A [`Model`] is a file that has been read and checked. [`Model::import`] translates it into a
//! [`Program`](stream_executor::Program) for one set of input shapes. A [`Session`] does that for
//! each shape that it meets, and keeps the executables over one copy of the weights.

#![forbid(unsafe_code)]

mod analysis;
mod error;
mod file;
mod graph;
mod import;
pub mod limits;
#[doc(hidden)]
pub mod messages;
mod model;
mod ops;
mod session;
mod signature;

pub use error::UnsupportedNode;
pub use import::{ImportOptions, Imported, Precision};
pub use model::{Dimension, Model, Port};
pub use session::{Session, SessionExecutable, SessionOptions};
pub use signature::Signature;
pub use stream_executor;
