//! The macros that declare ONNX Runtime's tables of functions. For tests, each also writes the C++
//! assertions that hold its declaration against the header.

/// Declares some functions of a table that ONNX Runtime owns, each with its place in the table.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident = $c_name:literal {
        $($slot:literal $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq)]
        pub(crate) struct $table(*const *const std::ffi::c_void);

        // SAFETY: the table is constant, and any thread may call its functions.
        unsafe impl Send for $table {}
        // SAFETY: the table is constant, and any thread may call its functions.
        unsafe impl Sync for $table {}

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "they are the header's")]
        impl $table {
            $(pub unsafe fn $name(self, $($argument: $type),*) -> $result {
                // SAFETY: the table has a function of this type in this place, and the caller keeps
                // that function's contract.
                unsafe {
                    let slot = self.0.add($slot).cast::<unsafe extern "C" fn($($type),*) -> $result>();
                    slot.read()($($argument),*)
                }
            })*

            #[cfg(test)]
            pub fn assertions() -> String {
                use stream_executor_gpu::ffi::headers::CType;
                [$($crate::api::tests::member(
                    $c_name,
                    stringify!($name),
                    $slot * size_of::<usize>(),
                    Some(vec![<$result>::shape(), $(<$type>::shape()),*]),
                )),*].concat()
            }
        }
    };
}

/// Declares a table that we fill, after its version. A function with no signature is always null.
macro_rules! callbacks {
    ($(#[$doc:meta])* $table:ident = $c_name:literal {
        $($name:ident $(($($type:ty),*) -> $result:ty)?;)*
    }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Default)]
        #[allow(non_snake_case, reason = "the names are the header's")]
        pub(crate) struct $table {
            pub version: u32,
            $(pub $name: Option<unsafe extern "C" fn($($($type),*)?) $(-> $result)?>,)*
        }

        #[cfg(test)]
        impl $table {
            pub fn assertions() -> String {
                use stream_executor_gpu::ffi::headers::CType;
                let size = format!("static_assert(sizeof({}) == {});\n", $c_name, size_of::<Self>());
                [size, $($crate::api::tests::member(
                    $c_name,
                    stringify!($name),
                    std::mem::offset_of!(Self, $name),
                    None$(.or(Some(vec![<$result>::shape(), $(<$type>::shape()),*])))?,
                )),*].concat()
            }
        }
    };
}

/// Declares constants with the names that the header gives them.
macro_rules! constants {
    ($($name:ident = $value:literal,)*) => {
        $(#[allow(non_upper_case_globals, reason = "the name is the header's")]
        pub(crate) const $name: i32 = $value;)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $value)),*];
    };
}

pub(super) use {callbacks, constants, functions};
