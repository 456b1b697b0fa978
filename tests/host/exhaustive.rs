//! The CPU plugin has every type, operator, activation and op that the SDK lists.

use crate::support::cpu;
use crate::walk;

#[test]
fn the_cpu_reads_and_writes_every_type() {
    walk::every_type(&cpu());
}

#[test]
fn the_cpu_computes_every_operator() {
    walk::every_operator(&cpu());
}

#[test]
fn the_cpu_applies_every_activation() {
    walk::every_activation(&cpu());
}

#[test]
fn the_cpu_runs_every_op_in_every_type_that_it_may_have() {
    walk::every_op(&cpu());
}
