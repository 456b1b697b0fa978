//! The executor as a host sees it, on the CPU and on the mock.

mod builder;
mod eager;
mod json;
mod loading;
mod programs;
mod registry;
mod streams;
mod support;
mod tensors;
