//! Writes the definitions that specialize a kernel to one problem.
//!
//! Only numbers, and names from this crate, go into the text.

use std::fmt::Display;

use stream_executor_sdk::ops::{Activation, Window};
use stream_executor_sdk::{DType, Layout, Result, coalesce};
use xxhash_rust::xxh3::xxh3_128;

use super::prelude;
use crate::pipeline::Tensor;

/// The threads of a block, unless a kernel asks for another number. It is whole waves on any GPU.
pub(super) const THREADS: usize = 256;

/// A kernel with most of its shapes and strides as constants, so that its index arithmetic folds.
/// The sizes that vary with a batch or a sequence are [arguments](Self::argument).
pub(crate) struct Source {
    name: &'static str,
    body: &'static str,
    /// The type of the kernel's arithmetic.
    real: DType,
    definitions: String,
    parameters: Vec<String>,
    pub(super) tensors: Vec<Tensor>,
    /// The parameters that follow the tensors, and the value of each.
    size_parameters: Vec<String>,
    pub(super) size_arguments: Vec<u64>,
    /// The largest index that the kernel computes.
    max_index: usize,
    pub(super) threads: usize,
    pub(super) blocks: usize,
    /// Whether the kernel needs the header of the tiled kernels.
    pub(super) is_tiled: bool,
    /// The size of the kernel's `SE_SHARED_MEMORY`.
    shared_bytes: usize,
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
            parameters: Vec::new(),
            tensors: Vec::new(),
            size_parameters: Vec::new(),
            size_arguments: Vec::new(),
            max_index: 0,
            threads: THREADS,
            blocks: 1,
            is_tiled: false,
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

    /// Defines `ACTIVATE(x)`.
    pub(super) fn activation(&mut self, activation: Option<Activation>) -> Result<&mut Self> {
        let function = match activation {
            Some(activation) => prelude::function(activation.into(), self.real)?,
            None => String::new(),
        };
        Ok(self.define("ACTIVATE", function))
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
    /// compile. Only the kernel's own function sees it.
    pub(super) fn argument(&mut self, name: &str, size: usize) -> &mut Self {
        self.size_parameters.push(format!("const Index {name}"));
        self.size_arguments.push(size as u64);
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
        self.parameters.push(format!("{name}_t* {name}"));
        self.tensors.push(tensor.clone());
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

    /// Defines `LANES`, and for each tensor its parameter and `{name}_run`, which moves that many
    /// neighbouring elements at once. Such runs stay within each `period` elements. Gives `LANES`.
    pub(super) fn runs(&mut self, period: usize, tensors: &[(&str, Option<&Tensor>)]) -> usize {
        let present = || tensors.iter().filter_map(|&(name, tensor)| Some((name, tensor?)));
        let loops = |tensor: &Tensor| coalesce(&tensor.shape, &[&tensor.strides]);
        let narrowest = present().map(|(_, tensor)| tensor.dtype.size()).min().unwrap_or(1);
        // `lanes` is the largest power of two that divides all of the numbers or-ed together here.
        let mut multiples = period | (16 / narrowest).min(8);
        for (_, tensor) in present() {
            if let Some(inner) = loops(tensor).pop() {
                multiples |= inner.size;
            }
        }
        let lanes = 1 << multiples.trailing_zeros();
        for &(name, tensor) in tensors {
            self.tensor(name, tensor);
        }
        for (name, tensor) in present() {
            let mut outer = loops(tensor);
            let step = outer.pop().map_or(0, |inner| inner.strides[0]);
            let vector_bytes = (lanes * tensor.dtype.size()).min(16);
            let is_packed = step == 1
                && tensor.alignment() >= vector_bytes
                && outer.iter().all(|axis| {
                    (axis.strides[0] * tensor.dtype.size()).is_multiple_of(vector_bytes)
                });
            self.definitions += &format!("typedef Run<{lanes}, {step}, {is_packed}> {name}_run;\n");
        }
        self.define("LANES", lanes);
        lanes
    }

    /// The kernel's entry name, which holds a hash of its text.
    pub(super) fn entry(&self) -> String {
        format!("se_{}_{:032x}", self.name, xxh3_128(self.text(self.name).as_bytes()))
    }

    /// The kernel as the function `entry`. It leaves no name or macro behind but that, so any
    /// number of kernels can follow one prelude.
    pub(super) fn text(&self, entry: &str) -> String {
        // 32-bit arithmetic is several times faster. Half its range is left for the loops' last
        // step.
        let is_narrow = self.max_index.max(self.blocks) < 1 << 31;
        let index = if is_narrow { "unsigned" } else { "unsigned long long" };
        let Self { definitions, body, threads, .. } = self;
        let parameters = [&self.parameters[..], &self.size_parameters].concat().join(", ");
        let kernel = format!(
            "using namespace se;\ntypedef {index} Index;\nconstexpr int THREADS = {threads};\n{definitions}\
             #define KERNEL extern \"C\" __global__ void __launch_bounds__({threads}) {entry}({parameters})\n{body}"
        );
        let macros = kernel
            .lines()
            .filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next());
        let undefine: String = macros.map(|name| format!("#undef {name}\n")).collect();
        format!("namespace of_{entry} {{\n{kernel}}}\n{undefine}")
    }
}
