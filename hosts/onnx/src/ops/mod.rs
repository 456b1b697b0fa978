//! The translation of each ONNX op into calls of the program builder.
//!
//! Each file has the table and the translations of one family. A translation checks the ranks that
//! it indexes by, and leaves the rest to the builder, whose mistakes become the node's error.

mod activations;
mod arrange;
mod attention;
mod conv;
mod einsum;
mod elementwise;
mod indexing;
mod layout;
mod loss;
mod matmul;
mod microsoft;
mod norm;
mod pool;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod shape;
mod signal;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(crate) use layout::{Arrange, axis_of, broadcast_shape};
pub(crate) use quantize::{Quantized, unpacked};
use stream_executor::Value;

use crate::error::{Checked, quoted};
use crate::graph::Attribute;
use crate::import::{Node, Slot};

/// The newest version of ONNX's own ops whose meaning is known here.
pub(crate) const NEWEST_OPSET: i64 = 29;

/// A node's outputs, from the first. One that nothing reads may be missing.
pub(crate) struct Outputs<'p>(pub Vec<Option<Slot<'p>>>);

pub(crate) type Lowered<'p> = Checked<Outputs<'p>>;

impl<'p> From<Slot<'p>> for Outputs<'p> {
    fn from(slot: Slot<'p>) -> Self {
        Self(vec![Some(slot)])
    }
}

impl<'p> From<Value<'p>> for Outputs<'p> {
    fn from(value: Value<'p>) -> Self {
        Slot::Computed(value).into()
    }
}

impl<'p, V: Into<Option<Value<'p>>>> FromIterator<V> for Outputs<'p> {
    fn from_iter<I: IntoIterator<Item = V>>(values: I) -> Self {
        Self(values.into_iter().map(|value| value.into().map(Slot::Computed)).collect())
    }
}

/// Where an op's results can be worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evaluation {
    OnDevice,
    /// Also on the host, so it may help to decide a shape. Its time is in proportion to its elements.
    Foldable,
    /// From the shapes of its inputs alone.
    FromShapes,
    /// By the importer, which walks its subgraphs.
    ControlFlow,
}

/// The type that an op takes its `f32` inputs in, when the model runs in 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Floats {
    /// 16 bits if an input has them, and all others are constants that fit.
    Follow,
    /// Always 16 bits, as for a product.
    Narrow,
    /// Always `f32`, since its results may be too large or need more bits.
    Wide,
    /// 16 bits if its first input has them, or is a table of weights.
    Table,
}

pub(crate) struct Op {
    /// The ops that share this entry, separated by spaces.
    names: &'static str,
    pub lower: for<'p> fn(&Node<'_, 'p>) -> Lowered<'p>,
    /// Each attribute that the translation understands, separated by spaces. One that has only some
    /// values lists them, as in `mode=edge|wrap`.
    attributes: &'static [&'static str],
    /// The inputs whose elements have to be known when the model is imported.
    pub static_inputs: &'static [usize],
    /// The inputs that may be constants of 4-bit integers.
    pub inputs_of_4_bits: &'static [usize],
    pub evaluation: Evaluation,
    pub floats: Floats,
}

const fn op(names: &'static str, lower: for<'p> fn(&Node<'_, 'p>) -> Lowered<'p>) -> Op {
    Op {
        names,
        lower,
        attributes: &[],
        static_inputs: &[],
        inputs_of_4_bits: &[],
        evaluation: Evaluation::OnDevice,
        floats: Floats::Follow,
    }
}

impl Op {
    const fn attributes(self, attributes: &'static [&'static str]) -> Self {
        Self { attributes, ..self }
    }

    const fn static_inputs(self, static_inputs: &'static [usize]) -> Self {
        Self { static_inputs, ..self }
    }

    const fn inputs_of_4_bits(self, inputs_of_4_bits: &'static [usize]) -> Self {
        Self { inputs_of_4_bits, ..self }
    }

    const fn evaluation(self, evaluation: Evaluation) -> Self {
        Self { evaluation, ..self }
    }

    const fn foldable(self) -> Self {
        self.evaluation(Evaluation::Foldable)
    }

    const fn floats(self, floats: Floats) -> Self {
        Self { floats, ..self }
    }

    /// The op of this name, which has its domain ahead of it unless that is ONNX's own.
    pub fn named(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<String, &Op>> = LazyLock::new(|| {
            let mut by_name = HashMap::new();
            for (prefix, families) in [("", STANDARD), ("com.microsoft.", microsoft::FAMILIES)] {
                for op in families.iter().copied().flatten() {
                    by_name.extend(
                        op.names.split_whitespace().map(|name| (format!("{prefix}{name}"), op)),
                    );
                }
            }
            by_name
        });
        BY_NAME.get(name).copied()
    }

    /// Says why it cannot have this attribute, if it cannot.
    pub fn accepts(&self, name: &str, value: &Attribute) -> Result<(), String> {
        let entries = self.attributes.iter().flat_map(|list| list.split_whitespace());
        let mut entries = entries.map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        let Some((_, choices)) = entries.find(|&(known, _)| known == name) else {
            return Err(format!("its attribute {} is not understood", quoted(name)));
        };
        let given = value.as_choice();
        if choices.is_empty() || choices.split('|').any(|choice| given.as_deref() == Some(choice)) {
            return Ok(());
        }
        let given = given.map_or("of another type".to_owned(), |given| quoted(&given));
        let choices = choices.replace('|', ", ");
        Err(format!("its `{name}` is {given}, and only [{choices}] are implemented"))
    }
}

const fn control_flow(name: &'static str) -> Op {
    op(name, |_| Ok(Outputs(Vec::new()))).evaluation(Evaluation::ControlFlow)
}

const CONTROL_FLOW: &[Op] = &[
    control_flow("If").attributes(&["then_branch else_branch"]).static_inputs(&[0]),
    control_flow("Loop").attributes(&["body"]).static_inputs(&[0, 1]),
    control_flow("Scan").attributes(&[
        "body num_scan_inputs scan_input_axes scan_input_directions",
        "scan_output_axes scan_output_directions",
    ]),
];

const STANDARD: &[&[Op]] = &[
    CONTROL_FLOW,
    activations::OPS,
    arrange::OPS,
    attention::OPS,
    conv::OPS,
    einsum::OPS,
    elementwise::OPS,
    indexing::OPS,
    loss::OPS,
    matmul::OPS,
    norm::OPS,
    pool::OPS,
    quantize::OPS,
    random::OPS,
    recurrent::OPS,
    reduce::OPS,
    resize::OPS,
    shape::OPS,
    signal::OPS,
];

/// Why there is no translation of the op of this name.
pub(crate) fn why_unknown(name: &str) -> &'static str {
    match name {
        "NonZero" | "Unique" | "Compress" | "NonMaxSuppression" | "ImageDecoder" => {
            "the shape of its result depends on computed data"
        }
        _ if name.contains("Sequence") => "it needs sequences",
        _ if name.starts_with("String") || name == "RegexFullMatch" => "it needs strings",
        _ => "this op is not implemented",
    }
}
