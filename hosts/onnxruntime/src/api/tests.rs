//! Holds the declarations against ONNX Runtime's header.

use stream_executor_gpu::ffi::headers;

use super::*;

/// Asserts where a table has a function, and its result and parameters if they are given.
pub(super) fn member(
    table: &str,
    name: &str,
    offset: usize,
    shapes: Option<Vec<String>>,
) -> String {
    let mut text = format!("static_assert(offsetof({table}, {name}) == {offset});\n");
    if let Some(shapes) = shapes {
        let shapes = shapes.join(", ");
        text +=
            &format!("static_assert(agrees<{shapes}>(decltype({table}::{name})()), \"{name}\");\n");
    }
    text
}

#[test]
#[ignore = "needs the header of ONNX Runtime 1.24, in the folder ONNXRUNTIME_INCLUDE"]
fn the_declarations_agree_with_onnx_runtimes_header() {
    let flags = [format!("-I{}", std::env::var("ONNXRUNTIME_INCLUDE").unwrap())];
    let compile = |assertions: &str| headers::compile(&flags, &["onnxruntime_c_api.h"], assertions);
    let drop_offset = std::mem::offset_of!(FusionOptions, drop_constant_initializers);
    let assertions = [
        headers::values(&[("ORT_API_VERSION", VERSION.into())]),
        headers::values(CONSTANTS),
        member("OrtNodeFusionOptions", "drop_constant_initializers", drop_offset, None),
        ApiBase::assertions(),
        Api::assertions(),
        EpApi::assertions(),
        FactoryTable::assertions(),
        ProviderTable::assertions(),
        ComputeTable::assertions(),
        AllocatorTable::assertions(),
        TransferTable::assertions(),
    ];
    if let Err(complaints) = compile(&assertions.concat()) {
        panic!("{complaints}");
    }
    assert!(compile(&member("OrtApi", "CreateStatus", 8, None)).is_err());
    assert!(compile(&member("OrtApi", "GetEpApi", 317 * 8, Some(vec!["Nothing".into()]))).is_err());
}

#[test]
fn a_panic_in_a_callback_becomes_an_error() {
    let error = catch::<()>(|| panic!("at {}", 3)).unwrap_err();
    assert!(error.to_string().contains("panicked (at 3)"), "{error}");
}
