//! Random chains of the builder's views, against plain index arithmetic.

use fastrand::Rng;
use stream_executor::DType::I32;
use stream_executor::{Program, ProgramBuilder, Tensors, Value};
use stream_executor_examples::Harness;

use crate::support::cpu;

/// A dense array. It knows nothing of strides: each step copies.
struct Array {
    shape: Vec<usize>,
    values: Vec<i32>,
}

impl Array {
    /// An array of `shape`, whose element at each position is this one's at `source` of that.
    fn take(&self, shape: Vec<usize>, source: impl Fn(&mut Vec<usize>)) -> Self {
        let values = (0..shape.iter().product()).map(|mut flat: usize| {
            let mut position = vec![0; shape.len()];
            for (index, size) in position.iter_mut().zip(&shape).rev() {
                (*index, flat) = (flat % size, flat / size);
            }
            source(&mut position);
            self.values[position.iter().zip(&self.shape).fold(0, |at, (i, size)| at * size + i)]
        });
        Self { values: values.collect(), shape }
    }
}

fn shape_of(rng: &mut Rng, mut len: usize) -> Vec<usize> {
    let mut shape = Vec::new();
    for _ in 0..rng.usize(..4) {
        let divisors: Vec<_> = (1..=len.max(3)).filter(|&size| len.is_multiple_of(size)).collect();
        let size = rng.choice(divisors).unwrap();
        shape.push(size);
        len /= size;
    }
    shape.push(len);
    rng.shuffle(&mut shape);
    shape
}

/// Takes one random view of both.
fn step<'p>(rng: &mut Rng, value: Value<'p>, array: &Array) -> (Value<'p>, Array) {
    let (mut shape, rank) = (array.shape.clone(), array.shape.len());
    let axis = rng.usize(..rank.max(1));
    let (size, may_grow) = (shape.get(axis).copied(), rank < 6 && array.values.len() < 500);
    match (rng.usize(..8), size) {
        (0, _) => {
            let mut order: Vec<_> = (0..rank).collect();
            rng.shuffle(&mut order);
            let source = |at: &mut Vec<usize>| {
                order.iter().zip(at.clone()).for_each(|(&axis, index)| at[axis] = index);
            };
            (value.permute(&order), array.take(order.iter().map(|&i| shape[i]).collect(), source))
        }
        (1, _) if rank >= 2 => {
            shape.swap(rank - 2, rank - 1);
            (value.transpose(), array.take(shape, |at| at.swap(rank - 2, rank - 1)))
        }
        (2, Some(size)) => {
            // Nothing comes of an empty view, so few are.
            shape[axis] = if size == 0 || rng.usize(..10) == 0 { 0 } else { rng.usize(1..=size) };
            let start = rng.usize(..=size - shape[axis]);
            (value.slice(axis, start..start + shape[axis]), array.take(shape, |i| i[axis] += start))
        }
        (3, Some(size @ 1..)) => {
            let index = rng.usize(..size);
            shape.remove(axis);
            (value.at(axis, index), array.take(shape, |at| at.insert(axis, index)))
        }
        (4, _) if may_grow => {
            let added = rng.usize(..2);
            shape.splice(..0, vec![1; added]);
            shape.iter_mut().filter(|size| **size == 1).for_each(|size| *size = rng.usize(1..4));
            let source = |at: &mut Vec<usize>| {
                *at = at[added..].iter().zip(&array.shape).map(|(i, size)| i % size).collect();
            };
            (value.broadcast(&shape), array.take(shape, source))
        }
        (5, Some(size @ 1..)) if may_grow => {
            let (length, apart) = (rng.usize(1..=size.min(5)), rng.usize(1..4));
            let starts = (0..size).step_by(apart).filter(|start| start + length <= size);
            shape.splice(axis..=axis, [starts.count(), length]);
            let source = |at: &mut Vec<usize>| at[axis] = at[axis] * apart + at.remove(axis + 1);
            (value.frames(axis, length, apart), array.take(shape, source))
        }
        _ => {
            let shape = shape_of(rng, array.values.len());
            (value.reshape(&*shape), Array { shape, values: array.values.clone() })
        }
    }
}

#[test]
fn any_chain_of_views_names_the_elements_that_copying_at_each_step_would() {
    let device = cpu();
    for seed in 0..500 {
        let (p, rng) = (ProgramBuilder::new(), &mut Rng::with_seed(seed));
        let len = rng.choice([1, 12, 24, 60, 64]).unwrap();
        let mut value = p.fill(I32, [len], "index(0)");
        let mut array = Array { shape: vec![len], values: (0..len as i32).collect() };
        for _ in 0..rng.usize(1..10) {
            (value, array) = step(rng, value, &array);
            assert_eq!(value.shape(), array.shape, "seed {seed}");
        }
        p.output("y", value);
        let program = Program::from_json(p.build().unwrap().to_json().unwrap()).unwrap();
        let mut harness = Harness::new(&program, &device, &Tensors::new()).unwrap();
        harness.run().unwrap();
        let y = harness.outputs().unwrap().get_as("y", I32, &array.shape).unwrap();
        assert_eq!(y.to_vec::<i32>().unwrap(), array.values, "seed {seed}");
    }
}
