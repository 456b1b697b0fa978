//! The program that is being written, and the buffers that it has declared.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;

use stream_executor::program::Role;
use stream_executor::{DType, Layout, Program, ProgramBuilder, Tensor, Tensors, Value};
use xxhash_rust::xxh3::Xxh3Default;

use super::{ImportOptions, Known, Slot};
use crate::error::{Checked, require, unsupported};
use crate::graph::ValueId;
use crate::limits::MAX_DERIVED_BYTES;
use crate::model::{Contents, Port};
use crate::ops::{Arrange, Quantized, unpacked};

/// The state that counts executions, so that each gets new random numbers.
const EXECUTIONS: &str = "onnx:executions";
/// The bytes of known tensors that one import searches for patterns that only save time.
const MAX_SEARCHED_BYTES: usize = 1 << 26;

pub(super) struct Draft<'m, 'p> {
    pub builder: &'p ProgramBuilder,
    pub model: &'m Contents,
    pub options: &'m ImportOptions,
    declared: RefCell<HashMap<String, Value<'p>>>,
    constants: RefCell<Tensors>,
    /// The buffer of each output that has one.
    outputs: RefCell<HashMap<ValueId, String>>,
    executions: Cell<Option<Value<'p>>>,
    /// The random nodes so far. One in a loop counts once for each iteration.
    pub random_nodes: Cell<usize>,
    /// The bytes of the constants that nodes have read and the model does not store.
    derived_bytes: Cell<usize>,
    /// The bytes that have been [searched](Self::may_search).
    searched_bytes: Cell<usize>,
    /// Whether each stored tensor that has been looked at fits the narrow type.
    pub fitting: RefCell<HashMap<ValueId, bool>>,
    /// In 16 bits, the known tensor whose elements each of these values has. One that is too large to
    /// fold, such as a token that is repeated for a whole batch, is then narrowed as a small one is.
    pub rearranged: RefCell<HashMap<ValueId, Known>>,
    /// The integers that each result of a `DequantizeLinear` comes from.
    pub dequantized: RefCell<HashMap<ValueId, Quantized<'p>>>,
}

impl<'m, 'p> Draft<'m, 'p> {
    pub fn new(
        builder: &'p ProgramBuilder,
        model: &'m Contents,
        options: &'m ImportOptions,
    ) -> Self {
        Self {
            builder,
            model,
            options,
            declared: RefCell::default(),
            constants: RefCell::default(),
            outputs: RefCell::default(),
            executions: Cell::default(),
            random_nodes: Cell::default(),
            derived_bytes: Cell::default(),
            searched_bytes: Cell::default(),
            fitting: RefCell::default(),
            rearranged: RefCell::default(),
            dequantized: RefCell::default(),
        }
    }

    fn declare(&self, name: &str, role: Role, dtype: DType, shape: &[usize]) -> Value<'p> {
        let mut declared = self.declared.borrow_mut();
        *declared
            .entry(name.to_owned())
            .or_insert_with(|| self.builder.buffer(name, role, dtype, shape))
    }

    /// The slot as a value of the program, converted to `dtype`.
    pub fn value(&self, slot: &Slot<'p>, dtype: DType) -> Checked<Value<'p>> {
        let value = match slot {
            // A float is converted as it is loaded.
            Slot::Known(known) if slot.dtype().is_float() && dtype.is_float() => {
                self.constant(known, dtype)?
            }
            Slot::Known(known) => self.constant(known, slot.dtype())?,
            Slot::Input { name, layout } => {
                self.declare(name, Role::Input, layout.dtype, &layout.shape)
            }
            Slot::Computed(value) => *value,
        };
        Ok(value.in_type(dtype))
    }

    fn constant(&self, Known { tensor, stored }: &Known, dtype: DType) -> Checked<Value<'p>> {
        // Exporters store a scalar again for each use. Named by its value, it is one buffer, and the
        // compiler sees that two nodes compute the same.
        if let Some(id) = stored.filter(|_| tensor.len() > 1) {
            return Ok(self.stored_constant(tensor, id, dtype));
        }
        self.derived_bytes.set(self.derived_bytes.get() + tensor.len() * tensor.dtype().size());
        if self.derived_bytes.get() > MAX_DERIVED_BYTES {
            unsupported!(
                "the model needs more than {MAX_DERIVED_BYTES} bytes of derived constants"
            );
        }
        let mut hasher = Xxh3Default::new();
        (tensor.dtype(), tensor.shape(), tensor.bytes()?).hash(&mut hasher);
        Ok(self.named_constant(&format!("onnx:{:032x}:{dtype}", hasher.digest128()), tensor, dtype))
    }

    fn stored_constant(&self, tensor: &Tensor, ValueId(id): ValueId, dtype: DType) -> Value<'p> {
        let own = &self.model.values[id].name;
        let name = format!("onnx:{id}:{dtype}:{}", &own[..own.floor_char_boundary(200)]);
        self.named_constant(&name, tensor, dtype)
    }

    fn named_constant(&self, name: &str, tensor: &Tensor, dtype: DType) -> Value<'p> {
        self.constants.borrow_mut().insert(name, tensor.clone());
        self.declare(name, Role::Constant, dtype, tensor.shape())
    }

    /// The 4-bit integers of the stored tensor `id`, with a byte for each.
    pub fn unpack_4_bits(&self, packed: &Tensor, id: ValueId, layout: &Layout) -> Value<'p> {
        let mut numbers = unpacked(self.stored_constant(packed, id, DType::U8), 4, layout.len());
        if layout.dtype == DType::I8 {
            numbers =
                self.builder.map("bit_xor(x, 8) - 8", &[("x", numbers)]).dtype(DType::I8).emit();
        }
        numbers.reshape(&*layout.shape)
    }

    /// Whether there is time left to search `tensor` for a pattern. A loop could otherwise have one
    /// large tensor read in every iteration.
    pub fn may_search(&self, tensor: &Tensor) -> bool {
        let total = self.searched_bytes.get().saturating_add(tensor.len() * tensor.dtype().size());
        let is_allowed = total <= MAX_SEARCHED_BYTES;
        if is_allowed {
            self.searched_bytes.set(total);
        }
        is_allowed
    }

    /// The buffer of the model's input `input`, if the host has asked that it receive `output`, and
    /// nothing else reads it. It then holds that output.
    pub fn in_place(&self, input: ValueId, output: ValueId, layout: &Layout) -> Option<Value<'p>> {
        let Contents { graph, analysis, values, .. } = self.model;
        let mut carried = self.options.carried.iter();
        let is_carried =
            carried.any(|it| graph.inputs[it.input] == input && graph.outputs[it.output] == output);
        let are_ports = || graph.inputs.contains(&input) && graph.outputs.contains(&output);
        let is_wanted = is_carried || (self.options.updates_in_place && are_ports());
        if !is_wanted || !analysis.has_one_reader(input) {
            return None;
        }
        let name = &values[input.0].name;
        self.outputs.borrow_mut().insert(output, name.clone());
        Some(self.declare(name, Role::InOut, layout.dtype, &layout.shape))
    }

    /// The number of executions before this one, as an `i64` scalar.
    pub fn executions(&self) -> Value<'p> {
        let executions = self.declare(EXECUTIONS, Role::State, DType::I64, &[]);
        self.executions.set(Some(executions));
        executions
    }

    /// Makes `slot` the output `port`, which is the value `id`. Gives the name of its buffer.
    pub fn output(
        &self,
        port: &Port,
        id: ValueId,
        slot: &Slot<'p>,
        is_input: bool,
    ) -> Checked<String> {
        if let Some(name) = self.outputs.borrow().get(&id) {
            return Ok(name.clone());
        }
        let found = slot.dtype();
        let dtype = port.dtype.clone().unwrap_or(self.options.precision.model_type(found));
        let converts =
            self.options.precision.narrow_type().is_some() && found.is_float() && dtype.is_float();
        require!(found == dtype || converts, "it is declared as {dtype}, but is {found}");

        let name = if is_input { format!("onnx:output:{}", port.name) } else { port.name.clone() };
        self.builder.output(&name, self.value(slot, dtype)?);
        self.outputs.borrow_mut().insert(id, name.clone());
        Ok(name)
    }

    /// The program, and its constants.
    pub fn finish(self) -> Checked<(Program, Tensors)> {
        if let Some(executions) = self.executions.get() {
            self.builder.map("x + 1", &[("x", executions)]).emit_into(executions);
        }
        Ok((self.builder.build()?, self.constants.into_inner()))
    }
}
