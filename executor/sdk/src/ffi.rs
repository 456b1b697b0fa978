//! Carries values over the C ABI. Both ends of each conversion are here, for hosts and plugins.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use stream_executor_abi::{self as abi, Growable};

use crate::{Access, Attribute, DType, Descriptor, DeviceInfo, Error, Layout, Result};

/// A C string of `text`, in which a NUL is spelled out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Copies a C string. Null is the empty string.
///
/// # Safety
/// `text` is null or ends in a NUL.
pub unsafe fn string(text: abi::Text) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `text` is not null here, so it ends in a NUL.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Borrows a C array, whose pointer may be null when it is empty.
///
/// # Safety
/// Unless `count` is 0, `items` points to that many for `'a`.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: `count` is not 0 there, so `items` points to that many items for `'a`.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

/// A sink that hands each item to `receive`. It is valid while `receive` is borrowed.
pub fn sink<F: FnMut(*const c_void)>(receive: &mut F) -> abi::Sink {
    unsafe extern "C" fn put<F: FnMut(*const c_void)>(context: abi::Handle, item: *const c_void) {
        if !item.is_null() {
            // SAFETY: `context` is the closure that the sink was made from.
            unsafe { (*context.cast::<F>())(item) }
        }
    }
    abi::Sink { context: ptr::from_mut(receive).cast(), put: Some(put::<F>) }
}

/// Puts an item into a sink.
///
/// # Safety
/// The sink is valid, and takes items of this type.
pub unsafe fn put<T>(sink: abi::Sink, item: *const T) {
    if let Some(put) = sink.put {
        // SAFETY: the sink is valid and takes a `T`.
        unsafe { put(sink.context, item.cast()) }
    }
}

/// Makes a call over the ABI, and turns its status and error into a `Result`.
#[inline]
pub fn checked(call: impl FnOnce(abi::Sink) -> abi::Status) -> Result<()> {
    let mut details = None;
    let status = call(sink(&mut |item| {
        // SAFETY: the header has only an `se_error` put into this sink.
        details = Some(unsafe {
            let error = abi::Error::read(item.cast());
            ErrorDetails {
                message: string(error.message),
                operand: string(error.operand),
                library: string(error.library),
                call: string(error.call),
                vendor_status: error.vendor_status,
            }
        });
    }));
    if status == abi::OK { Ok(()) } else { Err(decode_error(status, details.unwrap_or_default())) }
}

/// The fields of an `se_error`. A text that does not apply is empty.
#[derive(Default)]
struct ErrorDetails {
    message: String,
    operand: String,
    library: String,
    call: String,
    vendor_status: i64,
}

#[cold]
fn decode_error(status: abi::Status, details: ErrorDetails) -> Error {
    let ErrorDetails { mut message, operand, library, call, vendor_status } = details;
    if message.is_empty() {
        message = format!("the plugin gave status {status} and no reason");
    }
    match status {
        abi::UNSUPPORTED => Error::Unsupported(message),
        abi::UNSUPPORTED_LAYOUT => Error::UnsupportedLayout { operand },
        abi::ABSENT => Error::Absent(message),
        abi::UNAVAILABLE => Error::Unavailable(message),
        abi::OUT_OF_MEMORY => Error::OutOfMemory(message),
        abi::PANICKED => Error::Panicked(message),
        abi::TIMEOUT => Error::Timeout(message),
        abi::DEVICE_LOST => Error::DeviceLost(message),
        _ if library.is_empty() => Error::Failed(message),
        _ => Error::Vendor { library, call, status: vendor_status, message },
    }
}

/// The other end of [`checked`]: runs `body`, and reports its error or its panic.
///
/// # Safety
/// `errors` is a valid sink of errors.
#[inline]
pub(crate) unsafe fn answer(errors: abi::Sink, body: impl FnOnce() -> Result<()>) -> abi::Status {
    match Error::catch(body) {
        Ok(()) => abi::OK,
        // SAFETY: `errors` is a valid sink of errors.
        Err(error) => unsafe { report(errors, error) },
    }
}

fn encode_error(error: Error) -> (abi::Status, ErrorDetails) {
    let none = ErrorDetails::default();
    match error {
        Error::Unsupported(message) => (abi::UNSUPPORTED, ErrorDetails { message, ..none }),
        Error::Absent(message) => (abi::ABSENT, ErrorDetails { message, ..none }),
        Error::Unavailable(message) => (abi::UNAVAILABLE, ErrorDetails { message, ..none }),
        Error::OutOfMemory(message) => (abi::OUT_OF_MEMORY, ErrorDetails { message, ..none }),
        Error::Failed(message) => (abi::FAILED, ErrorDetails { message, ..none }),
        Error::Panicked(message) => (abi::PANICKED, ErrorDetails { message, ..none }),
        Error::Timeout(message) => (abi::TIMEOUT, ErrorDetails { message, ..none }),
        Error::DeviceLost(message) => (abi::DEVICE_LOST, ErrorDetails { message, ..none }),
        Error::UnsupportedLayout { operand } => {
            (abi::UNSUPPORTED_LAYOUT, ErrorDetails { operand, ..none })
        }
        Error::Vendor { library, call, status, message } => {
            (abi::FAILED, ErrorDetails { message, library, call, vendor_status: status, ..none })
        }
    }
}

/// Puts `error` into the sink, and gives its status.
///
/// # Safety
/// `errors` is a valid sink of errors.
#[cold]
unsafe fn report(errors: abi::Sink, error: Error) -> abi::Status {
    let (status, details) = encode_error(error);
    let ErrorDetails { message, operand, library, call, vendor_status } = details;
    let texts = [message, operand, library, call].map(|text| c_string(&text));
    let [message, operand, library, call] = texts.each_ref().map(|text| text.as_ptr());
    let struct_size = abi::Error::SIZE;
    let error = abi::Error { struct_size, message, operand, library, call, vendor_status };
    // SAFETY: `errors` is a valid sink of errors, and the strings outlive the call.
    unsafe { put(errors, &error) };
    status
}

/// Calls `receive` with the C form of `descriptor`.
pub fn with_descriptor<T>(
    descriptor: &Descriptor,
    receive: impl FnOnce(&abi::Descriptor) -> T,
) -> T {
    let mut strings = Vec::new();
    let mut text = |text: &str| {
        strings.push(c_string(text));
        strings[strings.len() - 1].as_ptr()
    };
    let operands: Vec<_> = (descriptor.operands.iter())
        .map(|operand| abi::Operand {
            struct_size: abi::Operand::SIZE,
            name: text(&operand.name),
            dtype: operand.dtype as i32,
            access: operand.access as i32,
            rank: operand.shape.len().min(operand.strides.len()),
            shape: operand.shape.as_ptr(),
            strides: operand.strides.as_ptr(),
            alignment: operand.alignment,
            same_as: operand.same_as.map_or(-1, |index| index as i32),
            constant: operand.constant.into(),
        })
        .collect();
    let attributes: Vec<_> = (descriptor.attributes.iter())
        .map(|(name, value)| {
            let empty = abi::Attribute {
                struct_size: abi::Attribute::SIZE,
                name: text(name),
                r#type: abi::INTEGER,
                integer: 0,
                real: 0.0,
                text: c"".as_ptr(),
                integers: [].as_ptr(),
                count: 0,
            };
            match *value {
                Attribute::Integer(integer) => {
                    abi::Attribute { r#type: abi::INTEGER, integer, real: integer as f64, ..empty }
                }
                Attribute::Real(real) => abi::Attribute { r#type: abi::REAL, real, ..empty },
                Attribute::Text(ref value) => {
                    abi::Attribute { r#type: abi::TEXT, text: text(value), ..empty }
                }
                Attribute::Integers(ref values) => abi::Attribute {
                    r#type: abi::INTEGERS,
                    integers: values.as_ptr(),
                    count: values.len(),
                    ..empty
                },
            }
        })
        .collect();
    let operands: Vec<_> = operands.iter().map(ptr::from_ref).collect();
    let attributes: Vec<_> = attributes.iter().map(ptr::from_ref).collect();
    receive(&abi::Descriptor {
        struct_size: abi::Descriptor::SIZE,
        op: text(&descriptor.op),
        operands: operands.as_ptr(),
        operand_count: operands.len(),
        attributes: attributes.as_ptr(),
        attribute_count: attributes.len(),
    })
}

/// The other end of [`with_descriptor`].
///
/// # Safety
/// `raw` is a descriptor as the header describes it.
pub(crate) unsafe fn descriptor(raw: *const abi::Descriptor) -> Result<Descriptor> {
    let unknown =
        |what, code| Error::Unsupported(format!("{what} {code} is newer than this plugin"));
    // SAFETY: every pointer read here is one that the header has the host fill.
    unsafe {
        let raw = abi::Descriptor::read(raw);
        let mut descriptor = Descriptor::new(string(raw.op));
        for (index, &operand) in slice(raw.operands, raw.operand_count).iter().enumerate() {
            let raw = abi::Operand::read(operand);
            let dtype = DType::ALL.iter().find(|&&dtype| dtype as i32 == raw.dtype);
            let access = ([Access::Read, Access::Write, Access::Update].into_iter())
                .find(|&access| access as i32 == raw.access);
            let layout = Layout::strided(
                *dtype.ok_or_else(|| unknown("element type", raw.dtype))?,
                slice(raw.shape, raw.rank),
                slice(raw.strides, raw.rank),
            );
            let access = access.ok_or_else(|| unknown("access", raw.access))?;
            descriptor = descriptor.with(string(raw.name), access, layout);
            let operand = &mut descriptor.operands[index];
            operand.alignment = raw.alignment;
            operand.same_as = usize::try_from(raw.same_as).ok();
            operand.constant = raw.constant != 0;
        }
        for &attribute in slice(raw.attributes, raw.attribute_count) {
            let raw = abi::Attribute::read(attribute);
            let value = match raw.r#type {
                abi::INTEGER => Attribute::Integer(raw.integer),
                abi::REAL => Attribute::Real(raw.real),
                abi::TEXT => Attribute::Text(string(raw.text)),
                abi::INTEGERS => Attribute::Integers(slice(raw.integers, raw.count).to_vec()),
                other => return Err(unknown("attribute type", other)),
            };
            descriptor.attributes.push((string(raw.name), value));
        }
        Ok(descriptor)
    }
}

/// Puts the C form of `info` into a sink.
///
/// # Safety
/// The sink is valid, and takes device information.
pub(crate) unsafe fn put_device_info(sink: abi::Sink, info: &DeviceInfo) {
    let name = c_string(&info.name);
    let target = c_string(&info.target);
    let problem = info.problem.as_deref().map(c_string);
    let raw = abi::DeviceInfo {
        struct_size: abi::DeviceInfo::SIZE,
        name: name.as_ptr(),
        target: target.as_ptr(),
        problem: problem.as_ref().map_or(ptr::null(), |problem| problem.as_ptr()),
        memory_bytes: info.memory_bytes,
        integrated: info.integrated.into(),
        dlpack_type: info.dlpack_type,
    };
    // SAFETY: the sink takes device information, and the strings outlive the call.
    unsafe { put(sink, &raw) }
}

/// Reads what a platform said of a device.
///
/// # Safety
/// `raw` is device information as the header describes it.
pub unsafe fn device_info(raw: *const abi::DeviceInfo) -> DeviceInfo {
    // SAFETY: `raw` is a valid struct, whose strings are each null or end in a NUL.
    unsafe {
        let raw = abi::DeviceInfo::read(raw);
        DeviceInfo {
            integrated: raw.integrated != 0,
            dlpack_type: raw.dlpack_type,
            problem: (!raw.problem.is_null()).then(|| string(raw.problem)),
            ..DeviceInfo::new(string(raw.name), string(raw.target), raw.memory_bytes)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_error_crosses_unchanged() {
        let text = || "text".to_owned();
        for error in [
            Error::Unsupported(text()),
            Error::UnsupportedLayout { operand: text() },
            Error::Absent(text()),
            Error::Unavailable(text()),
            Error::OutOfMemory(text()),
            Error::Vendor { library: "l".into(), call: "c".into(), status: -7, message: text() },
            Error::Failed(text()),
            Error::Panicked(text()),
            Error::Timeout(text()),
        ] {
            // SAFETY: `checked` gives a sink of errors.
            let crossed = checked(|errors| unsafe { answer(errors, || Err(error.clone())) });
            assert_eq!(crossed, Err(error));
        }
    }

    #[test]
    fn a_descriptor_crosses_unchanged() {
        let sent = Descriptor::new("op")
            .in_place("x", "out", Layout::strided(DType::C64, [2, 3], [1, 4]))
            .read("scalar", Layout::dense(DType::U8, []))
            .set("flag", true)
            .set("real", 0.25)
            .set("text", "relu")
            .set("list", [1, 2]);
        // SAFETY: `with_descriptor` gives a valid descriptor.
        assert_eq!(with_descriptor(&sent, |raw| unsafe { descriptor(raw) }), Ok(sent));
    }
}
