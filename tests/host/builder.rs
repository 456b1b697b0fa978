use stream_executor::DType::{C64, F16, F32, I32};
use stream_executor::program::Role;
use stream_executor::{Error, Layout, Program, ProgramBuilder, Tensors, Value};
use stream_executor_examples::Harness;

use crate::support::{cpu, every_kind};

/// What `view` makes of the numbers from 0 to 23, in the shape `[2, 3, 4]`.
fn seen(view: impl Fn(Value<'_>) -> Value<'_>) -> Vec<i32> {
    let p = ProgramBuilder::new();
    p.output("y", view(p.fill(I32, [24], "index(0)").reshape([2, 3, 4])));
    // Going through the JSON form checks that it keeps each view.
    let program = Program::from_json(p.build().unwrap().to_json().unwrap()).unwrap();
    let mut harness = Harness::new(&program, &cpu(), &Tensors::new()).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap()
}

#[test]
fn views_name_the_elements_that_numpy_would() {
    assert_eq!(seen(|x| x.at(0, 1).slice(1, 1..3)), [13, 14, 17, 18, 21, 22]);
    assert_eq!(seen(|x| x.permute([2, 0, 1]).at(0, 3)), [3, 7, 11, 15, 19, 23]);
    assert_eq!(seen(|x| x.at(0, 0).transpose().reshape([2, 6]).at(0, 1)), [2, 6, 10, 3, 7, 11]);
    assert_eq!(seen(|x| x.slice(2, 0..2).reshape([3, 1, 2, 2]).at(0, 1)), [8, 9, 12, 13]);
    assert_eq!(seen(|x| x.reshape([24]).frames(0, 3, 10)), [0, 1, 2, 10, 11, 12, 20, 21, 22]);
    assert_eq!(seen(|x| x.at(2, 1).at(1, 0).broadcast([2, 2])), [1, 13, 1, 13]);
    assert_eq!(
        seen(|x| 2.0 * x.at(0, 0).at(0, 0) - x.at(0, 1).at(0, 0) + -1.0),
        [-13, -12, -11, -10]
    );
}

#[test]
fn result_shapes_and_types_are_inferred() {
    let p = ProgramBuilder::new();
    let (image, of) =
        (p.input("image", F16, [2, 9, 12, 4]), |value: Value<'_>| (value.dtype(), value.shape()));
    let filters = p.constant("w", F16, [6, 3, 2, 2]);
    let conv = image
        .conv(filters)
        .groups(2)
        .stride([2, 1])
        .dilation([1, 3])
        .padding([[1, 0], [0, 0]])
        .emit();
    assert_eq!(of(conv), (F16, vec![2, 4, 9, 6]));
    assert_eq!(of(image.avg_pool([3, 3]).stride([3, 3]).emit()), (F16, vec![2, 3, 4, 4]));
    assert_eq!(
        of(image.matmul(p.constant("m", F16, [9, 4, 5])).widen().emit()),
        (F32, vec![2, 9, 12, 5])
    );
    assert_eq!(of(image.cast(F32).transpose().rfft(2)), (C64, vec![2, 9, 4, 7]));
    assert_eq!(of(image.argmax(1)), (I32, vec![2, 12, 4]));
    assert_eq!(of(image * p.input("scale", F32, [9, 1, 1])), (F32, vec![2, 9, 12, 4]));
    p.build().unwrap();
}

#[test]
fn the_first_mistake_is_reported_with_its_line() {
    let p = ProgramBuilder::new();
    let x = p.input("x", F32, [2, 3]);
    let (wrong, line) = (x.matmul(x).named("scores").emit(), line!());
    p.output(
        "y",
        wrong.transpose().conv(x).pad(1).emit().slice(7, 0..9).rfft(0).reshape([usize::MAX, 2]),
    );
    let Err(Error::InvalidProgram { place, reason, .. }) = p.build() else { panic!() };
    assert!(place.contains(&format!("builder.rs:{line}:")), "{place}");
    assert!(reason.starts_with("thunk 0 (gemm named `scores`): `b` is f32[2, 3]"), "{reason}");
}

/// Checks that what `write` adds is refused for `reason`, at the line that `write` gives.
#[track_caller]
fn assert_refused_at(reason: &str, write: impl FnOnce(&ProgramBuilder, Value<'_>) -> u32) {
    let p = ProgramBuilder::new();
    let line = write(&p, p.input("x", F32, [2, 2]));
    let message = p.build().unwrap_err().to_string();
    assert!(message.contains(&format!("{}:{line}:", file!())), "{message}");
    assert!(message.contains(reason), "{message}");
}

/// Runs a statement, and gives its line.
macro_rules! line_of {
    ($statement:expr) => {{
        let _ = $statement;
        line!()
    }};
}

#[test]
fn a_wrong_buffer_is_reported_with_the_line_that_declared_it() {
    assert_refused_at("given twice", |p, _| line_of!(p.state("x", F32, [1])));
    assert_refused_at("no thunk writes", |p, _| line_of!(p.buffer("y", Role::Output, F32, [1])));
    assert_refused_at("given twice", |p, x| {
        let result = x.softmax();
        line_of!(p.output("x", result))
    });
}

#[test]
fn a_thunk_that_does_not_fit_its_buffers_is_reported_with_its_line() {
    assert_refused_at("read-only", |_, x| line_of!(x.assign(x)));
    assert_refused_at("overlaps", |_, x| {
        let y = x.copy();
        line_of!(y.assign(y.transpose()))
    });
    assert_refused_at("reaches past", |p, x| {
        let beyond = x.view(Layout::dense(F32, [5]));
        line_of!(p.output("y", beyond))
    });
}

#[test]
fn operators_and_helpers_report_their_callers_line() {
    fn empty(p: &ProgramBuilder) -> Value<'_> {
        p.temp(F32, [2, 2])
    }
    let reason = "no earlier thunk wrote";
    assert_refused_at(reason, |p, _| line_of!(empty(p) + empty(p)));
    assert_refused_at(reason, |p, _| line_of!(empty(p) * 2.0));
    assert_refused_at(reason, |p, _| line_of!(1.0 / empty(p)));
    assert_refused_at(reason, |p, _| line_of!(-empty(p)));
    assert_refused_at(reason, |p, _| line_of!(empty(p).cast(F16)));
    assert_refused_at(reason, |p, _| line_of!(empty(p).transpose().reshape([4])));
    assert_refused_at(reason, |p, _| line_of!(empty(p).argmax(0)));
    assert_refused_at(reason, |p, _| line_of!(empty(p).rfft(1)));
    assert_refused_at(reason, |p, x| line_of!(x.gather(p.temp(I32, [1]))));
    assert_refused_at(reason, |p, x| line_of!(x.matmul(empty(p)).emit()));
}

#[test]
fn a_value_of_another_program_is_a_mistake() {
    let (p, other) = (ProgramBuilder::new(), ProgramBuilder::new());
    p.output("y", other.input("x", F32, [1]));
    assert!(p.build().unwrap_err().to_string().contains("another program"));
}

#[test]
fn the_json_form_is_stable_once_read() {
    let once = Program::from_json(every_kind().0.to_json().unwrap()).unwrap().to_json().unwrap();
    assert_eq!(Program::from_json(&once).unwrap().to_json().unwrap(), once);
}

#[test]
fn an_inout_buffer_is_read_and_updated_in_place_and_keeps_its_role_in_json() {
    let p = ProgramBuilder::new();
    let cache = p.inout("cache", F32, [4, 2]);
    p.output("before", cache.sum([0]));
    cache.scatter(p.input("position", I32, [1]), p.input("row", F32, [1, 2]));
    p.output("after", cache);

    let json = p.build().unwrap().to_json().unwrap();
    assert!(json.contains(r#""role":"inout""#), "{json}");
    let program = Program::from_json(json).unwrap();
    assert_eq!(program.buffers()[0].name, "cache");
    assert_eq!(program.buffers()[0].role, Role::InOut);
}
