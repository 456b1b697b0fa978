//! The executor as a host sees it, on the CPU and on the mock.

mod accuracy;
#[path = "../accuracy_cases.rs"]
mod accuracy_cases;
mod arranging;
mod builder;
mod cancelling;
mod collectives;
mod custom_calls;
mod eager;
mod endurance;
mod epilogues;
mod exhaustive;
mod expectations;
mod extremes;
mod fusion;
#[path = "../host_op_cases.rs"]
mod host_op_cases;
mod host_ops;
mod jobs;
mod json;
mod loading;
#[path = "../logs.rs"]
mod logs;
mod memory;
mod model;
mod onnx;
mod ordering;
mod passes;
mod patterns;
mod programs;
#[path = "../random_programs.rs"]
mod random_programs;
mod registry;
mod replicas;
mod serving;
mod sharing;
mod slices;
mod streams;
mod stress;
mod support;
mod tensors;
mod transfers;
mod tuning;
mod unwritten;
mod views;
#[path = "../walk.rs"]
mod walk;
mod weights;
