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
//! let x = p.input("x", F32, [1, 2]);
//! let w = p.constant("w", F32, [2, 2]);
//! p.output("y", x.matmul(w).emit() + 0.5);
//! let program = p.build()?;
//!
//! let device = Registry::discover()?.open("auto")?;
//! let weights = Tensors::from_iter([("w", Tensor::new([2, 2], &[1.0f32, 2.0, 3.0, 4.0])?)]);
//! let mut model = program.initialize(&device, &weights)?;
//!
//! let x = device.upload(&[1.0f32, 1.0])?;
//! let mut y = device.zeros(F32, 2)?;
//! model.execute(&device.stream()?, &[("x", &x)], &mut [("y", &mut y)])?;
//! assert_eq!(y.to_vec::<f32>()?, [4.5, 6.5]);
//! # Ok::<(), stream_executor::Error>(())
//! ```
//!
//! Hosts with a scheduler of their own use the layer that programs are built on: a [`Library`]
//! makes a [`Plan`], and [`Stream::launch`] enqueues it.

mod base;
pub mod check;
mod compiler;
pub mod doctor;
mod executable;
mod planning;
mod plugin;
pub mod program;
mod reference;
mod registry;
mod replicas;
mod runtime;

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

pub use base::element::{Bool, Element};
pub use base::error::{Error, LoadFailure, PassedOver, Result};
#[doc(hidden)]
pub use base::formats::{FORMAT_BYTES, Wanted, mistaken_format};
pub use base::options::{Options, Progress};
pub use base::pass::Pass;
#[doc(hidden)]
pub use base::replace::{check_replaceable, is_written_in_place, replace_file, replaced_path};
#[doc(hidden)]
pub use base::tensors::shards::{is_named_as_index, preferred_files};
pub use base::tensors::{Tensor, TensorFile, Tensors};
pub use half::{bf16, f16};
pub use num_complex::{Complex32, Complex64};
pub use planning::KernelSource;
pub use planning::host_op::{HostOp, HostOperands};
pub use planning::library::Library;
pub use planning::plan::Plan;
#[doc(no_inline)]
pub use program::{Executable, Program, ProgramBuilder, Value};
pub use registry::{Provider, Registry};
pub use replicas::{Job, Replicas};
pub use runtime::allocator::MemoryStats;
pub use runtime::buffer::Buffer;
pub use runtime::device::Device;
pub use runtime::dlpack;
pub use runtime::event::Event;
pub use runtime::host_buffer::HostBuffer;
pub use runtime::stream::Stream;
pub use stream_executor_sdk::ops::{
    Activation, Combine, Interpolation, Outside, Precision, ScatterMode,
};
pub use stream_executor_sdk::{
    ALIGNMENT, Access, Attribute, DType, Descriptor, DeviceInfo, Kind, Layout, Operand,
};
