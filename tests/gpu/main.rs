//! The GPU plugins, mostly over the stand-ins of `tests/rocm`.
//!
//! A test starts itself again under `tests/rocm/with`, so the plugin is the ordinary one. Those
//! that download AMD's libraries are ignored unless asked for: `cargo test -- --ignored real_`.

#[path = "../accuracy_cases.rs"]
mod accuracy_cases;
mod amd_libraries;
mod code_objects;
mod custom_calls;
mod decoding;
mod discovery;
mod double;
mod embedding;
mod exhaustive;
mod faults;
mod graphs;
mod hardware;
#[path = "../host_op_cases.rs"]
mod host_op_cases;
#[path = "../logs.rs"]
mod logs;
mod machines;
mod passes;
mod programs;
#[path = "../random_programs.rs"]
mod random_programs;
mod real;
mod replicas;
mod streams;
mod support;
mod tiled;
mod tuning;
mod untiled;
#[path = "../walk.rs"]
mod walk;
