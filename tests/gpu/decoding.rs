//! A decoder's step, in which each layer is a few launches.

use stream_executor::DType::{self, F16, F32, U8};
use stream_executor::program::Role;
use stream_executor::{Device, Options, Pass, Program, Tensor, Tensors};
use stream_executor_examples::Harness;
use stream_executor_examples::llama::{Llama, Settings};
use stream_executor_examples::quantize::Bits;
use stream_executor_examples::sampling::Sampling;

use crate::support::{double, open, warnings};

const STEPS: usize = 3;

fn step(layers: usize, dtype: DType, bits: Option<Bits>) -> Program {
    let config = format!(
        r#"{{"model_type": "llama", "hidden_act": "silu", "vocab_size": 50, "hidden_size": 64,
            "intermediate_size": 96, "num_hidden_layers": {layers}, "num_attention_heads": 4,
            "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
            "rope_theta": 100, "tie_word_embeddings": true}}"#
    );
    let settings = Settings { dtype, bits, capacity: 16, sampling: Sampling::GREEDY };
    Llama::from_config(&config).unwrap().step_program(&settings).unwrap()
}

fn weights(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(1);
    let mut weights = Tensors::new();
    for spec in program.buffers().iter().filter(|spec| spec.role == Role::Constant) {
        let count = spec.elements();
        let size = if spec.name.ends_with("scales") { 0.05 } else { 0.5 };
        let tensor = if spec.dtype == U8 {
            Tensor::new(&*spec.shape, &(0..count).map(|_| random.u8(..)).collect::<Vec<_>>())
        } else {
            let values: Vec<_> = (0..count).map(|_| size * (random.f32() - 0.5)).collect();
            Tensor::new(&*spec.shape, &values)
        };
        weights.insert(&spec.name, tensor.unwrap());
    }
    weights
}

struct Decoded {
    /// Those of every step, one after another.
    logits: Vec<f32>,
    launches: usize,
}

fn decode(program: &Program, device: &Device, options: Options) -> Decoded {
    let mut harness =
        Harness::new(program, &device.with_options(options), &weights(program)).unwrap();
    let mut logits = Vec::new();
    for _ in 0..STEPS {
        harness.run().unwrap();
        logits.extend(harness.outputs().unwrap().get("logits").unwrap().to_vec::<f32>().unwrap());
    }
    let launches = harness.executable().thunks().iter().filter(|thunk| thunk.is_launched()).count();
    Decoded { logits, launches }
}

fn assert_bundled_steps_are_right(device: &Device) {
    // The CPU rounds a fast quantized product's inputs to bytes, so that is held to the GPU's own
    // separate launches.
    let cases = [(F32, None, 1e-4), (F16, None, 1e-2), (F16, Some(Bits::Four), 1e-2)];
    for (dtype, bits, tolerance) in cases {
        let program = step(2, dtype, bits);
        let bundled = decode(&program, device, Options::default());
        let expected = match bits {
            None => decode(&program, &open("cpu").unwrap(), Options::default()),
            Some(_) => decode(&program, device, Options::default().skip_pass(Pass::Bundles)),
        };
        let largest = expected.logits.iter().fold(0.0_f32, |largest, it| largest.max(it.abs()));
        for (found, expected) in bundled.logits.iter().zip(&expected.logits) {
            assert!((found - expected).abs() < tolerance * largest, "{dtype}: {found}, {expected}");
        }

        // The queries, keys and values; attention; its projection; the gate; and its projection.
        let longer = decode(&step(3, dtype, bits), device, Options::default());
        assert_eq!(longer.launches - bundled.launches, 5, "{dtype} {bits:?}");
    }
}

#[test]
fn a_layer_of_a_decoder_is_five_launches() {
    double("gfx1100").run(|| {
        assert_eq!(warnings(|| assert_bundled_steps_are_right(&open("rocm").unwrap())), "");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_layer_of_a_decoder_is_five_launches_on_this_machines_gpu() {
    assert_eq!(warnings(|| assert_bundled_steps_are_right(&open("auto").unwrap())), "");
}
