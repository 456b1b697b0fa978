//! Llama's decoder, its quantized weights and its sampling, with made-up weights and no network.

use anyhow::Result;
use fastrand::Rng;
use stream_executor::DType::F32;
use stream_executor::{Device, ProgramBuilder, Registry, Tensor, Tensors};
use stream_executor_examples::Harness;
use stream_executor_examples::decoder::Decoder;
use stream_executor_examples::llama::{Llama, Settings};
use stream_executor_examples::quantize::Bits;
use stream_executor_examples::sampling::Sampling;

const CONFIG: &str = r#"{
    "model_type": "llama", "hidden_act": "silu", "vocab_size": 50, "hidden_size": 64,
    "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
    "rope_theta": 100, "rope_scaling": null, "tie_word_embeddings": false
}"#;
const TEXT: [i32; 11] = [7, 41, 3, 3, 19, 0, 49, 22, 8, 30, 11];

fn cpu() -> Result<Device> {
    Ok(Registry::discover()?.open("cpu")?)
}

fn checkpoint() -> Result<Tensors> {
    let p = ProgramBuilder::new();
    let declare =
        |name: &str, shape: &[usize]| _ = p.constant(&format!("{name}.weight"), F32, shape);
    declare("model.embed_tokens", &[50, 64]);
    declare("lm_head", &[50, 64]);
    declare("model.norm", &[64]);
    for layer in 0..2 {
        let parts: [(&str, &[usize]); 9] = [
            ("input_layernorm", &[64]),
            ("post_attention_layernorm", &[64]),
            ("self_attn.q_proj", &[64, 64]),
            ("self_attn.k_proj", &[32, 64]),
            ("self_attn.v_proj", &[32, 64]),
            ("self_attn.o_proj", &[64, 64]),
            ("mlp.gate_proj", &[96, 64]),
            ("mlp.up_proj", &[96, 64]),
            ("mlp.down_proj", &[64, 96]),
        ];
        for (part, shape) in parts {
            declare(&format!("model.layers.{layer}.{part}"), shape);
        }
    }
    Ok(stream_executor_examples::weights::random(&p.build()?, &mut Rng::with_seed(1))?)
}

fn decoder(chunks: &[usize], bits: Option<Bits>) -> Result<Decoder> {
    let model = Llama::from_config(CONFIG)?;
    let settings = Settings { dtype: F32, bits, capacity: 14, sampling: Sampling::GREEDY };
    Decoder::new(&model, &settings, chunks, &cpu()?, &model.weights(&checkpoint()?, bits)?)
}

fn logits_after(text: &[i32], bits: Option<Bits>) -> Result<Vec<f32>> {
    let mut decoder = decoder(&[text.len()], bits)?;
    decoder.read(text)?;
    decoder.logits()
}

/// The length of the difference, as a share of the length of `expected`.
fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let differences = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    (differences / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[test]
fn pieces_steps_and_a_changed_text_give_the_logits_of_one_pass() -> Result<()> {
    let mut decoder = decoder(&[2, 4], None)?;
    let mut text = TEXT.to_vec();
    let mut next = Some(decoder.read(&text)?);
    while let Some(token) = next {
        let logits = decoder.logits()?;
        assert!(distance(&logits, &logits_after(&text, None)?) < 1e-5);
        assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
        text.push(token);
        next = decoder.step()?;
    }
    assert_eq!(text.len(), 15);
    assert!(decoder.read(&text).is_err());

    let changed = [7, 41, 3, 5, 19, 0];
    decoder.read(&changed)?;
    assert!(distance(&decoder.logits()?, &logits_after(&changed, None)?) < 1e-5);
    Ok(())
}

#[test]
fn quantized_weights_move_the_logits_by_about_their_step() -> Result<()> {
    let exact = logits_after(&TEXT, None)?;
    let moved = |bits| anyhow::Ok(distance(&logits_after(&TEXT, Some(bits))?, &exact));
    let eight = moved(Bits::Eight)?;
    let four = moved(Bits::Four)?;
    assert!(
        eight > 0.0 && eight < 4.0 / 128.0 && eight < four && four < 2.0 / 8.0,
        "{eight} {four}"
    );
    Ok(())
}

#[test]
fn a_model_of_another_kind_is_refused() {
    for (from, to) in [
        ("llama", "gemma"),
        ("null", r#"{"rope_type": "yarn"}"#),
        (r#""vocab_size""#, r#""mlp_bias": true, "vocab_size""#),
    ] {
        assert!(Llama::from_config(&CONFIG.replace(from, to)).is_err(), "{to}");
    }
}

/// How often each of four tokens is drawn, in each of two executions.
fn shares(sampling: Sampling) -> Result<[[f32; 4]; 2]> {
    const DRAWS: usize = 4000;
    let p = ProgramBuilder::new();
    p.output("tokens", sampling.choose(p.input("logits", F32, [4]).broadcast([DRAWS, 4])));
    let logits = Tensor::new([4], &[0.2_f32, 0.4, 0.1, 0.3].map(f32::ln))?;
    let mut harness =
        Harness::new(&p.build()?, &cpu()?, &Tensors::from_iter([("logits", logits)]))?;
    let mut shares = [[0.0; 4]; 2];
    for shares in &mut shares {
        harness.run()?;
        for token in harness.outputs()?.get("tokens")?.to_vec::<i32>()? {
            shares[token as usize] += 1.0 / DRAWS as f32;
        }
    }
    Ok(shares)
}

#[test]
fn tokens_are_drawn_as_often_as_the_settings_say() -> Result<()> {
    let plain = Sampling { temperature: 1.0, top_k: 99, top_p: 1.0, seed: u32::MAX };
    let cases = [
        (plain, [0.2, 0.4, 0.1, 0.3]),
        (Sampling { temperature: 0.5, ..plain }, [4.0, 16.0, 1.0, 9.0].map(|it| it / 30.0)),
        (Sampling { top_k: 3, ..plain }, [2.0, 4.0, 0.0, 3.0].map(|it| it / 9.0)),
        (Sampling { top_p: 0.6, ..plain }, [0.0, 4.0, 0.0, 3.0].map(|it| it / 7.0)),
    ];
    for (sampling, expected) in cases {
        let [first, second] = shares(sampling)?;
        assert_ne!(first, second);
        for (found, expected) in first.into_iter().zip(expected) {
            // Four standard deviations.
            let limit = 4.0 * f32::sqrt(expected * (1.0 - expected) / 4000.0);
            assert!((found - expected).abs() <= limit, "{first:?} with {sampling:?}");
        }
    }
    assert_eq!(shares(plain)?, shares(plain)?);
    assert_ne!(shares(plain)?, shares(Sampling { seed: 1, ..plain })?);
    Ok(())
}

#[test]
fn a_tied_model_with_scaled_rotation_gives_the_logits_of_transformers() -> Result<()> {
    // From `transformers.LlamaForCausalLM` in `f64`, with the weights below.
    const EXPECTED: [f32; 8] =
        [-1.0209, -0.0428, -0.7380, -0.0148, 0.0824, 1.2727, -1.5252, 1.3573];
    let scaling = r#"{"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 32}"#;
    let model = Llama::from_config(&CONFIG.replace("null", scaling).replace("false", "true"))?;
    let mut checkpoint = checkpoint()?;
    for name in checkpoint.clone().names() {
        let shape = checkpoint.get(name)?.shape().to_vec();
        let seed: usize = name.bytes().map(usize::from).sum();
        let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
        let weight =
            |i: usize| centre + 0.5 * (((31 * i * i + seed * i + seed) % 199) as f32 / 199.0 - 0.5);
        let weights: Vec<_> = (0..shape.iter().product()).map(weight).collect();
        checkpoint.insert(name, Tensor::new(shape, &weights)?);
    }
    let settings = Settings { dtype: F32, bits: None, capacity: 14, sampling: Sampling::GREEDY };
    let mut decoder =
        Decoder::new(&model, &settings, &[4], &cpu()?, &model.weights(&checkpoint, None)?)?;
    decoder.read(&TEXT)?;
    let logits = decoder.logits()?;
    assert!(distance(&logits[..8], &EXPECTED) < 2e-4, "{logits:?}");
    Ok(())
}
