//! Chooses a token on the device, so that the host never reads the logits.

use stream_executor::DType::{F32, I32, I64};
use stream_executor::Value;

/// How a token is drawn from the model's distribution.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Divides the logits. At 0 the likeliest token is taken.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: usize,
    /// Of those, only the fewest that are together this likely.
    pub top_p: f32,
    /// The same seed gives the same draws.
    pub seed: u32,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 1, top_p: 1.0, seed: 0 };

    /// A token for each row of `logits`, which are `[rows, vocabulary]`. The state `draws` counts the
    /// executions, so that each has its own random numbers.
    pub fn choose<'p>(&self, logits: Value<'p>) -> Value<'p> {
        if self.temperature == 0.0 {
            return logits.argmax(1);
        }
        let p = logits.builder();
        let best = logits.top_k(self.top_k.min(logits.shape()[1]));
        let chances = (best.values / f64::from(self.temperature)).softmax();
        let likelier = chances.cumulative_sum().exclusive().emit();

        let draws = p.state("draws", I64, []);
        let seed = draws.map(&format!("x + shift_left({}, 32)", self.seed));
        let uniform = seed.random_uniform(F32, chances.shape());
        draws.assign(draws.map("x + 1"));
        // Each token waits for a random time, whose rate is its chance. The first one wins.
        let wait = format!(
            "select(likelier <= {:?}, -log1p(-uniform) / max(chance, 1e-30), 1e38)",
            self.top_p
        );
        let waits =
            p.map(&wait, &[("likelier", likelier), ("uniform", uniform), ("chance", chances)]);
        let winner = waits.emit().argmin(1).unsqueeze(1);
        best.indices.gather_elements(1, winner).emit().at(1, 0).cast(I32)
    }
}
