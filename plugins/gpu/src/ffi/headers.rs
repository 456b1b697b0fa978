//! Lets a test hold hand-written declarations against a vendor's headers, with a C++ compiler.

use std::ffi::c_void;
use std::io::Write;
use std::process::{Command, Stdio};

/// A type that crosses a vendor's ABI.
pub trait CType {
    /// The C++ class that says which types may stand in its place.
    fn shape() -> String;
}

macro_rules! scalars {
    ($($class:literal: $($type:ty),*;)*) => {$($(
        impl CType for $type {
            fn shape() -> String {
                format!("{}<{}>", $class, size_of::<Self>())
            }
        }
    )*)*};
}

scalars! {
    "Word": u8, i32, u32, i64, u64, usize, unsafe extern "C" fn(*mut c_void);
    "Float": f64;
}

impl CType for () {
    fn shape() -> String {
        "Nothing".to_owned()
    }
}

impl<T> CType for *const T {
    fn shape() -> String {
        // A `void` pointer also stands for a handle, or for an address that is an integer.
        let is_void = std::any::type_name::<T>() == std::any::type_name::<c_void>();
        if is_void { usize::shape() } else { format!("PointerTo<{}>", size_of::<T>()) }
    }
}

impl<T> CType for *mut T {
    fn shape() -> String {
        <*const T>::shape()
    }
}

/// Asserts a function's result and parameters.
pub fn signature(symbol: &str, shapes: &[String]) -> String {
    format!("static_assert(agrees<{}>(&{symbol}), \"{symbol}\");\n", shapes.join(", "))
}

/// Asserts the value of each C expression.
pub fn values(values: &[(&str, i64)]) -> String {
    values
        .iter()
        .map(|(c, value)| format!("static_assert((long long)({c}) == {value});\n"))
        .collect()
}

const CHECKER: &str = r"
#include <cstddef>
#include <type_traits>
template <class T> constexpr size_t size_of() {
  if constexpr (std::is_void_v<T>) return 0; else return sizeof(T);
}
struct Nothing { template <class T> static constexpr bool fits = std::is_void_v<T>; };
template <size_t N> struct Word {
  template <class T> static constexpr bool fits =
      std::is_scalar_v<T> && !std::is_floating_point_v<T> && size_of<T>() == N;
};
template <size_t N> struct Float {
  template <class T> static constexpr bool fits = std::is_floating_point_v<T> && size_of<T>() == N;
};
template <size_t N> struct Record {
  template <class T> static constexpr bool fits = std::is_class_v<T> && size_of<T>() == N;
};
template <size_t N> struct PointerTo {
  template <class T> static constexpr bool fits =
      std::is_pointer_v<T> && size_of<std::remove_pointer_t<T>>() == N;
};
template <class Result, class... Shapes, class R, class... Parameters>
constexpr bool agrees(R (*)(Parameters...)) {
  return Result::template fits<R> && (Shapes::template fits<Parameters> && ...);
}
";

/// Compiles `assertions` after `headers`, or gives the compiler's complaints.
pub fn compile(flags: &[String], headers: &[&str], assertions: &str) -> Result<(), String> {
    let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    let run = || {
        let mut compiler = Command::new("c++")
            .args(["-std=c++17", "-w", "-fsyntax-only", "-xc++", "-"])
            .args(flags)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let source = [CHECKER, &includes, assertions].concat();
        compiler.stdin.take().map_or(Ok(()), |mut input| input.write_all(source.as_bytes()))?;
        compiler.wait_with_output()
    };
    let output = run().map_err(|error| format!("cannot run c++: {error}"))?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
