//! Models that cannot be run, that break the rules, or that are past a limit.

use stream_executor::Result;
use stream_executor_onnx::limits::{MAX_FIELDS, MAX_NESTING, MAX_NODE_VALUES};
use stream_executor_onnx::{ImportOptions, Imported, Model, Signature};

use super::assert_error;
use super::writer::*;

fn from_x(nodes: impl IntoIterator<Item = Message>) -> Message {
    graph([port("x", FLOAT, "2 3")], nodes, "y")
}

fn import_file(file: &Message) -> Result<Imported> {
    Model::from_bytes(&file.0)?.import(&Signature::new(), &ImportOptions::default())
}

fn import(graph: Message) -> Result<Imported> {
    import_file(&model(graph))
}

#[test]
fn one_error_names_every_unsupported_node_and_no_other() {
    let graph = from_x([
        node("found = NonZero x"),
        node("innocent = Neg found"),
        node("list = SequenceConstruct innocent"),
        node("text = Cast x").with_int("to", STRING),
        node("sizes = Cast x").with_int("to", INT64),
        node("shaped = Reshape x sizes"),
        node("odd = Relu x").with_int("strength", 2),
        node("padded = Pad x sizes").with_text("mode", "spiral"),
        node("unread = Unique x"),
        node("y = local.Mystery list text shaped odd padded"),
    ]);
    let message = assert_error(import(graph), "unsupported", "").to_string();
    for expected in [
        "(`found`): the shape of its result depends on computed data",
        "(`list`): it needs sequences",
        "(`text`): it needs strings",
        "(`shaped`): a shape or a branch depends on the computed data of `sizes`",
        "(`odd`): its attribute `strength` is not understood",
        "(`padded`): its `mode` is `spiral`",
        "`local.Mystery` (`y`): this op is not implemented",
    ] {
        assert!(message.contains(expected), "{expected}\n{message}");
    }
    assert!(!message.contains("innocent") && !message.contains("unread"), "{message}");
}

#[test]
fn a_branch_that_is_not_taken_may_be_unsupported() {
    let branch = |line| graph([], [node(line)], "z");
    let choice = node("y = If flag")
        .with_graph("then_branch", &branch("z = Neg x"))
        .with_graph("else_branch", &branch("z = NonZero x"));
    let with_flag = |flag| from_x([choice.clone()]).holding(tensor("flag", BOOL, &[]).int(5, flag));
    import(with_flag(1)).unwrap();
    assert_error(import(with_flag(0)), "unsupported", "NonZero");
}

#[test]
fn a_graph_that_breaks_the_rules_is_an_invalid_program() {
    for (nodes, expected) in [
        (vec![node("y = Add x nothing")], "`nothing`"),
        (vec![node("a = Add x y"), node("y = Neg a")], "cycle"),
        (vec![node("y = Neg x"), node("y = Abs x")], "`y`"),
        (vec![node("y = Add x")], "input"),
        (vec![node("y = MatMul x x")], "(MatMul)"),
        (vec![node("y = Softmax x").with_int("axis", 2)], "axis"),
        (vec![node("y = Softmax x").with_text("axis", "last")], "`axis`"),
    ] {
        assert_error(import(from_x(nodes)), "invalid-program", expected);
    }
}

#[test]
fn a_name_from_a_model_is_escaped_and_cut() {
    let name = format!("\x1b[2J{}", "n".repeat(10_000));
    let error =
        assert_error(import(from_x([node("y = NonZero x").bytes(3, name)])), "unsupported", "");
    assert!(!error.to_string().contains('\x1b') && error.to_string().len() < 1000, "{error}");
}

#[test]
fn branches_nest_only_so_deep() {
    let nested = |depth: usize| {
        let mut inner = node(&format!("v{depth} = Neg x"));
        for level in (0..depth).rev() {
            let taken = graph([], [inner], &format!("v{}", level + 1));
            let other = graph([], [node("z = Abs x")], "z");
            inner = node(&format!("v{level} = If flag"));
            inner = inner.with_graph("then_branch", &taken).with_graph("else_branch", &other);
        }
        import(from_x([inner, node("y = Neg v0")]).holding(tensor("flag", BOOL, &[]).int(5, 1)))
    };
    nested(MAX_NESTING).unwrap();
    assert_error(nested(MAX_NESTING + 1), "invalid-program", "nests deeper");
    assert_error(nested(2000), "invalid-program", "");
}

#[test]
fn functions_cannot_call_themselves_or_multiply_without_end() {
    let calling = model(from_x([node("y = local.F0 x")]));
    let recursive = calling.clone().bytes(25, function("F0", [node("y = local.F0 x")]));
    assert_error(import_file(&recursive), "invalid-program", "nests deeper");

    // Written out, these would be 4^12 nodes.
    let mut file = calling.bytes(25, function("F12", [node("y = Neg x")]));
    for level in 0..12 {
        let call = |(to, from)| node(&format!("{to} = local.F{} {from}", level + 1));
        let calls = [("a", "x"), ("b", "a"), ("c", "b"), ("y", "c")].map(call);
        file = file.bytes(25, function(&format!("F{level}"), calls));
    }
    assert_error(import_file(&file), "invalid-program", "limit of 250000 nodes");
}

#[test]
fn an_endless_loop_is_refused() {
    let ports = [port("i", INT64, ""), port("on", BOOL, ""), port("state", FLOAT, "2 3")];
    let endless = node("y = Loop _ flag x").with_graph("body", &graph(ports, [], "on state"));
    let graph = from_x([endless]).holding(tensor("flag", BOOL, &[]).int(5, 1));
    assert_error(import(graph), "unsupported", "250000 nodes");
}

#[test]
fn a_huge_constant_is_never_computed_on_the_host() {
    let huge = || node("huge = Range zero many one");
    let with_scalars = |graph: Message| {
        let scalars = [("zero", 0), ("one", 1), ("many", 1 << 38)];
        scalars.iter().fold(graph, |graph, &(name, it)| graph.holding(integers(name, &[], &[it])))
    };
    let for_a_shape = [huge(), node("size = ReduceMax huge"), node("y = Expand x size")];
    assert_error(import(with_scalars(from_x(for_a_shape))), "unsupported", "elements");

    let imported = import(with_scalars(from_x([huge(), node("y = ReduceMax huge")]))).unwrap();
    assert!(imported.program.buffers().iter().any(|buffer| buffer.elements() == 1 << 38));
}

#[test]
fn a_file_has_only_so_many_fields() {
    let mut file = model(from_x([node("y = Neg x")]));
    file.0.extend(Message::default().int(1, 10).0.repeat(MAX_FIELDS));
    assert_error(import_file(&file), "invalid-program", "fields");
}

#[test]
fn a_small_file_cannot_ask_for_much_work() {
    let ports = [port("i", INT64, ""), port("on", BOOL, "")];
    let body = graph(ports, [], &format!("on{}", " x".repeat(2000)));
    let collecting = from_x([node("y = Loop count _").with_graph("body", &body)]);
    let collecting = collecting.holding(integers("count", &[], &[200_000]));
    assert_error(import(collecting), "unsupported", "250000 nodes");

    let wide = node(&format!("y = Sum{}", " x".repeat(MAX_NODE_VALUES)));
    assert_error(import(from_x([wide])), "invalid-program", "limit of 65536 values");
}

#[test]
fn a_type_that_is_unsupported_is_known_without_any_shape() {
    let model = Model::from_bytes(&model(from_x([node("y = Cast x").with_int("to", STRING)])).0);
    assert_eq!(model.unwrap().unsupported()[0].reason, "it needs strings");
}
