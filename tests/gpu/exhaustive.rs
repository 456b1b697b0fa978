//! The GPU plugins have every type, operator, activation and op that the SDK lists.

use stream_executor::Device;

use crate::support::{double, open, untuned};
use crate::walk;

fn on_the_double(check: fn(&Device)) {
    double("gfx90a").run(|| check(&untuned(&open("rocm").unwrap())));
}

#[test]
fn a_gpu_reads_and_writes_every_type() {
    on_the_double(walk::every_type);
}

#[test]
fn a_gpu_computes_every_operator() {
    on_the_double(walk::every_operator);
}

#[test]
fn a_gpu_applies_every_activation() {
    on_the_double(walk::every_activation);
}

#[test]
fn a_gpu_runs_every_op_in_every_type_that_it_may_have() {
    on_the_double(walk::every_op);
}

#[test]
#[ignore = "needs a GPU"]
fn every_type_operator_activation_and_op_works_on_this_machines_gpu() {
    let device = untuned(&open("auto").unwrap());
    walk::every_type(&device);
    walk::every_operator(&device);
    walk::every_activation(&device);
    walk::every_op(&device);
}
