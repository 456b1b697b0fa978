//! Tests that the suite has a case for everything that the SDK lists.

use std::collections::HashSet;

use stream_executor_sdk::expr::{Binary, Step, Unary};
use stream_executor_sdk::ops::{Activation, Op, Schema};

use crate::check::trial::Trial;
use crate::reference::SpotCheck;
use crate::{DType, Descriptor};

/// These ops need several replicas, and the suite runs on one device.
const COLLECTIVES: &[&str] = &["all_reduce", "all_gather", "reduce_scatter", "broadcast"];

/// The tuner takes the first algorithm for these ops, so they need no spot check.
const UNTUNED: &[&str] = &[
    "pool",
    "norm",
    "softmax",
    "fft",
    "map",
    "reduce",
    "gather",
    "scatter",
    "scan",
    "sort",
    "gather_elements",
    "gather_nd",
    "scatter_elements",
    "scatter_nd",
    "resize",
    "grid_sample",
    "quantized_gemm",
    "integer_gemm",
];

/// The descriptor of every thunk of every case.
fn descriptors() -> Vec<Descriptor> {
    let mut descriptors = Vec::new();
    for (_, draft) in super::drafts().0 {
        let program = draft.program().unwrap();
        descriptors.extend(program.operations().map(|(descriptor, _)| descriptor.clone()));
    }
    descriptors
}

fn ops() -> Vec<Op> {
    descriptors().iter().map(|descriptor| Op::parse(descriptor).unwrap()).collect()
}

fn names_of_ops_on_one_device() -> impl Iterator<Item = &'static str> {
    Schema::ALL.iter().map(|schema| schema.op).filter(|op| !COLLECTIVES.contains(op))
}

#[test]
fn every_op_has_a_case_that_the_reference_evaluates() {
    let drafts = super::drafts().0;
    for op in names_of_ops_on_one_device() {
        let case = drafts.iter().find(|(name, _)| name.starts_with(&format!("{op}/")));
        let (name, draft) = case.unwrap_or_else(|| panic!("no case is named `{op}/...`"));
        let program = draft.program().unwrap();
        assert!(program.operations().any(|(descriptor, _)| descriptor.op == op), "{name}");
        if let Err(error) = Trial::new(draft) {
            panic!("{name}: {error}");
        }
    }
}

#[test]
fn every_type_has_a_case() {
    let mut covered = HashSet::new();
    for descriptor in descriptors() {
        covered.extend(descriptor.operands.iter().map(|operand| operand.dtype));
    }
    for dtype in DType::ALL {
        assert!(covered.contains(dtype), "no case has an operand of the type `{dtype}`");
    }
}

#[test]
fn every_operator_of_an_expression_has_a_case() {
    let mut covered = Vec::new();
    for op in ops() {
        if let Op::Map(map) = op {
            covered.extend_from_slice(map.expr.steps());
        }
    }
    for &operator in Unary::ALL {
        assert!(covered.contains(&Step::Unary(operator)), "no case uses {operator:?}");
    }
    for &operator in Binary::ALL {
        assert!(covered.contains(&Step::Binary(operator)), "no case uses {operator:?}");
    }
}

#[test]
fn every_activation_has_a_case_of_gemm_and_of_conv() {
    let ops = ops();
    for &activation in Activation::ALL {
        let in_gemm = |op: &Op| matches!(op, Op::Gemm(op) if op.activation == Some(activation));
        let in_conv = |op: &Op| matches!(op, Op::Conv(op) if op.activation == Some(activation));
        assert!(ops.iter().any(in_gemm), "no case of `gemm` has {activation:?}");
        assert!(ops.iter().any(in_conv), "no case of `conv` has {activation:?}");
    }
}

#[test]
fn every_op_has_a_spot_check_or_is_listed_as_untuned() {
    let descriptors = descriptors();
    for op in names_of_ops_on_one_device() {
        let descriptor = descriptors.iter().find(|descriptor| descriptor.op == op).unwrap();
        let has_check =
            SpotCheck::work(descriptor).is_some() && SpotCheck::new(descriptor).is_some();
        assert_eq!(has_check, !UNTUNED.contains(&op), "{op}");
    }
}
