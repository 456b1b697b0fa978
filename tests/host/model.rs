//! Holds the runtime against a model in which every call takes effect at once.
//!
//! The mock defers all work, and the seed chooses which stream goes on, so a missing wait or an early
//! reuse of memory gives a wrong value.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use stream_executor::DType::I32;
use stream_executor::{
    Buffer, Descriptor, Device, Event, HostBuffer, HostOp, Layout, Plan, Registry, Result, Stream,
};
use stream_executor_mock::{CallKind, Fault, MockPlatform};

const LEN: usize = 8;
const STREAMS: usize = 3;
const MAX_BUFFERS: usize = 6;
const STEPS: usize = 300;

/// A buffer, and what the model says of it.
struct Tracked<B> {
    buffer: B,
    values: Vec<i32>,
    /// The step that last wrote it.
    written_at: usize,
}

struct RecordedEvent {
    event: Event,
    recorded_at: usize,
}

struct World {
    mock: MockPlatform,
    device: Device,
    streams: Vec<Stream>,
    add_one: Plan,
    reverse: HostOp,
    buffers: Vec<Tracked<Buffer>>,
    pinned: Tracked<HostBuffer<i32>>,
    events: Vec<RecordedEvent>,
    /// Of the callbacks that have run during this step, the last step that enqueued one.
    latest_callback: Arc<AtomicUsize>,
    /// Whether a call has been made to fail. A wait may then cover all of a stream's work.
    has_faults: bool,
    step: usize,
    rng: Rng,
}

impl World {
    fn new(mock: &MockPlatform, seed: u64) -> Result<Self> {
        mock.on_launch("map", |launch| {
            let values: Vec<_> = launch.read::<i32>("inputs.x").iter().map(|x| x + 1).collect();
            launch.write("out", &values);
        });
        let device = Registry::with(mock)?.open("mock")?;
        let operands = Descriptor::new("map")
            .read("inputs.x", Layout::dense(I32, [LEN]))
            .write("out", Layout::dense(I32, [LEN]));
        let reverse = device.host_op(&operands, |operands| {
            let out = operands.write::<i32>("out")?;
            out.copy_from_slice(operands.read("inputs.x")?);
            out.reverse();
            Ok(())
        })?;
        let add_one = device.kernels()?.plan(&operands.set("expr", "x + 1"))?;
        if seed % 2 == 1 {
            // With no room to spare, a stream has to take over memory that others still use.
            let room = (MAX_BUFFERS + 1) * LEN * size_of::<i32>();
            device.set_memory_limit(device.memory_stats().in_use + room as u64)?;
        }
        Ok(Self {
            mock: mock.clone(),
            streams: (0..STREAMS).map(|_| device.stream()).collect::<Result<_>>()?,
            add_one,
            reverse,
            buffers: Vec::new(),
            pinned: Tracked {
                buffer: device.host_buffer(LEN)?,
                values: vec![0; LEN],
                written_at: 0,
            },
            events: Vec::new(),
            latest_callback: Arc::default(),
            has_faults: false,
            step: 0,
            rng: Rng::with_seed(seed),
            device,
        })
    }

    /// A buffer that is taken out of the world, or a new one.
    fn take_buffer(&mut self, stream: usize) -> Result<Tracked<Buffer>> {
        if self.buffers.len() + 2 > MAX_BUFFERS || (!self.buffers.is_empty() && self.rng.bool()) {
            return Ok(self.buffers.swap_remove(self.rng.usize(..self.buffers.len())));
        }
        let mut values = vec![0; LEN];
        let buffer = if self.rng.usize(..4) == 0 {
            values.fill_with(|| self.rng.i32(..1000));
            self.device.upload(&values)?
        } else {
            self.streams[stream].zeros(I32, LEN)?
        };
        Ok(Tracked { buffer, values, written_at: self.step })
    }

    fn range(&mut self, len: usize) -> Range<usize> {
        let start = self.rng.usize(..=LEN - len);
        start..start + len
    }

    /// Enqueues work that reads one buffer and writes another.
    fn compute(&mut self, stream: usize) -> Result<()> {
        let from = self.take_buffer(stream)?;
        let mut to = self.take_buffer(stream)?;
        let len = self.rng.usize(1..=LEN);
        let source = self.range(len);
        let target = self.range(len);
        let stream = &self.streams[stream];
        let reads = [("inputs.x", &from.buffer)];
        match self.rng.usize(..4) {
            0 => {
                stream.launch(&self.add_one, &reads, &mut [("out", &mut to.buffer)])?;
                to.values = from.values.iter().map(|x| x + 1).collect();
            }
            1 => {
                stream.launch_host_op(&self.reverse, &reads, &mut [("out", &mut to.buffer)])?;
                to.values = from.values.iter().rev().copied().collect();
            }
            2 => {
                drop(to.buffer);
                to.buffer = stream.allocate(I32, LEN)?;
                self.streams[self.rng.usize(..STREAMS)].copy(&mut to.buffer, &from.buffer)?;
                to.values.clone_from(&from.values);
            }
            _ => {
                let mut part = to.buffer.slice_mut(target.clone())?;
                stream.copy(&mut part, &from.buffer.slice(source.clone())?)?;
                to.values[target].copy_from_slice(&from.values[source]);
            }
        }
        to.written_at = self.step;
        self.buffers.push(from);
        self.buffers.push(to);
        Ok(())
    }

    fn copy_through_pinned_memory(&mut self, stream: usize) -> Result<()> {
        let mut tracked = self.take_buffer(stream)?;
        let len = self.rng.usize(1..=LEN);
        let on_host = self.range(len);
        let on_device = self.range(len);
        let mut part = tracked.buffer.slice_mut(on_device.clone())?;
        let stream = &self.streams[stream];
        if self.rng.bool() {
            stream.copy_range_to_host(&mut self.pinned.buffer, on_host.clone(), &part)?;
            self.pinned.values[on_host].copy_from_slice(&tracked.values[on_device]);
            self.pinned.written_at = self.step;
        } else {
            stream.copy_range_to_device(&mut part, &self.pinned.buffer, on_host.clone())?;
            tracked.values[on_device].copy_from_slice(&self.pinned.values[on_host]);
            tracked.written_at = self.step;
        }
        self.buffers.push(tracked);
        Ok(())
    }

    /// Makes a host wait for the work up to `step`, which may run no callback that came later.
    fn wait_for<T>(&self, step: usize, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        self.latest_callback.store(0, SeqCst);
        let value = wait()?;
        let latest = self.latest_callback.load(SeqCst);
        let is_in_order = latest <= step || self.has_faults;
        assert!(is_in_order, "a wait for step {step} ran the callback of step {latest}");
        Ok(value)
    }

    fn check(&self, tracked: &Tracked<Buffer>) -> Result<()> {
        let found = self.wait_for(tracked.written_at, || tracked.buffer.to_vec::<i32>())?;
        assert_eq!(found, tracked.values, "at step {}", self.step);
        Ok(())
    }

    fn act(&mut self) -> Result<()> {
        self.step += 1;
        let stream = self.rng.usize(..STREAMS);
        match self.rng.usize(..32) {
            0..12 => self.compute(stream)?,
            12..15 => self.copy_through_pinned_memory(stream)?,
            15..20 => drop(self.take_buffer(stream)?),
            20..23 => {
                let latest = self.latest_callback.clone();
                let step = self.step;
                self.streams[stream].call_host(move || _ = latest.fetch_max(step, SeqCst))?;
            }
            23 | 24 => {
                let event = self.streams[stream].record()?;
                self.events.push(RecordedEvent { event, recorded_at: self.step });
            }
            25 | 26 => {
                let Some(index) = self.rng.choice(0..self.events.len()) else { return Ok(()) };
                let RecordedEvent { event, recorded_at } = self.events.swap_remove(index);
                if self.rng.bool() {
                    self.streams[stream].wait(&event)?;
                } else {
                    self.wait_for(recorded_at, || event.synchronize())?;
                }
            }
            27 => {
                let tracked = self.take_buffer(stream)?;
                self.check(&tracked)?;
                self.buffers.push(tracked);
            }
            28 => {
                let found =
                    self.wait_for(self.pinned.written_at, || self.pinned.buffer.as_slice())?;
                assert_eq!(found, self.pinned.values, "at step {}", self.step);
            }
            _ => {
                for _ in 0..self.rng.usize(..30) {
                    self.mock.run_next(self.rng.usize(..));
                }
            }
        }
        Ok(())
    }
}

#[test]
fn work_that_runs_in_any_order_gives_the_results_of_the_order_of_the_calls() {
    for seed in 0..100 {
        println!("seed {seed}");
        let mock = MockPlatform::new().deferring_work();
        let mut world = World::new(&mock, seed).unwrap();
        for _ in 0..STEPS {
            world.act().unwrap();
        }
        for tracked in &world.buffers {
            world.check(tracked).unwrap();
        }
        drop(world);
        assert_eq!(mock.live_objects(), 0);
    }
}

#[test]
fn after_a_fault_each_read_gives_an_error_or_the_right_values() {
    use CallKind::{CallHost, Copy, Launch, Query, Record, Wait, Zero};
    for seed in 0..100 {
        println!("seed {seed}");
        let mock = MockPlatform::new().deferring_work();
        let mut world = World::new(&mock, seed).unwrap();
        world.has_faults = true;
        let mut failed_steps = 0;
        for step in 0..STEPS {
            if step % 30 == 0 {
                let kind = world.rng.choice([CallHost, Copy, Launch, Query, Record, Wait, Zero]);
                mock.fail_next(kind.unwrap(), Fault::Failed("a fault".into()));
            }
            // A step that fails drops the buffers that it had taken.
            if world.act().is_err() {
                failed_steps += 1;
                world.streams[world.rng.usize(..STREAMS)] = world.device.stream().unwrap();
            }
        }
        assert!((1..STEPS / 2).contains(&failed_steps), "{failed_steps}");
        drop(world);
        assert_eq!(mock.live_objects(), 0);
    }
}
