//! What AMD's compiler makes of the tiled kernels, read from the code objects in the disk cache.

use std::fs;
use std::path::Path;
use std::time::Duration;

use object::{Object, ObjectSection, ObjectSymbol};
use stream_executor::DType::{Bf16, F16, F32, F64, I32, U8};
use stream_executor::{Activation, Program, Tensors};

use crate::programs::Sketch;
use crate::support::{Machine, as_written, warnings};
use crate::tiled::portable;

const SHARED_LIMIT: u32 = 64 << 10;

struct Kernel {
    name: String,
    shared_bytes: u32,
    scratch_bytes: u32,
    code: Vec<u32>,
}

impl Kernel {
    /// MFMA and WMMA are in the encoding VOP3P, where nothing else has an opcode of 64 or more.
    fn has_matrix_instructions(&self, target: &str) -> bool {
        let vop3p = if target.starts_with("gfx9") { 0b1_1010_0111 } else { 0b1_1001_1000 };
        // These two only move values to and from the accumulators.
        let moves = [0x58, 0x59];
        self.code.iter().filter(|&&word| word >> 23 == vop3p).any(|word| {
            let opcode = word >> 16 & 0x7f;
            opcode >= 64 && !moves.contains(&opcode)
        })
    }
}

fn kernels_of(image: &[u8]) -> Vec<Kernel> {
    let file = object::File::parse(image).unwrap();
    let words = |name: &str| -> Vec<u32> {
        let symbol = file.symbol_by_name(name).unwrap();
        let section = file.section_by_index(symbol.section_index().unwrap()).unwrap();
        let bytes = section.data_range(symbol.address(), symbol.size()).unwrap().unwrap();
        bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
    };
    // Each kernel has a descriptor, which starts with the sizes of its shared and scratch memory.
    let names = file.symbols().filter_map(|symbol| symbol.name().unwrap().strip_suffix(".kd"));
    let kernel = |name: &str| {
        let descriptor = words(&format!("{name}.kd"));
        Kernel {
            name: name.to_owned(),
            shared_bytes: descriptor[0],
            scratch_bytes: descriptor[1],
            code: words(name),
        }
    };
    names.map(kernel).collect()
}

fn kernels_in(cache: &Path) -> Vec<Kernel> {
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut kernels = Vec::new();
    for file in list(cache).flat_map(|folder| list(&folder)) {
        let entry = fs::read(file).unwrap();
        if let Some(start) = entry.windows(4).position(|bytes| bytes == b"\x7fELF") {
            kernels.extend(kernels_of(&entry[start..]));
        }
    }
    kernels
}

/// The largest tiles, the deepest heads, every pass, a split sum, and factors that are no vectors.
fn sixteen_bit() -> Program {
    Sketch::program(|s| {
        let (a, b) = (s.input(Bf16, &[4096, 1024]), s.input(Bf16, &[1024, 4096]));
        _ = a.matmul(b).bias(s.input(Bf16, &[4096])).activation(Activation::Gelu).emit();
        _ = s.input(F16, &[1001, 1003]).transpose().matmul(s.input(F16, &[1001, 2001])).emit();
        let (x, w) = (s.input(F16, &[32, 56, 56, 128]), s.input(F16, &[128, 3, 3, 128]));
        let y = s.input(F16, &[32, 28, 28, 128]);
        _ = x.conv(w).stride([2, 2]).pad(1).residual(y).activation(Activation::Relu).emit();
        for gradient in [y.conv_grad_input(w, x.shape()), y.conv_grad_filter(x, w.shape())] {
            _ = gradient.stride([2, 2]).pad(1).emit();
        }
        for (dtype, depth) in [(F16, 64), (Bf16, 128), (F16, 256)] {
            let x = s.input(dtype, &[1, 2048, 16, depth]);
            _ = x.attention(x, x).lengths(s.input(I32, &[1])).causal().emit();
        }
    })
}

fn wider() -> Program {
    Sketch::program(|s| {
        for dtype in [F32, F64] {
            _ = s
                .input(dtype, &[16, 56, 56, 64])
                .conv(s.input(dtype, &[128, 3, 3, 64]))
                .pad(1)
                .emit();
        }
        for depth in [64, 256] {
            let x = s.input(F32, &[1, 2048, 16, depth]);
            _ = x.attention(x, x).causal().emit();
        }
    })
}

/// A decoder's kernels with the most sums, and depthwise convolutions with the most taps.
fn untiled() -> Program {
    Sketch::program(|s| {
        for rows in [1, 8] {
            let x = s.input(F16, &[rows, 2048]);
            _ = x.linear(s.input(F16, &[8192, 2048])).emit();
            let packed = s.input(U8, &[8192, 1024]);
            let scales = s.input(F16, &[8192, 64]);
            _ = x.quantized_matmul(packed, scales, 4, 32).emit();
            _ = x.quantized_matmul(packed, scales, 4, 32).fast().emit();
        }
        let cache = s.input(F16, &[1, 4096, 4, 128]);
        _ = s.input(F16, &[1, 1, 32, 128]).attention(cache, cache).emit();
        _ = s
            .input(F16, &[64, 28, 28, 192])
            .conv(s.input(F16, &[192, 7, 7, 1]))
            .groups(192)
            .pad(3)
            .emit();
    })
}

/// Compiles for `target` every tiling that the tuner is offered.
fn assert_compiles_well(target: &str, unit: &str) {
    let cache = tempfile::tempdir().unwrap();
    let machine = Machine::new(&["real", "--gpus", target]);
    machine.env("STREAM_EXECUTOR_CACHE", cache.path().to_str().unwrap()).run(|| {
        let options = as_written().tuning_budget(Duration::MAX);
        let device = portable("rocm:0").with_options(options);
        let compile = |program: Program| {
            let log = warnings(|| drop(program.initialize(&device, &Tensors::new()).unwrap()));
            assert!(!log.contains("hiprtc"), "{log}");
            kernels_in(Path::new(&std::env::var("STREAM_EXECUTOR_CACHE").unwrap()))
        };

        let mut multiplying = compile(sixteen_bit());
        multiplying.retain(|kernel| {
            ["se_products", "se_flash"].iter().any(|it| kernel.name.starts_with(it))
        });
        assert!(multiplying.len() >= 24, "{}", multiplying.len());
        for kernel in multiplying {
            assert_eq!(kernel.has_matrix_instructions(target), unit != "fma", "{}", kernel.name);
            assert!(kernel.shared_bytes > 0, "{}", kernel.name);
        }
        compile(untiled());
        let faults: Vec<_> = (compile(wider()).into_iter())
            .filter(|kernel| kernel.scratch_bytes > 0 || kernel.shared_bytes > SHARED_LIMIT)
            .map(|kernel| (kernel.name, kernel.scratch_bytes, kernel.shared_bytes))
            .collect();
        assert_eq!(faults, [], "these spill, or take too much shared memory");
    });
}

macro_rules! for_targets {
    ($($test:ident: $target:literal, $unit:literal;)*) => {$(
        #[test]
        #[ignore = "downloads AMD's libraries"]
        fn $test() {
            assert_compiles_well($target, $unit);
        }
    )*};
}

for_targets! {
    real_hiprtc_tiles_for_gfx906: "gfx906", "fma";
    real_hiprtc_tiles_for_gfx908: "gfx908", "mfma";
    real_hiprtc_tiles_for_gfx90a: "gfx90a", "mfma";
    real_hiprtc_tiles_for_gfx942: "gfx942", "mfma";
    real_hiprtc_tiles_for_gfx950: "gfx950", "mfma";
    real_hiprtc_tiles_for_gfx1030: "gfx1030", "fma";
    real_hiprtc_tiles_for_gfx1100: "gfx1100", "wmma";
    real_hiprtc_tiles_for_gfx1151: "gfx1151", "wmma";
    real_hiprtc_tiles_for_gfx1201: "gfx1201", "wmma";
}
