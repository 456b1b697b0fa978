//! The model on one device, at one batch size.

use stream_executor::DType::F32;
use stream_executor::{
    Buffer, Device, Executable, ProgramBuilder, Result, Stream, Tensor, Tensors,
};

const FEATURES: usize = 4;
const CLASSES: usize = 2;
const WEIGHTS: [[f32; CLASSES]; FEATURES] = [[1.0, 0.0], [0.5, 0.0], [0.0, 0.5], [0.0, 1.0]];

pub type Sample = [f32; FEATURES];
/// The probability of each class.
pub type Scores = [f32; CLASSES];

pub struct Session {
    model: Executable,
    stream: Stream,
    samples: Buffer,
    scores: Buffer,
    batch: usize,
}

impl Session {
    /// Builds every plan and allocates every buffer, so that a lack of memory shows here.
    pub fn new(device: &Device, batch: usize) -> Result<Self> {
        let p = ProgramBuilder::new();
        let samples = p.input("samples", F32, [batch, FEATURES]);
        let weights = p.constant("weights", F32, [FEATURES, CLASSES]);
        p.output("scores", samples.matmul(weights).emit().softmax());

        let weights = Tensor::new([FEATURES, CLASSES], WEIGHTS.as_flattened())?;
        Ok(Self {
            model: p.build()?.initialize(device, &Tensors::from_iter([("weights", weights)]))?,
            stream: device.stream()?,
            samples: device.zeros(F32, batch * FEATURES)?,
            scores: device.zeros(F32, batch * CLASSES)?,
            batch,
        })
    }

    pub fn device(&self) -> &Device {
        self.model.device()
    }

    pub fn classify(&mut self, samples: &[Sample]) -> Result<Vec<Scores>> {
        let mut all = Vec::new();
        for chunk in samples.chunks(self.batch) {
            // A program's shapes are fixed, so the last batch is padded.
            let mut padded = chunk.to_vec();
            padded.resize(self.batch, [0.0; FEATURES]);
            self.samples.write(padded.as_flattened())?;

            let (inputs, mut outputs) =
                ([("samples", &self.samples)], [("scores", &mut self.scores)]);
            self.model.execute(&self.stream, &inputs, &mut outputs)?;
            all.extend(&self.scores.to_vec::<f32>()?.as_chunks::<CLASSES>().0[..chunk.len()]);
        }
        Ok(all)
    }
}
