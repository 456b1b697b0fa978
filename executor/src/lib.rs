//! A device layer for ML and numeric frameworks.
//!
//! A [`Registry`] holds plugins, and opens a [`Device`] chosen at run time. A [`Program`] is
//! initialized on it once, which builds every plan, and then executed on a [`Stream`], which only
//! enqueues.
//!
//! ```
//! use stream_executor::{DType::F32, ProgramBuilder, Registry, Tensor, Tensors};
//!
//! let p = ProgramBuilder::new();
//! let (x, w) = (p.input("x", F32, [1, 2]), p.constant("w", F32, [2, 2]));
//! p.output("y", x.matmul(w).emit() + 0.5);
//! let program = p.build()?;
//!
//! let device = Registry::discover()?.open("auto")?;
//! let weights = Tensors::from_iter([("w", Tensor::new([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?)]);
//! let mut model = program.initialize(&device, &weights)?;
//!
//! let (x, mut y) = (device.upload(&[1.0f32, 1.0])?, device.zeros(F32, 2)?);
//! model.execute(&device.stream()?, &[("x", &x)], &mut [("y", &mut y)])?;
//! assert_eq!(y.to_vec::<f32>()?, [4.5, 6.5]);
//! # Ok::<(), stream_executor::Error>(())
//! ```
//!
//! Hosts with a scheduler of their own use the layer that programs are built on: a [`Library`]
//! makes a [`Plan`], and [`Stream::launch`] enqueues it.

mod buffer;
pub mod check;
mod device;
pub mod dlpack;
pub mod doctor;
mod element;
mod error;
mod event;
mod foreign;
mod graph;
mod library;
mod memory;
mod options;
mod order;
mod parallel;
mod plan;
mod plugin;
pub mod program;
mod recipe;
mod registry;
mod replace;
mod replicas;
mod stream;
mod tensors;
mod tune;
mod warm_up;

// `inventory` does not see a dependency that nothing names.
#[cfg(feature = "cpu")]
extern crate stream_executor_cpu as _;
#[cfg(feature = "cuda")]
extern crate stream_executor_cuda as _;
#[cfg(feature = "rocm")]
extern crate stream_executor_rocm as _;

// A package keeps the README in another place than the repository does.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

pub use buffer::{Buffer, HostBuffer};
pub use device::Device;
pub use element::Element;
pub use error::{Error, LoadFailure, Result};
pub use event::Event;
pub use half::{bf16, f16};
pub use library::{KernelSource, Library};
pub use memory::MemoryStats;
pub use num_complex::{Complex32, Complex64};
pub use options::{Options, Progress};
pub use plan::Plan;
#[doc(no_inline)]
pub use program::{Executable, Program, ProgramBuilder, Value};
pub use registry::{PassedOver, Provider, Registry};
#[doc(hidden)]
pub use replace::replace_file;
pub use replicas::{Job, Replicas};
pub use stream::Stream;
pub use stream_executor_sdk::ops::{Activation, Combine, Precision};
pub use stream_executor_sdk::{
    ALIGNMENT, Access, Attribute, DType, Descriptor, DeviceInfo, Kind, Layout, Operand,
};
pub use tensors::{Tensor, Tensors};
