//! The spots of a product that has a `map` as its epilogue.

use stream_executor_sdk::ops::Map;

use super::{MIN_SPOTS, PERIOD, SpotCheck, offset};
use crate::reference::array::{Array, Number};
use crate::reference::expr::evaluate;
use crate::{Error, Result};

/// A right product is off by less than this share of the largest one, in any type.
const MAX_ERROR: f64 = 1.0 / 64.0;

impl SpotCheck {
    /// The check of this product with `map` after it.
    ///
    /// A steep map magnifies the product's error, so the tolerance grows with the steepest slope
    /// near a spot. A spot near which the map is not finite is left out.
    pub(super) fn followed_by(self, map: &Map) -> Result<Self> {
        let products = (0..self.expected.len()).map(|spot| self.expected.real(spot));
        let largest = products.fold(f64::MIN_POSITIVE, |largest, it| largest.max(it.abs()));
        let mut offsets = Vec::new();
        let mut results = Vec::new();
        let mut magnitude = 0.0_f64;
        for (spot, &position) in self.offsets.iter().enumerate() {
            let near =
                |share: f64| self.map_at(map, position, self.expected.real(spot) + share * largest);
            let [below, result, above] = [near(-MAX_ERROR)?, near(0.0)?, near(MAX_ERROR)?];
            let change = (below - result).abs().max((above - result).abs());
            if [below, result, above].iter().all(|it| it.is_finite()) {
                offsets.push(position);
                results.push(result);
                magnitude = magnitude.max(change / MAX_ERROR);
            }
        }
        if results.len() < MIN_SPOTS / 4 {
            return Err(Error::argument("its epilogue", "is not finite on made-up inputs"));
        }
        let mut expected = Array::zeros(map.out.dtype, results.len() + 1)?;
        for (spot, &result) in results.iter().chain([&magnitude]).enumerate() {
            expected.set_real(spot, result);
        }
        Ok(Self { offsets, expected, ..self })
    }

    /// The map's value at a position of its dense result, where the product is `product`.
    fn map_at(&self, map: &Map, position: usize, product: f64) -> Result<f64> {
        let axes = map.out.axes();
        let index: Vec<_> = axes.map(|(size, stride)| position / stride.max(1) % size).collect();
        let input = |place: usize| match &map.inputs[place] {
            _ if place == 0 => Number::Real(product),
            input => self.patterns.arrays[input.index].number(offset(input, &index) % PERIOD),
        };
        Ok(match evaluate(&map.typed, input, &map.out, position)? {
            Number::Real(value) => value,
            Number::Integer(value) => value as f64,
        })
    }
}
