//! The executor as a host sees it, on the CPU and on the mock.

mod builder;
mod collectives;
mod custom_calls;
mod eager;
mod endurance;
mod exhaustive;
mod fusion;
mod jobs;
mod json;
mod loading;
#[path = "../logs.rs"]
mod logs;
mod memory;
mod passes;
mod programs;
#[path = "../random_programs.rs"]
mod random_programs;
mod registry;
mod replicas;
mod serving;
mod sharing;
mod streams;
mod stress;
mod support;
mod tensors;
mod tuning;
mod unwritten;
mod views;
#[path = "../walk.rs"]
mod walk;
