//! Writes the definitions that specialize a kernel to one problem.
//!
//! Only numbers, and names from this crate, go into the text.

mod entry;
mod runs;

use std::fmt::Display;

pub(super) use runs::{common_power_of_two, has_runs_of, is_packed, longest_run};
use stream_executor_sdk::ops::{Activation, Window};
use stream_executor_sdk::{DType, Layout, Result, coalesce};

use super::prelude;
use crate::pipeline::Tensor;

/// The threads of a block, unless a kernel asks for another number. It is whole waves on any GPU.
pub(super) const THREADS: usize = 256;

/// A kernel with most of its shapes and strides as constants, so that its index arithmetic folds.
/// The sizes that vary with a batch or a sequence are [arguments](Self::argument).
///
/// Its body defines the struct `Part`, whose base `Arguments` has a field for each parameter. Most
/// do so with `KERNEL { .. }`, which gives it the method `run` that a launch calls.
pub(crate) struct Source {
    name: &'static str,
    body: &'static str,
    /// The type of the kernel's arithmetic.
    real: DType,
    definitions: String,
    /// The text of each [included](Self::include) source.
    included: String,
    /// The declarations of the fields of `Arguments`.
    fields: String,
    /// The parameters of a launch: the pointers, and then the sizes.
    pointers: Vec<Pointer>,
    sizes: Vec<Size>,
    /// The largest index that the kernel computes.
    max_index: usize,
    pub(super) threads: usize,
    pub(super) blocks: usize,
    /// The blocks that should fit on a compute unit together, which tells the compiler how many
    /// registers to use.
    pub(super) resident_blocks: Option<usize>,
    /// Whether its body waits for the earlier launch itself, so that it can first read its constants.
    pub(super) waits_itself: bool,
    /// Whether the kernel needs the header of the tiled kernels.
    pub(super) is_tiled: bool,
    /// The size of the arrays that its body declares `__shared__`, if that may pass a few KiB.
    pub(super) declared_shared_bytes: usize,
    /// The size of the kernel's `SE_SHARED_MEMORY`.
    shared_bytes: usize,
}

struct Pointer {
    /// The field that takes it, as in `epilogue.in1`.
    path: String,
    tensor: Tensor,
    /// Whether it is a constant that is worth fetching ahead of the launch.
    is_prefetched: bool,
}

struct Size {
    path: String,
    value: usize,
}

impl Source {
    /// `real` is the type of the kernel's arithmetic.
    pub(super) fn new(name: &'static str, body: &'static str, real: DType) -> Self {
        let definitions = format!("typedef {real} Real;\n");
        Self {
            name,
            body,
            real,
            definitions,
            included: String::new(),
            fields: String::new(),
            pointers: Vec::new(),
            sizes: Vec::new(),
            max_index: 0,
            threads: THREADS,
            blocks: 1,
            resident_blocks: None,
            waits_itself: false,
            is_tiled: false,
            declared_shared_bytes: 0,
            shared_bytes: 0,
        }
    }

    /// Sizes the grid so that there is a thread for each of `count` items.
    pub(super) fn items(&mut self, count: usize) -> &mut Self {
        self.blocks = count.div_ceil(self.threads);
        self
    }

    pub(super) fn define(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.definitions += &format!("#define {name} {value}\n");
        self
    }

    /// Adds a line of C++ ahead of the kernel.
    pub(super) fn declare(&mut self, declaration: impl Display) -> &mut Self {
        self.definitions += &format!("{declaration}\n");
        self
    }

    pub(super) fn alias(&mut self, name: &str, of: impl Display) -> &mut Self {
        self.declare(format_args!("typedef {of} {name};"))
    }

    /// Defines `ACTIVATE(x)`, for a result of the type `out`.
    pub(super) fn activation(
        &mut self,
        activation: Option<Activation>,
        out: DType,
    ) -> Result<&mut Self> {
        let function = match activation {
            Some(activation) => prelude::activation(activation, self.real, out)?,
            None => String::new(),
        };
        Ok(self.define("ACTIVATE", function))
    }

    /// Makes the `Part` of another source the field `name`. `HAS_{name}` says whether there is one.
    pub(super) fn include(&mut self, name: &str, part: impl Into<Option<Self>>) -> &mut Self {
        let part = part.into();
        self.flag(&format!("HAS_{name}"), part.is_some());
        let Some(part) = part else { return self };
        self.included += &part.scope(&format!("of_{name}"), "", "");
        self.fields += &format!("of_{name}::Part {name}; ");
        for pointer in part.pointers {
            self.pointers.push(Pointer { path: format!("{name}.{}", pointer.path), ..pointer });
        }
        for size in part.sizes {
            self.sizes.push(Size { path: format!("{name}.{}", size.path), ..size });
        }
        self.declared_shared_bytes += part.declared_shared_bytes;
        self.is_tiled |= part.is_tiled;
        self.allow_index(part.max_index)
    }

    /// Defines `SHARED_BYTES`, for `SE_SHARED_MEMORY`.
    pub(super) fn share_memory(&mut self, bytes: usize) -> &mut Self {
        self.shared_bytes = bytes;
        self.define("SHARED_BYTES", bytes)
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// Makes the type `Index` wide enough for `index`.
    pub(super) fn allow_index(&mut self, index: usize) -> &mut Self {
        self.max_index = self.max_index.max(index);
        self
    }

    /// Sets `IS_LONG`, for a kernel whose threads each sum this many products of `dtype` in a row. It
    /// then spends registers on keeping the sums' error small.
    pub fn summing(&mut self, dtype: DType, terms: usize) -> &mut Self {
        // A 16-bit result hides the error of a far longer sum, and `f64` has bits to spare.
        let max_terms = if dtype == DType::F32 { 1 << 12 } else { 1 << 18 };
        self.flag("IS_LONG", terms > max_terms)
    }

    pub(super) fn flag(&mut self, name: &str, value: bool) -> &mut Self {
        self.define(name, u8::from(value))
    }

    /// Defines `name` as a finite number.
    pub(super) fn real(&mut self, name: &str, value: f64) -> &mut Self {
        self.define(name, format_args!("({value:e})"))
    }

    pub(super) fn sizes(&mut self, sizes: &[(&str, usize)]) -> &mut Self {
        for (name, size) in sizes {
            self.max_index = self.max_index.max(*size);
            self.definitions += &format!("constexpr Index {name} = {size};\n");
        }
        self
    }

    /// Makes a size a parameter of the kernel, so that problems which differ only in it share one
    /// compile. Only the methods of its `Part` see it.
    pub(super) fn argument(&mut self, name: &str, size: usize) -> &mut Self {
        self.fields += &format!("Index {name}; ");
        self.sizes.push(Size { path: name.to_owned(), value: size });
        self.allow_index(size)
    }

    /// Defines the types `D`, `H` and `W`: the windows along three spatial axes.
    pub(super) fn windows(&mut self, windows: &[Window]) -> &mut Self {
        let all = std::iter::repeat_n(&Window::UNIT, 3 - windows.len()).chain(windows);
        for (name, window) in ["D", "H", "W"].iter().zip(all) {
            let Window { input, size, stride, dilation, before, .. } = window;
            let output = window.output();
            self.definitions += &format!(
                "typedef Window<{input}, {size}, {stride}, {dilation}, {before}, {output}> {name};\n"
            );
        }
        self
    }

    /// Defines the function `name`, from a row-major position in some axes to their offset.
    pub(super) fn offsets(&mut self, name: &str, shape: &[usize], strides: &[usize]) -> &mut Self {
        let mut terms = vec!["0".to_owned()];
        let mut period = 1;
        // No position is ever looked up in an empty view, but dividing by 0 would not compile.
        let loops = if shape.contains(&0) { Vec::new() } else { coalesce(shape, &[strides]) };
        for (depth, axis) in loops.iter().enumerate().rev() {
            let wrap = if depth == 0 { String::new() } else { format!(" % Index({})", axis.size) };
            terms.push(format!("i / Index({period}){wrap} * Index({})", axis.strides[0]));
            period *= axis.size;
        }
        self.definitions += &format!(
            "static SE_DEVICE Index {name}(Index i) {{ return {}; }}\n",
            terms.join(" + ")
        );
        self
    }

    /// Adds a parameter of type `{name}_t*`, and defines `{name}_at(position)` as the offset of an
    /// element. `HAS_{name}` says whether the tensor is given.
    pub(super) fn tensor<'a>(
        &mut self,
        name: &str,
        tensor: impl Into<Option<&'a Tensor>>,
    ) -> &mut Self {
        let tensor = tensor.into();
        self.pointer(name, tensor);
        let Some(tensor) = tensor else { return self };
        self.offsets(&format!("{name}_at"), &tensor.shape, &tensor.strides)
    }

    /// As [`Self::tensor`], without `{name}_at`, so that the text does not depend on the shape.
    pub(super) fn pointer(&mut self, name: &str, tensor: Option<&Tensor>) -> &mut Self {
        self.flag(&format!("HAS_{name}"), tensor.is_some());
        let Some(tensor) = tensor else { return self };
        self.max_index = self.max_index.max(tensor.len()).max(tensor.span());
        self.definitions += &format!("typedef {} {name}_t;\n", prelude::type_name(tensor.dtype));
        self.fields += &format!("{name}_t* {name}; ");
        let is_prefetched = tensor.is_constant && tensor.span() <= tensor.len();
        self.pointers.push(Pointer {
            path: name.to_owned(),
            tensor: tensor.clone(),
            is_prefetched,
        });
        self
    }

    /// Keeps the parameter `name` from being fetched ahead of the launch, as a table is that the kernel
    /// reads little of.
    pub(super) fn without_prefetch(&mut self, name: &str) -> &mut Self {
        for pointer in self.pointers.iter_mut().filter(|pointer| pointer.path == name) {
            pointer.is_prefetched = false;
        }
        self
    }

    /// As [`Self::indices`], with the strides of the first `varying` axes as arguments.
    pub(super) fn varying_indices(
        &mut self,
        name: &str,
        view: &Layout,
        varying: usize,
    ) -> &mut Self {
        let mut parameters = Vec::new();
        let mut terms = Vec::new();
        for (axis, (size, stride)) in view.axes().enumerate() {
            parameters.push(format!("i{axis}"));
            let stride = if size > 1 { stride } else { 0 };
            // A stride of 0 stays a constant, since the compiler can then share the reads.
            if axis < varying && (size == 1 || stride > 0) {
                self.argument(&format!("{name}_stride{axis}"), stride);
                terms.push(format!("Index(i{axis}) * {name}_stride{axis}"));
            } else {
                terms.push(format!("Index(i{axis}) * Index({stride})"));
            }
        }
        self.define(
            &format!("{name}_of({})", parameters.join(", ")),
            format!("({})", terms.join(" + ")),
        )
    }

    /// Defines `{name}_of(indices..)`, the offset of an element from its index along each axis.
    pub(super) fn indices(&mut self, name: &str, strides: &[usize]) -> &mut Self {
        let parameters: Vec<_> = (0..strides.len()).map(|axis| format!("Index i{axis}")).collect();
        let terms: Vec<_> = strides
            .iter()
            .enumerate()
            .map(|(axis, stride)| format!("i{axis} * Index({stride})"))
            .collect();
        self.definitions += &format!(
            "static SE_DEVICE Index {name}_of({}) {{ return {}; }}\n",
            parameters.join(", "),
            terms.join(" + ")
        );
        self
    }

    /// [`Self::indices`] for channels-last data, always with three spatial axes.
    pub(super) fn image_indices(&mut self, name: &str, image: &Layout) -> &mut Self {
        let mut strides = image.strides.clone();
        while strides.len() < 5 {
            strides.insert(1, 0);
        }
        self.indices(name, &strides)
    }
}
