//! `RNN`, `GRU` and `LSTM`, written out step by step.
//!
//! One product takes the inputs of all steps. Each step then adds a product with the state, and a
//! few maps.

use stream_executor::{Program, Value};

use super::activations::Activation;
use super::layout::Arrange;
use super::matmul::as_rows;
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require, unsupported};
use crate::import::{Node, literal};

const COMMON: &str = "activations activation_alpha activation_beta clip hidden_size layout \
                      direction=forward|reverse|bidirectional";
/// A step adds fewer thunks than this, in both directions together.
const THUNKS_PER_STEP: usize = 24;

pub(super) const OPS: &[Op] = &[
    op("RNN", recurrent).attributes(&[COMMON]).floats(Floats::Narrow),
    op("GRU", recurrent).attributes(&[COMMON, "linear_before_reset"]).floats(Floats::Narrow),
    op("LSTM", recurrent).attributes(&[COMMON, "input_forget"]).floats(Floats::Narrow),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Rnn,
    Gru,
    Lstm,
}

impl Kind {
    fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Rnn => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }
}

/// The activations of all directions, each with its share of the parameters.
fn activations<'a>(
    node: &Node<'a, '_>,
    kind: Kind,
    directions: usize,
) -> Checked<Vec<Activation<'a>>> {
    let defaults = kind.default_activations().repeat(directions);
    let names = node
        .texts("activations")?
        .map_or(defaults.clone(), |it| it.iter().map(String::as_str).collect());
    require!(names.len() >= defaults.len(), "it needs {} activations", defaults.len());
    let mut alphas = node.float_list("activation_alpha")?.into_iter();
    let mut betas = node.float_list("activation_beta")?.into_iter();
    let with_parameters = |name| {
        let count = Activation::parameters(name);
        let alpha = if count > 0 { alphas.next() } else { None };
        Activation { name, alpha, beta: if count > 1 { betas.next() } else { None } }
    };
    Ok(names.into_iter().map(with_parameters).collect())
}

/// The state between two steps, each `[batch, hidden]`. Only an LSTM changes `cell`.
#[derive(Clone, Copy)]
struct State<'p> {
    hidden: Value<'p>,
    cell: Value<'p>,
}

/// The layer of one direction.
struct Cell<'a, 'p> {
    node: &'a Node<'a, 'p>,
    kind: Kind,
    size: usize,
    activations: &'a [Activation<'a>],
    /// `[gates * hidden, hidden]`.
    recurrence: Value<'p>,
    /// The bias of the product with the state, for a GRU. Others have it in their inputs' product.
    recurrent_bias: Value<'p>,
    /// `[3, hidden]`.
    peepholes: Option<Value<'p>>,
}

impl<'p> Cell<'_, 'p> {
    /// The text for activation number `which` of `sum`, within the node's `clip`.
    fn gate(&self, which: usize, sum: &str) -> Checked<String> {
        let sum = match self.node.optional_float("clip")?.map(literal) {
            Some(bound) => format!("min(max({sum}, -{bound}), {bound})"),
            None => format!("({sum})"),
        };
        Ok(format!("({})", self.activations[which].of(&sum)?))
    }

    /// The part of the last axis that belongs to one gate.
    fn part(&self, gates: Value<'p>, gate: usize) -> Value<'p> {
        gates.slice(gates.rank().saturating_sub(1), gate * self.size..(gate + 1) * self.size)
    }

    /// One step, from the product of its input. It writes the new hidden state to `out`.
    fn step(&self, input: Value<'p>, state: State<'p>, out: Value<'p>) -> Checked<State<'p>> {
        let builder = self.node.builder();
        let mut cell = state.cell;
        let gates = || state.hidden.linear(self.recurrence).plus(input).emit();
        match self.kind {
            Kind::Rnn => builder.map(&self.gate(0, "x")?, &[("x", gates())]).emit_into(out),
            Kind::Gru => self.gru(input, state.hidden, out)?,
            Kind::Lstm => cell = self.lstm(gates(), cell, out)?,
        }
        Ok(State { hidden: out, cell })
    }

    /// Gives the new cell. The gates are in the order input, output, forget, candidate.
    fn lstm(&self, gates: Value<'p>, cell: Value<'p>, out: Value<'p>) -> Checked<Value<'p>> {
        let builder = self.node.builder();
        let [i, o, f, g] = [0, 1, 2, 3].map(|gate| self.part(gates, gate));
        let peeking = |gate: &str| match self.peepholes {
            Some(_) => self.gate(0, &format!("{gate} + p{gate} * c")),
            None => self.gate(0, gate),
        };
        let peephole = |name, row| self.peepholes.map(|all| (name, all.at(0, row)));

        let input = peeking("i")?;
        let forget =
            if self.node.flag("input_forget")? { format!("(1 - {input})") } else { peeking("f")? };
        let mut inputs = vec![("i", i), ("f", f), ("g", g), ("c", cell)];
        inputs.extend(peephole("pi", 0).into_iter().chain(peephole("pf", 2)));
        let text = format!("{forget} * c + {input} * {}", self.gate(1, "g")?);
        let cell = builder.map(&text, &inputs).dtype(cell.dtype()).emit();

        let mut inputs = vec![("o", o), ("c", cell)];
        inputs.extend(peephole("po", 1));
        builder
            .map(&format!("{} * ({})", peeking("o")?, self.activations[2].of("c")?), &inputs)
            .emit_into(out);
        Ok(cell)
    }

    /// The gates are in the order update, reset, candidate.
    fn gru(&self, input: Value<'p>, hidden: Value<'p>, out: Value<'p>) -> Checked {
        let builder = self.node.builder();
        let product = |state: Value<'p>, gates: std::ops::Range<usize>| {
            let rows = gates.start * self.size..gates.end * self.size;
            state
                .linear(self.recurrence.slice(0, rows.clone()))
                .bias(self.recurrent_bias.slice(0, rows))
                .emit()
        };
        let resets_product = self.node.flag("linear_before_reset")?;
        let of_state = product(hidden, 0..if resets_product { 3 } else { 2 });
        let mut inputs =
            vec![("h", hidden), ("xr", self.part(input, 1)), ("hr", self.part(of_state, 1))];
        let reset = self.gate(0, "xr + hr")?;

        let candidate = if resets_product {
            inputs.push(("hn", self.part(of_state, 2)));
            format!("xn + {reset} * hn")
        } else {
            let reset_state = builder.map(&format!("{reset} * h"), &inputs).emit();
            inputs.push(("hn", product(reset_state, 2..3)));
            "xn + hn".to_owned()
        };
        inputs.extend([
            ("xz", self.part(input, 0)),
            ("hz", self.part(of_state, 0)),
            ("xn", self.part(input, 2)),
        ]);
        let update = self.gate(0, "xz + hz")?;
        builder
            .map(&format!("(1 - {update}) * {} + {update} * h", self.gate(1, &candidate)?), &inputs)
            .emit_into(out);
        Ok(())
    }

    /// Runs over `inputs`, `[steps, batch, gates * hidden]`, in the order of `steps`. A sequence
    /// that is past its length keeps its state, and gives zeros.
    fn run(
        &self,
        inputs: Value<'p>,
        steps: impl Iterator<Item = usize>,
        lengths: Option<Value<'p>>,
        mut state: State<'p>,
        out: Value<'p>,
    ) -> Checked<State<'p>> {
        let builder = self.node.builder();
        for step in steps {
            let input = inputs.at(0, step);
            let out = out.at(0, step);
            let Some(lengths) = lengths else {
                state = self.step(input, state, out)?;
                continue;
            };
            let next = self.step(input, state, builder.temp(out.dtype(), out.shape()))?;
            let at = self.node.constant(&[], &[step as i64])?;
            let choose = |new: Value<'p>, old: Option<Value<'p>>| {
                let mut inputs = vec![("step", at), ("length", lengths.unsqueeze(1)), ("new", new)];
                inputs.extend(old.map(|old| ("old", old)));
                let text = format!(
                    "select(step < length, new, {})",
                    if old.is_some() { "old" } else { "0" }
                );
                builder.map(&text, &inputs).dtype(new.dtype())
            };
            choose(next.hidden, None).emit_into(out);
            state.hidden = choose(next.hidden, Some(state.hidden)).emit();
            if self.kind == Kind::Lstm {
                state.cell = choose(next.cell, Some(state.cell)).emit();
            }
        }
        Ok(state)
    }
}

fn recurrent<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let kind = match node.op() {
        "RNN" => Kind::Rnn,
        "GRU" => Kind::Gru,
        _ => Kind::Lstm,
    };
    let builder = node.builder();
    let is_batch_first = node.flag("layout")?;
    let time_first = |x: Value<'p>| if is_batch_first { x.move_axis(0, 1) } else { x };
    let x = time_first(node.floats(0, 3..=3)?);
    let (steps, batch) = (x.shape()[0], x.shape()[1]);
    let [directions, width, size] = node.axes(2)?;
    let direction = node.text("direction", "forward")?;
    require!(
        directions == 1 + usize::from(direction == "bidirectional")
            && width == kind.gates() * size
            && node.size("hidden_size", size)? == size,
        "its recurrent weights cannot have the shape {:?}",
        node.shape(2)?
    );
    if builder.thunk_count() + steps * THUNKS_PER_STEP > Program::MAX_THUNKS {
        unsupported!(
            "its {steps} steps would pass the limit of {} thunks; give it fewer at a time",
            Program::MAX_THUNKS
        );
    }

    let dtype = x.dtype();
    let activations = activations(node, kind, directions)?;
    let or_zeros = |given: Option<Value<'p>>, shape: &[usize]| {
        given.unwrap_or_else(|| builder.fill(dtype, shape, "0"))
    };
    let biases =
        or_zeros(node.optional(3)?, &[directions, 2 * width]).reshape([directions, 2, width]);
    let lengths = node.has(4).then(|| node.ranked(4, 1..=1)).transpose()?;
    let initial = |input| {
        Ok::<_, crate::error::Refusal>(or_zeros(
            node.optional(input)?.map(time_first),
            &[directions, batch, size],
        ))
    };
    let hidden = initial(5)?;
    // The cell is a running sum, so it keeps the bits of one.
    let cell = if kind == Kind::Lstm { initial(6)?.cast(dtype.accumulator()) } else { hidden };
    let peepholes = if kind == Kind::Lstm { node.optional(7)? } else { None };

    let out = builder.temp(dtype, [steps, batch, directions, size]);
    let last = [(); 2].map(|()| builder.temp(dtype, [directions, batch, size]));
    for (number, activations) in
        activations.chunks(kind.default_activations().len()).take(directions).enumerate()
    {
        let own = biases.at(0, number);
        let layer = Cell {
            node,
            kind,
            size,
            activations,
            recurrence: node.input(2)?.at(0, number),
            recurrent_bias: own.at(0, 1),
            peepholes: peepholes.map(|all| all.at(0, number).reshape([3, size])),
        };
        let bias = if kind == Kind::Gru { own.at(0, 0) } else { own.at(0, 0) + own.at(0, 1) };
        let weights = node.ranked(1, 3..=3)?.at(0, number);
        let inputs = as_rows(x, |rows| rows.linear(weights).bias(bias).emit());
        builder.check()?;

        let is_backward = number == 1 || direction == "reverse";
        let order = (0..steps).map(|step| if is_backward { steps - 1 - step } else { step });
        let start = State { hidden: hidden.at(0, number), cell: cell.at(0, number) };
        let end = layer.run(inputs, order, lengths, start, out.at(2, number))?;
        last[0].at(0, number).assign(end.hidden);
        last[1].at(0, number).assign(end.cell);
    }
    if steps == 0 {
        builder.map("0", &[]).emit_into(out);
    }
    let out = if is_batch_first { out.move_axis(0, 1) } else { out.move_axis(2, 1) };
    Ok([out, time_first(last[0]), time_first(last[1])].into_iter().collect())
}
