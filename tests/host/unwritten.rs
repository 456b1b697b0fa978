//! Reads of elements that no thunk wrote.

use std::collections::BTreeSet;

use fastrand::Rng;
use stream_executor::DType::{C64, F32, I32};
use stream_executor::program::Role;
use stream_executor::{
    Activation, Combine, Error, Kind, Layout, Program, ProgramBuilder, Tensors, Value,
};

use crate::support::cpu;

/// Why the program that `write` adds is refused, if it is. It gets a `[4, 4]` buffer whose last
/// column is unwritten.
fn refusal(write: impl for<'p> FnOnce(&'p ProgramBuilder, Value<'p>)) -> Option<String> {
    let p = ProgramBuilder::new();
    let padded = p.buffer("padded", Role::Temp, F32, [4, 4]);
    padded.slice(1, 0..3).assign(p.input("x", F32, [4, 3]));
    write(&p, padded);
    p.build().err().map(|error| error.to_string())
}

#[test]
fn the_error_names_the_line_the_thunk_the_operand_the_element_and_the_result() {
    let message = refusal(|p, padded| p.output("y", padded.softmax().at(0, 2))).unwrap();
    assert!(message.contains(&format!("{}:{}:", file!(), line!() - 1)), "{message}");
    let expected = "thunk 1 (softmax): `x` reads element [2, 3] of `padded`, which no earlier \
                    thunk wrote, and its value reaches the output `y`";
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_file_is_refused_in_the_same_way() {
    let file = r#"{"version": 1,
        "buffers": {"t": {"dtype": "i32", "shape": [3]},
                    "y": {"dtype": "i32", "shape": [3], "role": "output"}},
        "thunks": [{"op": "map", "expr": "1", "out": {"buffer": "t", "shape": [2]}},
                   {"op": "map", "expr": "a", "inputs": {"a": "t"}, "out": "y"}]}"#;
    let Err(Error::InvalidProgram { place, reason, .. }) = Program::from_json(file) else {
        panic!()
    };
    assert_eq!(place, "thunk 1 (map)");
    assert!(reason.starts_with("`inputs.a` reads element [2] of `t`"), "{reason}");
}

#[test]
fn an_unwritten_element_may_reach_no_buffer_that_outlasts_the_execution() {
    let state = refusal(|p, padded| p.state("s", F32, [4]).assign(padded.sum([1])));
    assert!(state.unwrap().contains("the state `s`"));
    let inout = refusal(|p, padded| p.inout("c", F32, [4, 4]).assign(padded));
    assert!(inout.unwrap().contains("the inout `c`"));
    assert!(refusal(|p, padded| p.output("token", padded.argmax(1).at(0, 0))).is_some());
}

#[test]
fn a_program_whose_results_are_defined_is_accepted() {
    type Write = for<'p> fn(&'p ProgramBuilder, Value<'p>);
    let programs: &[Write] = &[
        |p, padded| p.output("partly written", padded),
        |_, padded| _ = padded.softmax(),
        |p, padded| p.output("sliced off", padded.map("exp(x)").slice(1, 0..3)),
        |p, padded| p.output("selected", padded.map("select(index(1) < 3, x, 0)")),
        |p, padded| p.output("compared", padded.map("(x > 0) * (index(1) < 3)")),
        |p, padded| p.output("to the power 0", padded.map("pow(x, 0)")),
        |p, padded| p.output("not named", padded.map("index(0)")),
        |p, padded| p.output("masked", padded.cast(I32).map("x * (index(1) < 3)")),
        |p, padded| p.output("best of one", padded.reshape([16, 1]).argmax(1)),
        |p, padded| p.output("gathered", padded.transpose().gather(p.input("i", I32, [2]))),
        |p, padded| {
            let w = p.input("w", F32, [4, 4]);
            p.output("beta 0", w.matmul(w).plus(padded).beta(0.0).emit());
            p.output("other rows", padded.transpose().matmul(w).emit().slice(0, 0..3));
        },
        |p, padded| {
            let keys = padded.transpose().reshape([1, 4, 1, 4]);
            let attention = p.input("q", F32, [1, 1, 1, 4]).attention(keys, keys);
            p.output("short", attention.lengths(p.input("lengths", I32, [1])).emit());
        },
        |p, padded| {
            let pool = padded.reshape([4, 4, 1]).avg_pool([1]).stride([2]);
            p.output("stepped over", pool.emit());
        },
        |p, padded| {
            let y = padded * 2.0;
            p.map("0", &[]).emit_into(y.at(1, 3));
            p.output("overwritten", y);
        },
        |p, padded| {
            let y = padded.transpose().copy();
            y.scatter(p.input("i", I32, [1]), p.input("row", F32, [1, 4]));
            p.output("scattered over", y);
        },
        |p, padded| {
            let y = p.temp(F32, [4]);
            p.custom_call(&Kind::new("own"), "trim").read("x", padded).write("out", y).emit();
            p.output("read by a plugin", y);
        },
    ];
    for (number, &write) in programs.iter().enumerate() {
        assert_eq!(refusal(write), None, "program {number}");
    }
}

#[test]
fn each_part_of_a_complex_element_counts_by_itself() {
    let build = |parts: &[usize]| {
        let p = ProgramBuilder::new();
        let z = p.temp(C64, [2, 4]);
        z.at(0, 0).assign(p.input("first", C64, [4]));
        for &part in parts {
            p.map("1", &[]).emit_into(z.as_real().at(0, 1).at(1, part));
        }
        p.output("y", z.copy());
        p.build()
    };
    build(&[0, 1]).unwrap();
    for part in [0, 1] {
        assert!(build(&[part]).unwrap_err().to_string().contains("element [1, 0]"));
    }
}

#[test]
fn one_missing_element_of_a_huge_buffer_is_found_behind_many_thunks() {
    const ROWS: usize = 1 << 30;
    let build = |written_rows: usize| {
        let p = ProgramBuilder::new();
        let pairs = p.temp(F32, [ROWS, 2]);
        p.map("1", &[]).emit_into(pairs.at(1, 0));
        p.map("2", &[]).emit_into(pairs.at(1, 1).slice(0, 0..written_rows));
        let chain = (0..20_000).fold(pairs.reshape([2 * ROWS]), |x, _| x + 1.0);
        p.output("y", chain);
        p.build()
    };
    build(ROWS).unwrap();
    let message = build(ROWS - 1).unwrap_err().to_string();
    assert!(message.contains(&format!("element [{}, 1]", ROWS - 1)), "{message}");
}

#[test]
fn a_search_that_cannot_finish_accepts_the_read_and_leaves_later_ones_checked() {
    let harmless = |p: &ProgramBuilder| {
        let wide = p.temp(F32, [1 << 20, 1 << 20]);
        p.map("1", &[]).emit_into(wide.at(1, 0));
        for number in 0..100 {
            p.output(&format!("y{number}"), (wide + 1.0).at(1, 0));
        }
    };
    assert_eq!(refusal(|p, _| harmless(p)), None);
    let wrong = refusal(|p, padded| {
        harmless(p);
        p.output("y", padded + 1.0);
    });
    assert!(wrong.is_some());
}

/// A thunk or two over operands of the given shapes.
struct Case {
    shapes: &'static [&'static [usize]],
    op: for<'p> fn(&[Value<'p>]) -> Value<'p>,
}

const CASES: &[Case] = &[
    Case {
        shapes: &[&[2, 2, 3], &[3, 2], &[2, 2, 2], &[2]],
        op: |x| x[0].matmul(x[1]).plus(x[2]).bias(x[3]).activation(Activation::Relu).emit(),
    },
    Case {
        shapes: &[&[1, 6, 2], &[4, 2, 1], &[4], &[1, 2, 4]],
        op: |x| {
            let conv = x[0].conv(x[1]).groups(2).stride([2]).dilation([2]);
            conv.bias(x[2]).residual(x[3]).emit()
        },
    },
    Case { shapes: &[&[2, 7, 1]], op: |x| x[0].max_pool([2]).stride([3]).pad(1).emit() },
    Case { shapes: &[&[1, 3, 3, 2]], op: |x| x[0].avg_pool([2, 1]).stride([1, 2]).emit() },
    Case {
        shapes: &[&[2, 3], &[2, 3], &[3], &[3]],
        op: |x| x[0].rms_norm().residual(x[1]).scale(x[2]).bias(x[3]).emit(),
    },
    Case {
        shapes: &[&[2, 3]],
        op: |x| {
            let sum = x[0].builder().temp(F32, [2, 3]);
            _ = x[0].layer_norm().sum_into(sum).emit();
            sum
        },
    },
    Case { shapes: &[&[2, 3]], op: |x| x[0].transpose().log_softmax() },
    Case {
        shapes: &[&[1, 2, 4, 1], &[1, 3, 2, 1], &[1, 3, 2, 2]],
        op: |x| x[0].attention(x[1], x[2]).causal().emit(),
    },
    Case {
        shapes: &[&[2, 2, 1, 2], &[2, 2, 1, 2], &[2, 2, 1, 2]],
        op: |x| x[0].attention(x[1], x[2]).emit(),
    },
    Case { shapes: &[&[2, 4]], op: |x| x[0].rfft(1).fft(2).as_real() },
    Case { shapes: &[&[2, 4]], op: |x| x[0].rfft(1).irfft(1, 4) },
    Case { shapes: &[&[2, 3, 2]], op: |x| x[0].min([0, 2]) },
    Case { shapes: &[&[7]], op: |x| x[0].frames(0, 3, 2).mean([1]) },
    Case { shapes: &[&[3]], op: |x| x[0].all_reduce(Combine::Sum).all_gather(1).broadcast_from(0) },
    Case {
        shapes: &[&[2, 1], &[3]],
        op: |x| {
            let expr = "max(pow(relu(a), 2), 0) / select(a > 0, floor(b), min(tanh(b), 1))";
            x[0].builder().map(expr, &[("a", x[0]), ("b", x[1])]).emit()
        },
    },
];

impl Case {
    fn len(&self, operand: usize) -> usize {
        self.shapes[operand].iter().product()
    }

    /// The flat result, with the flat `value` as one operand and ones for the others.
    fn apply<'p>(&self, operand: usize, value: Value<'p>) -> Value<'p> {
        let p = value.builder();
        let mut operands: Vec<_> =
            self.shapes.iter().map(|&shape| p.fill(F32, shape, "1")).collect();
        operands[operand] = value.reshape(self.shapes[operand]);
        let result = (self.op)(&operands);
        result.reshape([result.layout().len()])
    }

    /// Which elements of the result are NaN on the CPU, when one element of an operand is.
    fn reached_by_nan(&self, operand: usize, element: usize) -> Vec<bool> {
        let p = ProgramBuilder::new();
        let expr = format!("select(index(0) == {element}, 0 / 0, 1)");
        let result = self.apply(operand, p.fill(F32, [self.len(operand)], &expr));
        p.output("y", result);
        let device = cpu();
        let mut executable = p.build().unwrap().initialize(&device, &Tensors::new()).unwrap();
        let mut y = device.zeros(F32, result.layout().len()).unwrap();
        executable.execute(&device.stream().unwrap(), &[], &mut [("y", &mut y)]).unwrap();
        y.to_vec::<f32>().unwrap().into_iter().map(f32::is_nan).collect()
    }

    /// Whether it is an error to keep the element `kept` of the result, when one element of an
    /// operand is unwritten.
    fn is_refused(&self, operand: usize, element: usize, kept: usize) -> bool {
        let p = ProgramBuilder::new();
        let len = self.len(operand);
        let value = p.temp(F32, [len]);
        p.map("1", &[]).emit_into(value.slice(0, 0..element));
        p.map("1", &[]).emit_into(value.slice(0, element + 1..len));
        p.output("y", self.apply(operand, value).at(0, kept));
        let Err(error) = p.build() else { return false };
        assert!(error.to_string().contains("reads element"), "{error}");
        true
    }
}

#[test]
fn each_op_is_refused_only_where_a_nan_really_reaches_the_result() {
    for (number, case) in CASES.iter().enumerate() {
        for operand in 0..case.shapes.len() {
            let mut refusals = 0;
            for element in 0..case.len(operand) {
                for (kept, is_nan) in case.reached_by_nan(operand, element).into_iter().enumerate()
                {
                    if case.is_refused(operand, element, kept) {
                        assert!(is_nan, "case {number}, operand {operand}: {element} to {kept}");
                        refusals += 1;
                    }
                }
            }
            assert!(refusals > 0, "case {number}, operand {operand}");
        }
    }
}

/// The elements in each buffer of a random program.
const LEN: usize = 16;

/// A read of an unwritten element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Read {
    position: usize,
    buffer: usize,
    element: usize,
}

/// For each element, `None` if it is unwritten, else the unwritten reads that its value comes from.
type Model = Vec<Vec<Option<BTreeSet<Read>>>>;

/// A random matrix within a buffer. One that is only read may repeat elements.
fn random_view(rng: &mut Rng, shape: [usize; 2], is_written: bool) -> Layout {
    loop {
        let view = Layout::strided(F32, shape, [rng.usize(..7), rng.usize(..7)]);
        if view.span() <= LEN && (!is_written || view.is_writable()) {
            let offset = rng.usize(..=LEN - view.span());
            return view.at(offset);
        }
    }
}

fn element_at(view: &Layout, row: usize, column: usize) -> usize {
    view.offset + row * view.strides[0] + column * view.strides[1]
}

/// Adds a random fill, sum or product as the thunk at `position`, and runs it on the model.
fn add_random_thunk(rng: &mut Rng, position: usize, buffers: &[Value<'_>], model: &mut Model) {
    let p = buffers[0].builder();
    // Each buffer gets a fill before anything reads it.
    let is_first_write = position < buffers.len();
    let target = if is_first_write { position } else { rng.usize(..buffers.len()) };
    let [rows, columns, depth] = [(); 3].map(|()| rng.usize(1..=4));
    let out_view = random_view(rng, [rows, columns], true);
    let out = buffers[target].view(out_view.clone());

    let is_fill = is_first_write || rng.u8(..3) > 0;
    let is_product = rng.bool();
    let shapes = if is_product { [[rows, depth], [depth, columns]] } else { [[rows, columns]; 2] };
    let mut views = shapes.map(|shape| random_view(rng, shape, false));
    let mut sources = [(); 2].map(|()| (target + rng.usize(1..buffers.len())) % buffers.len());
    if !is_product && rng.u8(..4) == 0 {
        views[0] = out_view.clone();
        sources[0] = target;
    }
    let [a, b] = [0, 1].map(|side| buffers[sources[side]].view(views[side].clone()));
    if is_fill {
        p.map("1", &[]).emit_into(out);
    } else if is_product {
        a.matmul(b).emit_into(out);
    } else {
        p.map("a + b", &[("a", a), ("b", b)]).emit_into(out);
    }

    let before = model.clone();
    let origins_of = |side: usize, row: usize, column: usize| {
        let buffer = sources[side];
        let element = element_at(&views[side], row, column);
        let unwritten = || BTreeSet::from([Read { position, buffer, element }]);
        before[buffer][element].clone().unwrap_or_else(unwritten)
    };
    for row in 0..rows {
        for column in 0..columns {
            let mut origins = BTreeSet::new();
            if !is_fill && is_product {
                for inner in 0..depth {
                    origins.extend(origins_of(0, row, inner));
                    origins.extend(origins_of(1, inner, column));
                }
            } else if !is_fill {
                origins.extend(origins_of(0, row, column));
                origins.extend(origins_of(1, row, column));
            }
            model[target][element_at(&out_view, row, column)] = Some(origins);
        }
    }
}

#[test]
fn random_programs_are_refused_exactly_when_a_model_of_every_element_says_so() {
    let mut refused = 0;
    let mut accepted_with_garbage = 0;
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let p = ProgramBuilder::new();
        let roles = [Role::Output, Role::Temp, Role::Temp];
        let buffers = [0, 1, 2].map(|n| p.buffer(&format!("b{n}"), roles[n], F32, [LEN]));
        let mut model: Model = vec![vec![None; LEN]; buffers.len()];
        for position in 0..rng.usize(4..30) {
            add_random_thunk(&mut rng, position, &buffers, &mut model);
        }

        let origins_in = |buffer: usize| model[buffer].iter().flatten().flatten();
        let Some(first) = origins_in(0).min() else {
            p.build().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            accepted_with_garbage += usize::from(origins_in(1).next().is_some());
            continue;
        };
        let Err(error) = p.build() else { panic!("seed {seed}: {first:?} was missed") };
        let message = error.to_string();
        assert!(message.contains(&format!("thunk {} ", first.position)), "seed {seed}: {message}");
        let is_named = |read: &Read| {
            let witness = format!("element [{}] of `b{}`", read.element, read.buffer);
            read.position == first.position && message.contains(&witness)
        };
        assert!(origins_in(0).any(is_named), "seed {seed}: {message}");
        refused += 1;
    }
    assert!(refused > 500 && accepted_with_garbage > 200, "{refused}, {accepted_with_garbage}");
}
