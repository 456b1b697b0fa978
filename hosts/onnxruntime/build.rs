//! Keeps the library loaded for good. ONNX Runtime unloads a provider that is unregistered, while the
//! CPU's threads and the vendors' callbacks still run its code.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
