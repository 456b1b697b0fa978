//! The ONNX importer's files, refusals and sessions. What each op computes is tested by `tests/onnx`.

mod files;
mod refusals;
mod session;
mod writer;
