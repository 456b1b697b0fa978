//! The ONNX importer's files, refusals and sessions. What each op computes is tested by `tests/onnx`.

mod files;
mod refusals;
mod session;
mod writer;

use stream_executor::{Error, Result, Tensor, Tensors};
use stream_executor_onnx::{Model, Session, SessionOptions};
use writer::{Message, model};

fn parse(graph: Message) -> Model {
    Model::from_bytes(&model(graph).0).unwrap()
}

fn session(model: &Model) -> Session {
    Session::new(model, &crate::support::cpu(), SessionOptions::default()).unwrap()
}

fn only_x(shape: &[usize], values: &[f32]) -> Tensors {
    Tensors::from_iter([("x", Tensor::new(shape, values).unwrap())])
}

fn y_of(outputs: Result<Tensors>) -> Vec<f32> {
    outputs.unwrap().get("y").unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_error<T>(result: Result<T>, code: &str, expected: &str) -> Error {
    let error = result.err().expect("it has to fail");
    assert!(error.code() == code && error.to_string().contains(expected), "{error:?}");
    error
}
