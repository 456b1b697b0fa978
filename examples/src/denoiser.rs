//! A small convolutional network that learns to take noise off a picture, and its training.
//!
//! All weights lie in one buffer, and so do their gradients. One `all_reduce` then averages those
//! over the replicas, and one `map` applies them.

use anyhow::{Result, ensure};
use fastrand::Rng;
use stream_executor::Activation::Relu;
use stream_executor::DType::F32;
use stream_executor::{
    Combine, Device, Executable, Program, ProgramBuilder, Tensor, Tensors, Value,
};

/// The side of the squares that it trains on.
pub const PATCH: usize = 32;
/// The standard deviation of the noise, where white is 1.
const NOISE: f32 = 0.1;
/// The channels between the layers.
const WIDTHS: [usize; 4] = [3, 16, 16, 3];

/// Red, green and blue from -0.5 to 0.5.
#[derive(Clone, Debug)]
pub struct Picture {
    /// `[height, width, 3]`.
    pub values: Vec<f32>,
    /// The pixels in a row.
    pub width: usize,
}

impl Picture {
    /// Its rows.
    pub fn height(&self) -> usize {
        self.values.len() / (3 * self.width).max(1)
    }

    /// The same with noise added.
    pub fn noisy(&self, rng: &mut Rng) -> Self {
        // The sum of three is close enough to a bell curve, and has a variance of 1.
        let mut noise = || (0..3).map(|_| 2.0 * rng.f32() - 1.0).sum::<f32>();
        Self { values: self.values.iter().map(|value| value + NOISE * noise()).collect(), ..*self }
    }

    /// A square from a random place.
    fn patch(&self, rng: &mut Rng) -> Self {
        let top = rng.usize(..=self.height() - PATCH);
        let left = rng.usize(..=self.width - PATCH);
        let row = |y: usize| &self.values[3 * (y * self.width + left)..][..3 * PATCH];
        Self { values: (top..top + PATCH).flat_map(row).copied().collect(), width: PATCH }
    }
}

/// The number of weights in each layer's filters and in its bias.
fn sizes() -> impl Iterator<Item = (usize, usize)> {
    WIDTHS.array_windows().map(|[from, to]| (to * 9 * from, *to))
}

fn weight_count() -> usize {
    sizes().map(|(filters, bias)| filters + bias).sum()
}

/// Each layer's filters and bias, as views of `all`.
fn layers(all: Value<'_>) -> Vec<(Value<'_>, Value<'_>)> {
    let mut end = 0;
    let mut take = |count: usize| {
        end += count;
        all.slice(0, end - count..end)
    };
    let layer =
        |(filters, bias)| (take(filters).reshape([bias, 3, 3, filters / bias / 9]), take(bias));
    sizes().map(layer).collect()
}

/// The input of each layer, and last the noise that the network sees in `noisy`.
fn forward<'p>(weights: Value<'p>, noisy: Value<'p>) -> Vec<Value<'p>> {
    let mut values = vec![noisy];
    for (index, (filters, bias)) in layers(weights).into_iter().enumerate() {
        let layer = values[index].conv(filters).pad(1).bias(bias);
        values.push(if index + 2 < WIDTHS.len() { layer.activation(Relu) } else { layer }.emit());
    }
    values
}

/// The state `weights` before any training.
pub fn initial_weights() -> Result<Tensors> {
    let mut rng = Rng::with_seed(0);
    let mut values = Vec::new();
    for (filters, bias) in sizes() {
        let radius = (3.0 * bias as f32 / filters as f32).sqrt();
        values.extend((0..filters).map(|_| radius * (2.0 * rng.f32() - 1.0)));
        values.resize(values.len() + bias, 0.0);
    }
    Ok(Tensors::from_iter([("weights", Tensor::new([values.len()], &values)?)]))
}

/// One step of Adam on `batch` patches, `noisy` and `clean`. Its `loss` is that of all replicas.
pub fn training_step(batch: usize) -> Result<Program> {
    let p = ProgramBuilder::new();
    let shape = [batch, PATCH, PATCH, 3];
    let count = weight_count();
    let noisy = p.input("noisy", F32, shape);
    let clean = p.input("clean", F32, shape);
    let weights = p.state("weights", F32, [count]);
    let values = forward(weights, noisy);

    // The loss rides along behind the gradients.
    let own = p.temp(F32, [count + 1]);
    let error = values[values.len() - 1] - (noisy - clean);
    own.at(0, count).assign((error * error).mean([0, 1, 2, 3]));
    let mut gradient = error * (2.0 / shape.iter().product::<usize>() as f64);
    let pairs = layers(weights).into_iter().zip(layers(own));
    for (index, ((filters, _), (of_filters, of_bias))) in pairs.enumerate().rev() {
        let input = values[index];
        gradient.conv_grad_filter(input, filters.shape()).pad(1).emit_into(of_filters);
        of_bias.assign(gradient.sum([0, 1, 2]));
        if index > 0 {
            let back = gradient.conv_grad_input(filters, input.shape()).pad(1).emit();
            gradient = p.map("select(x > 0, g, 0)", &[("x", input), ("g", back)]).emit();
        }
    }
    let shared = own.all_reduce(Combine::Mean);
    p.output("loss", shared.at(0, count));

    let g = shared.slice(0, 0..count);
    let t = p.state("steps", F32, []);
    let m = p.state("mean", F32, [count]);
    let v = p.state("variance", F32, [count]);
    p.map("t + 1", &[("t", t)]).emit_into(t);
    p.map("0.9 * m + 0.1 * g", &[("m", m), ("g", g)]).emit_into(m);
    p.map("0.99 * v + 0.01 * g * g", &[("v", v), ("g", g)]).emit_into(v);
    let adam = "w - 0.004 * m / (1 - pow(0.9, t)) / (sqrt(v / (1 - pow(0.99, t))) + 1e-6)";
    p.map(adam, &[("w", weights), ("m", m), ("v", v), ("t", t)]).emit_into(weights);
    Ok(p.build()?)
}

/// Trains one replica of [`training_step`], tells `report` each step's number and loss, and gives
/// the weights. The patches depend on their place in the whole batch, and not on how it is split.
pub fn train(
    mut replica: Executable,
    photo: &Picture,
    batch: usize,
    steps: usize,
    mut report: impl FnMut(usize, f32) -> Result<()>,
) -> Result<Tensor> {
    ensure!(photo.width.min(photo.height()) >= PATCH, "the photo is under {PATCH} pixels a side");
    let device = replica.device().clone();
    let len = batch * PATCH * PATCH * 3;
    let mut noisy = device.zeros(F32, len)?;
    let mut clean = device.zeros(F32, len)?;
    let stream = device.stream()?;
    let mut loss = device.zeros(F32, 1)?;
    for step in 0..steps {
        let first = (step * device.replica_count() + device.rank()) * batch;
        let mut with_noise = Vec::new();
        let mut without = Vec::new();
        for mut rng in (first..first + batch).map(|place| Rng::with_seed(place as u64)) {
            let patch = photo.patch(&mut rng);
            with_noise.extend(patch.noisy(&mut rng).values);
            without.extend(patch.values);
        }
        noisy.write(&with_noise)?;
        clean.write(&without)?;
        replica.execute(
            &stream,
            &[("noisy", &noisy), ("clean", &clean)],
            &mut [("loss", &mut loss)],
        )?;
        report(step + 1, loss.to_vec()?[0])?;
    }
    Ok(replica.state("weights")?.to_tensor([weight_count()])?)
}

/// A whole picture with its noise taken off.
pub fn denoise(device: &Device, weights: Tensor, noisy: &Picture) -> Result<Picture> {
    let p = ProgramBuilder::new();
    let x = p.input("noisy", F32, [1, noisy.height(), noisy.width, 3]);
    p.output(
        "clean",
        x - forward(p.constant("weights", F32, weights.shape()), x)[WIDTHS.len() - 1],
    );
    let mut model = p.build()?.initialize(device, &Tensors::from_iter([("weights", weights)]))?;
    let x = device.upload(&noisy.values)?;
    let mut clean = device.zeros(F32, noisy.values.len())?;
    model.execute(&device.stream()?, &[("noisy", &x)], &mut [("clean", &mut clean)])?;
    Ok(Picture { values: clean.to_vec()?, ..*noisy })
}
