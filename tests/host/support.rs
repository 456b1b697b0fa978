use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};

use stream_executor::DType::F32;
use stream_executor::{Device, Program, ProgramBuilder, Registry, Stream, Tensor, Tensors};
use stream_executor_mock::MockPlatform;

pub use crate::logs::{logged, warnings};

pub fn cpu() -> Device {
    Registry::discover().unwrap().open("cpu").unwrap()
}

pub fn mock() -> (MockPlatform, Device) {
    let mock = MockPlatform::new();
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    (mock, device)
}

/// A mock that does its work only when it is waited for.
pub fn deferring_mock() -> (MockPlatform, Device) {
    let mock = MockPlatform::new().deferring_work();
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    (mock, device)
}

pub fn open_each(registry: &Registry, platform: &str, count: usize) -> Vec<Device> {
    (0..count).map(|ordinal| registry.open(&format!("{platform}:{ordinal}")).unwrap()).collect()
}

pub fn cpus(count: usize) -> Vec<Device> {
    open_each(&Registry::discover().unwrap(), "cpu", count)
}

pub fn mocks(count: usize) -> (MockPlatform, Vec<Device>) {
    let info = stream_executor::DeviceInfo::new("Mock device", "mock", 1 << 30);
    let mock = MockPlatform::new().with_devices(vec![info; count]);
    let devices = open_each(&Registry::with(&mock).unwrap(), "mock", count);
    (mock, devices)
}

/// Gives each item a thread of its own.
pub fn on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// From `x` of `len` `f32` to `y`, their sum over all replicas.
pub fn summing(len: usize) -> Program {
    let p = ProgramBuilder::new();
    p.output("y", p.input("x", F32, [len]).all_reduce(stream_executor::Combine::Sum));
    p.build().unwrap()
}

/// Executes a program from `x` to `y` of the same length, and waits for it.
pub fn execute(
    executable: &mut stream_executor::Executable,
    x: &[f32],
) -> stream_executor::Result<Vec<f32>> {
    let device = executable.device().clone();
    let (stream, mut y) = (device.stream()?, device.zeros(F32, x.len())?);
    executable.execute(&stream, &[("x", &device.upload(x)?)], &mut [("y", &mut y)])?;
    y.to_vec()
}

/// A plugin's shared library, which Cargo builds beside the tests.
pub fn library(plugin: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("libstream_executor_{plugin}.so"))
}

/// Holds back the stream's later work until the result is dropped.
pub fn hold(stream: &Stream) -> Sender<()> {
    let (release, released) = channel();
    stream.call_host(move || _ = released.recv()).unwrap();
    release
}

/// A program with a thunk of each kind, from `x` of 32 `f32` to `y` of 8, and its constants.
pub fn every_kind() -> (Program, Tensors) {
    let p = ProgramBuilder::new();
    let features =
        p.input("x", F32, [1, 16, 2]).conv(p.constant("w", F32, [4, 3, 2])).pad(1).emit();
    let signal = features.transpose().rfft(1).irfft(1, 16);
    p.output("y", signal.matmul(p.constant("m", F32, [16, 2])).emit().map("tanh(x)"));
    let constant =
        |shape: &[usize]| Tensor::new(shape, &vec![0.1f32; shape.iter().product()]).unwrap();
    (
        p.build().unwrap(),
        Tensors::from_iter([("w", constant(&[4, 3, 2])), ("m", constant(&[16, 2]))]),
    )
}

/// Whether the calling test has its process to itself. If not, it has now passed in one that it has.
pub fn is_alone() -> bool {
    const MARK: &str = "TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1");
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What all threads have allocated and not freed.
pub fn heap_bytes() -> usize {
    HEAP_BYTES.load(Relaxed)
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// The number of heap allocations that `body` makes on this thread.
pub fn allocations(body: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    body();
    ALLOCATIONS.get() - before
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: `GlobalAlloc`'s callers give a layout whose size is not 0.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` had `pointer` from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
