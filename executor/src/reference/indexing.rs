//! The gathers and the scatters.

use stream_executor_sdk::expr::Binary;
use stream_executor_sdk::ops::{Indexing, ScatterMode};

use super::array::positions;
use super::expr::binary;
use super::{Array, Operands};
use crate::{Layout, Result};

/// The element of the table that an element of the list goes with.
#[derive(Clone, Copy)]
struct Choice {
    /// Its row-major position, with each coordinate clamped into range.
    position: usize,
    is_in_range: bool,
}

fn choices(operands: &Operands<'_>, op: &Indexing) -> Vec<Choice> {
    let table = Layout::dense(op.table.dtype, op.table.shape.clone());
    let along_list = |strides| Layout::strided(table.dtype, op.list.shape.clone(), strides);
    let starts = positions(&along_list(op.table_strides(&table)));
    let mut choices: Vec<_> =
        starts.into_iter().map(|position| Choice { position, is_in_range: true }).collect();

    for (coordinate, axis) in op.indexed.clone().enumerate() {
        let mut indices = op.indices.clone();
        let offset = indices.offset + coordinate * op.coordinate_stride;
        indices.layout = along_list(op.index_strides.clone()).at(offset);
        let size = table.shape[axis] as i128;
        for (choice, index) in choices.iter_mut().zip(operands.load(&indices, Array::integer)) {
            let index = if op.from_end && index < 0 { index + size } else { index };
            choice.is_in_range &= (0..size).contains(&index);
            choice.position += index.min(size - 1).max(0) as usize * table.strides[axis];
        }
    }
    choices
}

pub(super) fn apply(operands: &mut Operands<'_>, op: &Indexing) -> Result<()> {
    let choices = choices(operands, op);
    let mut table = operands.load(&op.table, Array::number);
    let Some(mode) = op.scatter else {
        let out = choices.iter().map(|choice| table[choice.position]);
        operands.store(&op.list, out, Array::set_number);
        return Ok(());
    };

    let dtype = op.table.dtype.arithmetic();
    for (choice, update) in choices.into_iter().zip(operands.load(&op.list, Array::number)) {
        if !choice.is_in_range {
            continue;
        }
        let element = &mut table[choice.position];
        *element = match mode {
            ScatterMode::Replace => update,
            ScatterMode::Add => binary(Binary::Add, *element, update, dtype)?,
            ScatterMode::Multiply => binary(Binary::Multiply, *element, update, dtype)?,
            ScatterMode::Max => binary(Binary::Max, *element, update, dtype)?,
            ScatterMode::Min => binary(Binary::Min, *element, update, dtype)?,
        };
    }
    operands.store(&op.table, table, Array::set_number);
    Ok(())
}
