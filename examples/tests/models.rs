//! What each model has to compute, shown with made-up weights and no network.

use std::f64::consts::TAU;

use anyhow::Result;
use fastrand::Rng;
use stream_executor::DType::{F32, I32};
use stream_executor::program::Store;
use stream_executor::{Device, Program, ProgramBuilder, Registry, Tensor, Tensors};
use stream_executor_examples::{Harness, bert::Bert, gpt2::Gpt2, mel, resnet::ResNet, weights};

fn cpu() -> Result<Device> {
    Ok(Registry::discover()?.open("cpu")?)
}

fn run(program: &Program, data: &Tensors, output: &str) -> Result<Vec<f32>> {
    let mut harness = Harness::new(program, &cpu()?, data)?;
    harness.run()?;
    Ok(harness.outputs()?.get(output)?.to_vec()?)
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    assert!(largest > 0.0 && actual.len() == expected.len(), "{actual:?} is not {expected:?}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= 1e-5 * largest,
            "[{index}]: {actual} is not {expected}"
        );
    }
}

fn argmax(values: impl IntoIterator<Item = f32>) -> Option<usize> {
    values.into_iter().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}

#[test]
fn gpt2_steps_give_the_logits_of_one_pass_over_the_text() -> Result<()> {
    let model = Gpt2 {
        vocab_size: 50,
        n_positions: 16,
        n_embd: 24,
        n_head: 3,
        n_layer: 2,
        layer_norm_epsilon: 1e-5,
        eos_token_id: 0,
    };
    let (device, mut text) = (cpu()?, vec![7, 41, 3]);
    let (prompt, step) = (model.prompt_program(3, 9, F32)?, model.step_program(9, F32)?);
    let weights = weights::random(&step, &mut Rng::with_seed(1))?;
    let mut store = Store::new(&device, &weights);
    let (mut prompt, mut step) =
        (prompt.initialize_in(&mut store)?, step.initialize_in(&mut store)?);

    let (stream, mut logits) = (device.stream()?, device.zeros(F32, 50)?);
    prompt.execute(
        &stream,
        &[("prompt", &device.upload(&text)?)],
        &mut [("logits", &mut logits)],
    )?;
    while text.len() < 9 {
        let token = step.state("token")?.to_vec::<i32>()?[0];
        assert_eq!(Some(token as usize), argmax(logits.to_vec()?));
        text.push(token);
        step.execute(&stream, &[], &mut [("logits", &mut logits)])?;

        let mut data = weights.clone();
        data.insert("prompt", Tensor::new([text.len()], &text)?);
        let one_pass = model.prompt_program(text.len(), text.len(), F32)?;
        assert_close(&logits.to_vec()?, &run(&one_pass, &data, "logits")?);
    }
    assert_eq!(step.state("length")?.to_vec::<i32>()?, [9]);
    Ok(())
}

#[test]
fn padding_does_not_change_a_bert_embedding() -> Result<()> {
    let model = Bert {
        vocab_size: 50,
        hidden_size: 24,
        intermediate_size: 40,
        num_attention_heads: 3,
        num_hidden_layers: 2,
        ..Bert::BASE
    };
    let embed = |ids: &[i32], lengths: &[i32]| {
        let (p, shape) = (ProgramBuilder::new(), [lengths.len(), ids.len() / lengths.len()]);
        let inputs = (p.input("ids", I32, shape), p.input("lengths", I32, [lengths.len()]));
        p.output("embeddings", model.embed(inputs.0, inputs.1, F32));
        let program = p.build()?;
        let mut data = weights::random(&program, &mut Rng::with_seed(2))?;
        data.insert("ids", Tensor::new(shape, ids)?);
        data.insert("lengths", Tensor::new([lengths.len()], lengths)?);
        run(&program, &data, "embeddings")
    };
    let (short, long) = (embed(&[5, 9], &[2])?, embed(&[8, 1, 30, 4, 17], &[5])?);
    let padded = embed(&[5, 9, 44, 45, 46, 8, 1, 30, 4, 17], &[2, 5])?;

    assert_close(&padded, &[&short[..], &long].concat());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    assert_close(&[dot(&short, &short), dot(&long, &long)], &[1.0, 1.0]);
    assert!(dot(&short, &long) < 0.99, "different sentences have one embedding");
    Ok(())
}

#[test]
fn a_tone_lands_in_its_mel_band() -> Result<()> {
    // 8 kHz is 45.245 mel, so band `b` peaks at (b + 1) * 0.5586. The tones are 6.6, 15 and 35.16.
    for (hertz, band) in [(440.0, 11), (1000.0, 26), (4000.0, 62)] {
        let tone: Vec<_> = (0..1600).map(|i| (TAU * hertz * f64::from(i) / 16e3).cos()).collect();
        let mut data = mel::constants()?;
        data.insert("audio", Tensor::new([1600], &tone)?);
        let mel = run(&mel::program(1600)?, &data, "mel")?;

        let frame = |index| mel.iter().copied().skip(index).step_by(10).collect::<Vec<_>>();
        assert_eq!(argmax(frame(5)), Some(band), "{hertz} Hz");
        // A cosine is its own mirror image, so the padding makes the first frame like any other.
        assert_close(&[frame(0)[band]], &[frame(5)[band]]);
        let peak = mel.iter().copied().fold(f32::MIN, f32::max);
        assert_close(&[frame(5)[79]], &[peak - 2.0]);
    }
    Ok(())
}

/// A stem of one filter, a block of two, and a head of two classes, all on one channel.
fn tiny_resnet() -> Result<Tensors> {
    let mut checkpoint = Tensors::new();
    for (conv, norm, weights) in [
        ("conv1", "bn1", &[1.0f32, 2.0, 3.0][..]),
        ("layer1.0.conv1", "layer1.0.bn1", &[2.0]),
        ("layer1.0.conv2", "layer1.0.bn2", &[3.0]),
    ] {
        checkpoint
            .insert(format!("{conv}.weight"), Tensor::new([1, weights.len(), 1, 1], weights)?);
        // Each norm is (x - 4) / 2 * 3 + 1.
        let fields = [("running_mean", 4.0), ("running_var", 4.0 - 1e-5), ("weight", 3.0)];
        for (field, value) in fields.into_iter().chain([("bias", 1.0f32)]) {
            checkpoint.insert(format!("{norm}.{field}"), Tensor::new([1], &[value])?);
        }
    }
    checkpoint.insert("fc.weight", Tensor::new([2, 1], &[2.0f32, -1.0])?);
    checkpoint.insert("fc.bias", Tensor::new([2], &[0.5f32, 0.0])?);
    Ok(checkpoint)
}

#[test]
fn folded_norms_give_the_logits_of_the_unfolded_network() -> Result<()> {
    let checkpoint = tiny_resnet()?;
    let (model, p) = (ResNet::infer(&checkpoint)?, ProgramBuilder::new());
    p.output("logits", model.logits(p.input("image", F32, [1, 1, 1, 3])));
    let mut data = model.weights(&checkpoint)?;
    data.insert("image", Tensor::new([1, 1, 1, 3], &[0.0f32, 1.0, 1.0])?);

    let norm = |x: f32| (x - 4.0) / 2.0 * 3.0 + 1.0;
    let stem = norm(2.0 + 3.0);
    let feature = norm(3.0 * norm(2.0 * stem)) + stem;
    assert_close(&run(&p.build()?, &data, "logits")?, &[2.0 * feature + 0.5, -feature]);
    Ok(())
}

#[test]
fn a_resnet_with_unknown_parts_is_refused() -> Result<()> {
    let mut checkpoint = tiny_resnet()?;
    checkpoint.insert("layer1.0.se.fc1.bias", Tensor::new([1], &[0.0f32])?);

    let error = ResNet::infer(&checkpoint).unwrap_err();

    assert!(error.to_string().contains("layer1.0.se.fc1.bias"), "{error}");
    Ok(())
}
