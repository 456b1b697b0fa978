//! What the conformance suite cannot see on a real GPU.

use stream_executor::Activation::Relu;
use stream_executor::DType::{F16, I32};
use stream_executor::Tensors;

use crate::programs::Sketch;
use crate::support::{open, untuned};

/// The portable kernels give right answers too, so a vendor call that stops being taken would show
/// only as lost speed.
#[test]
#[ignore = "needs an NVIDIA GPU of compute capability 8.0 or later"]
fn this_machines_nvidia_libraries_take_the_ops_of_common_models() {
    let program = Sketch::program(|s| {
        let (x, bias) = (s.input(F16, &[2, 128, 4, 64]), s.input(F16, &[64]));
        let (keys, lengths) = (s.input(F16, &[2, 256, 2, 64]), s.input(I32, &[2]));
        _ = x.matmul(s.input(F16, &[64, 64])).bias(bias).activation(Relu).emit();
        _ = x
            .conv(s.input(F16, &[64, 3, 3, 64]))
            .pad(1)
            .bias(bias)
            .residual(x)
            .activation(Relu)
            .emit();
        _ = x.attention(keys, keys).emit();
        _ = x.attention(keys, keys).causal().emit();
        _ = x.attention(keys, keys).lengths(lengths).causal().emit();
    });
    // Tuning may take our own kernels.
    let executable = program.initialize(&untuned(&open("cuda").unwrap()), &Tensors::new()).unwrap();
    // A library's first kernel may not build.
    let algorithms: Vec<_> = (executable.thunks().iter())
        .map(|thunk| thunk.algorithm.replace(|c: char| c == '#' || c.is_ascii_digit(), ""))
        .collect();
    assert_eq!(algorithms, ["cublaslt+epilogue", "cudnn+epilogue", "cudnn", "cudnn", "cudnn"]);
}
