//! Puts a source's text together, with the function that a launch calls.

use xxhash_rust::xxh3::xxh3_128;

use super::{Pointer, Size, Source};
use crate::kernels::prelude;
use crate::pipeline::Tensor;

/// How much of a constant is fetched ahead of its launch. Memory gives about that much in the gap
/// between two kernels, and more would only slow the earlier one.
const MAX_PREFETCHED_BYTES: usize = 3 << 20;

impl Source {
    /// The tensors of a launch's pointers.
    pub(in crate::kernels) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.pointers.iter().map(|pointer| &pointer.tensor)
    }

    /// Has no constant fetched ahead of the launch.
    pub(in crate::kernels) fn clear_prefetches(&mut self) {
        for pointer in &mut self.pointers {
            pointer.is_prefetched = false;
        }
    }

    /// The arguments that follow the pointers. The last of them are the bytes to fetch ahead of
    /// each prefetched constant.
    pub(in crate::kernels) fn size_arguments(&self) -> Vec<u64> {
        let prefetched = self.pointers.iter().filter(|pointer| pointer.is_prefetched);
        let bytes = prefetched.map(|it| it.tensor.byte_range().len().min(MAX_PREFETCHED_BYTES));
        self.sizes.iter().map(|size| size.value).chain(bytes).map(|size| size as u64).collect()
    }

    /// The kernel's entry name, which holds a hash of its text.
    pub(in crate::kernels) fn entry(&self) -> String {
        let hash = xxh3_128(self.text(self.name).as_bytes());
        format!("se_{}_{hash:032x}", self.name)
    }

    /// The kernel as the function `entry`. It leaves no name or macro behind but that, so any
    /// number of kernels can follow one prelude.
    pub(in crate::kernels) fn text(&self, entry: &str) -> String {
        // 32-bit arithmetic is several times faster. Half its range is left for the loops' last
        // step.
        let is_narrow = self.max_index.max(self.blocks) < 1 << 31;
        let index = if is_narrow { "unsigned" } else { "unsigned long long" };
        let start = format!("using namespace se;\ntypedef {index} Index;\n");
        self.scope(&format!("of_{entry}"), &start, &self.function(entry))
    }

    /// The function that fills a `Part` from the arguments of a launch, and runs it.
    fn function(&self, entry: &str) -> String {
        let mut parameters = Vec::new();
        let mut prefetch_parameters = Vec::new();
        let mut statements = String::new();
        for (number, Pointer { path, tensor, is_prefetched }) in self.pointers.iter().enumerate() {
            parameters.push(format!("{}* pointer{number}", prelude::type_name(tensor.dtype)));
            statements += &format!("kernel.{path} = pointer{number};\n");
            if *is_prefetched {
                prefetch_parameters.push(format!("u32 bytes{number}"));
                statements += &format!("prefetch_range(pointer{number}, bytes{number});\n");
            }
        }
        for (number, Size { path, .. }) in self.sizes.iter().enumerate() {
            parameters.push(format!("Index size{number}"));
            statements += &format!("kernel.{path} = size{number};\n");
        }
        if !self.waits_itself {
            statements += "wait_for_earlier_launch();\nlet_next_launch_start();\n";
        }
        let parameters = [parameters, prefetch_parameters].concat().join(", ");
        let threads = self.threads;
        let resident = self.resident_blocks.map(|blocks| format!(", {blocks}")).unwrap_or_default();
        format!(
            "extern \"C\" __global__ void __launch_bounds__({threads}{resident}) {entry}({parameters}) {{\n\
             Part kernel;\n{statements}kernel.run();\n}}\n"
        )
    }

    /// The source in a namespace of its own, between `start` and `end`.
    pub(super) fn scope(&self, namespace: &str, start: &str, end: &str) -> String {
        let Self { included, definitions, fields, body, threads, .. } = self;
        let own = format!(
            "constexpr int THREADS = {threads};\n{definitions}struct Arguments {{ {fields}}};\n\
             #define KERNEL struct Part : Arguments {{ SE_DEVICE void run() const; }}; \
             SE_DEVICE void Part::run() const\n{body}\n"
        );
        let macros =
            own.lines().filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next());
        let undefine: String = macros.map(|name| format!("#undef {name}\n")).collect();
        format!("namespace {namespace} {{\n{start}{included}{own}{end}}}\n{undefine}")
    }
}
