//! Many threads use and drop everything in random orders, with work in flight.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use stream_executor::DType::F32;
use stream_executor::{
    Buffer, Descriptor, Device, Event, Executable, HostBuffer, Layout, Plan, Program,
    ProgramBuilder, Registry, Result, Stream, Tensor, Tensors,
};

use crate::support::on_threads;

const SIDE: usize = 16;
const LEN: usize = SIDE * SIDE;
const DEVICES: usize = 2;
const THREADS: u64 = 6;

/// What a buffer holds is known by its first element.
fn ramp(first: f32) -> Vec<f32> {
    (0..LEN).map(|index| first + index as f32).collect()
}

/// Things that any thread may take, use and put back. No lock is held meanwhile.
struct Pool<T>(Mutex<Vec<T>>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Send + 'static> Pool<T> {
    fn take(&self, rng: &mut Rng) -> Option<T> {
        let mut items = self.0.lock().unwrap();
        let index = rng.choice(0..items.len())?;
        Some(items.swap_remove(index))
    }

    fn take_or(&self, rng: &mut Rng, make: impl FnOnce() -> Result<T>) -> Result<T> {
        self.take(rng).map_or_else(make, Ok)
    }

    /// Keeps `item`, drops it now, or has a callback of `stream` drop it.
    fn release(&self, rng: &mut Rng, stream: &Stream, item: T) -> Result<()> {
        match rng.usize(..12) {
            0 | 1 => drop(item),
            2 => stream.call_host(move || drop(item))?,
            _ => self.0.lock().unwrap().push(item),
        }
        Ok(())
    }

    fn into_items(self) -> impl Iterator<Item = Box<dyn Send>> {
        self.0.into_inner().unwrap().into_iter().map(|item| Box::new(item) as _)
    }
}

/// What has been made on one device. Each buffer comes with the start of its ramp, and an
/// executable with its number of executions.
#[derive(Default)]
struct Things {
    streams: Pool<Arc<Stream>>,
    buffers: Pool<(Buffer, f32)>,
    host_buffers: Pool<(HostBuffer<f32>, f32)>,
    plans: Pool<Arc<Plan>>,
    executables: Pool<(Executable, f32)>,
    events: Pool<Event>,
}

struct World {
    registry: Registry,
    things: [Things; DEVICES],
    program: Program,
    identity: Tensors,
    /// The callbacks that have been enqueued, and have not run.
    pending: Arc<AtomicUsize>,
}

impl World {
    fn new() -> Result<Self> {
        // It adds the number of its executions to `x`, through a constant, the arena and a state.
        let p = ProgramBuilder::new();
        let count = p.state("count", F32, [1]);
        count.assign(count + 1.0);
        let x = p.input("x", F32, [SIDE, SIDE]) + count;
        p.output("y", x.matmul(p.constant("w", F32, [SIDE, SIDE])).emit());
        let ones: Vec<_> = (0..LEN).map(|at| f32::from(at / SIDE == at % SIDE)).collect();
        Ok(Self {
            registry: Registry::discover()?,
            things: Default::default(),
            program: p.build()?,
            identity: Tensors::from_iter([("w", Tensor::new([SIDE, SIDE], &ones)?)]),
            pending: Arc::default(),
        })
    }

    /// No handle is kept, so a device closes with the last thing that was made on it.
    fn open(&self, ordinal: usize) -> Result<Device> {
        self.registry.open(&format!("cpu:{ordinal}"))
    }

    fn buffer(&self, rng: &mut Rng, ordinal: usize) -> Result<(Buffer, f32)> {
        let first = f32::from(rng.u8(..));
        let make = || Ok((self.open(ordinal)?.upload(&ramp(first))?, first));
        self.things[ordinal].buffers.take_or(rng, make)
    }

    /// A plan that copies `a`, by a product with a constant that is dropped at once.
    fn plan(&self, device: &Device) -> Result<Arc<Plan>> {
        let square = || Layout::dense(F32, [SIDE, SIDE]);
        let gemm = Descriptor::new("gemm").read("a", square()).read("b", square());
        let (gemm, b) = (gemm.write("out", square()), self.identity.get("w")?);
        device.blas()?.plan_with_constants(&gemm, &[("b", &device.upload_tensor(b)?)]).map(Arc::new)
    }

    fn act(&self, rng: &mut Rng) -> Result<()> {
        let ordinal = rng.usize(..DEVICES);
        let things = &self.things[ordinal];
        let stream = things.streams.take_or(rng, || self.open(ordinal)?.stream().map(Arc::new))?;
        // Put back before its use, it may be another thread's at the same time.
        things.streams.release(rng, &stream, stream.clone())?;
        let device = stream.device();
        let (mut buffer, mut first) = self.buffer(rng, ordinal)?;
        match rng.usize(..9) {
            0 => {
                let source = rng.usize(..DEVICES);
                let from = self.buffer(rng, source)?;
                stream.copy(&mut buffer, &from.0)?;
                first = from.1;
                self.things[source].buffers.release(rng, &stream, from)?;
            }
            1 | 2 => {
                let (mut host, mut held) = things.host_buffers.take_or(rng, || {
                    let mut host = device.host_buffer(LEN)?;
                    host.as_mut_slice()?.copy_from_slice(&ramp(0.0));
                    Ok((host, 0.0))
                })?;
                match rng.usize(..3) {
                    0 => stream.copy_to_device(&mut buffer, &host).map(|()| first = held)?,
                    1 => stream.copy_to_host(&mut host, &buffer).map(|()| held = first)?,
                    _ => assert_eq!(host.as_slice()?, ramp(held)),
                }
                things.host_buffers.release(rng, &stream, (host, held))?;
            }
            3 => {
                let plan = things.plans.take_or(rng, || self.plan(device))?;
                things.plans.release(rng, &stream, plan.clone())?;
                let a = self.buffer(rng, ordinal)?;
                stream.launch(&plan, &[("a", &a.0)], &mut [("out", &mut buffer)])?;
                first = a.1;
                things.buffers.release(rng, &stream, a)?;
            }
            4 => {
                let make = || Ok((self.program.initialize(device, &self.identity)?, 0.0));
                let (mut executable, count) = things.executables.take_or(rng, make)?;
                let x = self.buffer(rng, ordinal)?;
                executable.execute(&stream, &[("x", &x.0)], &mut [("y", &mut buffer)])?;
                first = x.1 + count + 1.0;
                things.executables.release(rng, &stream, (executable, count + 1.0))?;
                things.buffers.release(rng, &stream, x)?;
            }
            5 => {
                let event = things.events.take_or(rng, || stream.record())?;
                match rng.usize(..4) {
                    0 => assert!(event.synchronize().and_then(|()| event.is_done())?),
                    _ => stream.wait(&event)?,
                }
                things.events.release(rng, &stream, event)?;
            }
            6 => assert_eq!(buffer.to_vec::<f32>()?, ramp(first)),
            _ => {
                // The pause lets work pile up behind it.
                let (pending, pause) = (self.pending.clone(), rng.u64(..500));
                pending.fetch_add(1, Relaxed);
                stream.call_host(move || {
                    std::thread::sleep(Duration::from_micros(pause));
                    pending.fetch_sub(1, Relaxed);
                })?;
            }
        }
        things.buffers.release(rng, &stream, (buffer, first))
    }

    /// Drops all that is left, from several threads, and checks the buffers whose turn it is.
    fn tear_down(self, rng: &mut Rng) {
        let mut all: Vec<Box<dyn FnOnce() + Send>> = Vec::new();
        let mut items: Vec<Box<dyn Send>> = vec![Box::new(self.registry)];
        for Things { streams, buffers, host_buffers, plans, executables, events } in self.things {
            items.extend(streams.into_items().chain(host_buffers.into_items()));
            items.extend(plans.into_items().chain(executables.into_items()));
            items.extend(events.into_items());
            for (buffer, first) in buffers.0.into_inner().unwrap() {
                all.push(Box::new(move || {
                    assert_eq!(buffer.to_vec::<f32>().unwrap(), ramp(first))
                }));
            }
        }
        all.extend(items.into_iter().map(|item| Box::new(|| drop(item)) as _));
        rng.shuffle(&mut all);
        let all = Mutex::new(all);
        on_threads(0..THREADS, |_| {
            std::iter::from_fn(|| all.lock().unwrap().pop()).for_each(|end| end());
        });
    }
}

#[test]
fn anything_may_be_dropped_on_any_thread_while_its_work_is_queued() {
    let rounds = std::env::var("STRESS_ROUNDS").map_or(40, |text| text.parse().unwrap());
    for round in 0..rounds {
        let (world, mut rng) = (World::new().unwrap(), Rng::with_seed(round));
        // In a short round, devices open and close as it goes on.
        let actions = rng.choice([3, 30, 300]).unwrap();
        on_threads((0..THREADS).map(|_| rng.fork()), |mut rng| {
            let outcome = (0..actions).try_for_each(|_| world.act(&mut rng));
            outcome.unwrap_or_else(|error| panic!("round {round}: {error}"));
        });
        let pending = world.pending.clone();
        world.tear_down(&mut rng);
        // A stream that a callback dropped is not waited for, so its work may still go on.
        while Arc::strong_count(&pending) > 1 {
            std::thread::yield_now();
        }
        assert_eq!(pending.load(Relaxed), 0, "round {round}: a callback was dropped, not run");
    }
}
