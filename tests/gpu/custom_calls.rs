//! A plugin's own op in a program's graph, on the double.

use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use stream_executor::DType::F32;
use stream_executor::{Kind, ProgramBuilder, Registry, Tensors};
use stream_executor_sdk::{
    Attribute, Descriptor, Error, Factory, Library, NativeStream, Plan, Plugin, Registrar, Result,
};

use crate::support::double;

/// `hipMemcpyAsync`.
type CopyAsync = unsafe extern "C" fn(*mut u8, *const u8, usize, c_int, NativeStream) -> c_int;
const DEVICE_TO_DEVICE: c_int = 3;

/// How often a plan of the plugin was asked to enqueue its work.
static LAUNCHES: AtomicUsize = AtomicUsize::new(0);

/// Adds the kind `rolling` to ROCm. Its op `roll` rotates the dense `x` left by `shift` elements.
struct Rolling;

impl Plugin for Rolling {
    const NAME: &'static CStr = c"rolling";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.factory("rocm", &Kind::new("rolling"), "rolling", Self);
        Ok(())
    }
}

impl Factory for Rolling {
    fn open(&self, _ordinal: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self))
    }
}

impl Library for Rolling {
    fn plan(&self, descriptor: &Descriptor, _algorithm: &str) -> Result<Box<dyn Plan>> {
        let x = descriptor.operand("x").unwrap();
        let out = descriptor.operand("out").unwrap();
        x.require(x.is_dense())?;
        let Some(&Attribute::Integer(shift)) = descriptor.attribute("shift") else {
            return Err(Error::Unsupported("`shift` must be an integer".to_owned()));
        };
        // SAFETY: the library is the HIP runtime of the open device, whose function has this type.
        let copy: Option<CopyAsync> = unsafe {
            let hip = libc::dlopen(c"libamdhip64.so.7".as_ptr(), libc::RTLD_LAZY);
            std::mem::transmute(libc::dlsym(hip, c"hipMemcpyAsync".as_ptr()))
        };
        Ok(Box::new(Roll {
            copy: copy.unwrap(),
            x: x.index,
            out: out.index,
            bytes: x.byte_range().len(),
            shift_bytes: shift as usize * x.dtype.size(),
        }))
    }
}

struct Roll {
    copy: CopyAsync,
    /// The places of the two operands among a launch's arguments.
    x: usize,
    out: usize,
    bytes: usize,
    shift_bytes: usize,
}

impl Plan for Roll {
    fn is_capturable(&self) -> bool {
        true
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        LAUNCHES.fetch_add(1, SeqCst);
        let copy = |to: usize, from: usize, bytes: usize| {
            let to = arguments[self.out].wrapping_add(to);
            let from = arguments[self.x].wrapping_add(from);
            // SAFETY: both ranges lie in operands of `self.bytes`, on the stream's device.
            let status = unsafe { (self.copy)(to, from, bytes, DEVICE_TO_DEVICE, stream) };
            assert_eq!(status, 0);
        };
        let rest = self.bytes - self.shift_bytes;
        copy(0, self.shift_bytes, rest);
        copy(rest, 0, self.shift_bytes);
        Ok(())
    }
}

#[test]
fn a_custom_call_is_staged_captured_and_replayed_like_any_other_thunk() {
    double("gfx90a").run(|| {
        let p = ProgramBuilder::new();
        let mut value = p.input("x", F32, [2, 2]);
        for _ in 0..3 {
            let rolled = p.temp(F32, [2, 2]);
            let call = p.custom_call(&Kind::new("rolling"), "roll").set("shift", 1);
            call.read("x", value.transpose()).write("out", rolled).emit();
            value = rolled * 2.0;
        }
        p.output("y", value);

        let mut registry = Registry::discover().unwrap();
        registry.register(&Rolling).unwrap();
        let device = registry.open("rocm").unwrap();
        let mut executable = p.build().unwrap().initialize(&device, &Tensors::new()).unwrap();
        let calls = executable.thunks().iter().filter(|thunk| thunk.provider == "rolling");
        assert_eq!(calls.filter(|thunk| thunk.is_in_graph).count(), 3);

        let launches = LAUNCHES.load(SeqCst);
        let stream = device.stream().unwrap();
        for first in [1.0f32, 5.0] {
            let x = device.upload(&[first, 2.0, 3.0, 4.0]).unwrap();
            let mut y = device.zeros(F32, 4).unwrap();
            executable.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
            // Each round takes `[a, b, c, d]` to twice `[c, b, d, a]`.
            assert_eq!(y.to_vec::<f32>().unwrap(), [8.0 * first, 16.0, 24.0, 32.0]);
        }
        assert_eq!(LAUNCHES.load(SeqCst), launches);
    });
}
