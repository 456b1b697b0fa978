//! Runs plans against plain loops, with each instruction set and on one thread and several.
//!
//! The conformance suite proves the ops. These cases are sized to reach each path inside them.

mod allocations;
mod attention;
mod conv;
mod gemm;
mod quantized;
mod windows;

use std::ptr::null_mut;
use std::sync::LazyLock;

use stream_executor_sdk::ops::Op;
use stream_executor_sdk::{DType, Descriptor, Layout, Plan};

use crate::machine::{Isa, Machine};
use crate::memory::Address;
use crate::threads::Threads;
use crate::view::View;

static MACHINES: LazyLock<Vec<Machine>> = LazyLock::new(|| {
    let machines = |isa: Isa| {
        let can_use_vnni = isa == Isa::Portable || isa.detect_vnni();
        [(1, false), (3, can_use_vnni)].map(|(count, has_vnni)| Machine {
            isa,
            has_vnni,
            threads: Threads::start(count).unwrap(),
        })
    };
    Isa::available().into_iter().flat_map(machines).collect()
});

/// All ones, which is NaN in every type: whatever a plan reads or writes astray shows.
#[derive(Clone)]
struct Memory(Vec<u64>);

impl Memory {
    fn new(bytes: usize) -> Self {
        Self(vec![u64::MAX; bytes.div_ceil(8) + 64])
    }

    fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }

    fn write(&mut self, layout: &Layout, values: &[f64]) {
        assert!(layout.byte_range().end <= 8 * self.0.len() && values.len() == layout.len());
        // SAFETY: the view fits.
        unsafe { View::new(layout).write(Isa::Portable, Address::new(self.start()), 0, values) }
    }

    fn read(&mut self, layout: &Layout) -> Vec<f64> {
        assert!(layout.byte_range().end <= 8 * self.0.len());
        let mut values = vec![0.0; layout.len()];
        // SAFETY: the view fits.
        unsafe { View::new(layout).read(Isa::Portable, Address::new(self.start()), 0, &mut values) }
        values
    }
}

/// How the elements of a test's operands are laid out.
#[derive(Clone, Copy, Debug)]
enum Order {
    Dense,
    /// With a gap after each run of the last axis.
    Padded,
    /// With the first axis innermost.
    Reversed,
}

impl Order {
    fn layout(self, dtype: DType, shape: &[usize]) -> Layout {
        let mut room = shape.to_vec();
        match self {
            Self::Dense => {}
            Self::Padded => room[shape.len() - 1] += 3,
            Self::Reversed => room.reverse(),
        }
        let mut strides = Layout::dense(dtype, room).strides;
        if let Self::Reversed = self {
            strides.reverse();
        }
        Layout::strided(dtype, shape, strides)
    }
}

/// An operation, and values for its operands.
struct Case {
    descriptor: Descriptor,
    /// The values of each operand, in row-major order.
    values: Vec<Vec<f64>>,
}

impl Case {
    fn new(mut descriptor: Descriptor, constants: &[&str]) -> Self {
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 11) as f64 / (1u64 << 52) as f64 - 1.0
        };
        let mut values = Vec::<Vec<_>>::new();
        for operand in &mut descriptor.operands {
            operand.constant = constants.contains(&&*operand.name);
            // By way of memory, to round them to the operand's type.
            let mut memory = Memory::new(operand.byte_range().end);
            let mut value = |_| match operand.dtype {
                DType::I8 => (128.0 * random()).floor(),
                DType::U8 => 128.0 * (random() + 1.0),
                _ => random(),
            };
            memory.write(operand, &(0..operand.len()).map(&mut value).collect::<Vec<_>>());
            values.push(
                operand.same_as.map_or_else(|| memory.read(operand), |twin| values[twin].clone()),
            );
        }
        Self { descriptor, values }
    }

    fn op(&self) -> Op {
        Op::parse(&self.descriptor).unwrap()
    }

    /// The values of an operand, or zeros if there is none.
    fn operand(&self, name: &str) -> impl Fn(usize) -> f64 {
        let values = self.descriptor.operand(name).map(|operand| &self.values[operand.index]);
        move |position| values.map_or(0.0, |values| values[position])
    }

    /// Gives `out`, once sure that the plan allocated nothing and wrote nothing else.
    fn run(&self, plan: &dyn Plan) -> Vec<f64> {
        let operands = &self.descriptor.operands;
        let mut memory: Vec<_> = operands.iter().map(|o| Memory::new(o.byte_range().end)).collect();
        for operand in operands {
            memory[operand.index].write(operand, &self.values[operand.index]);
        }
        for packing in plan.packings() {
            let mut packed = Memory::new(packing.bytes);
            let from = memory[packing.operand].start();
            // SAFETY: both are as large as the plan expects.
            unsafe { plan.pack(null_mut(), packing.operand, from, packed.start()).unwrap() };
            memory[packing.operand] = packed;
        }
        let before = memory.clone();
        let mut workspace = Memory::new(plan.workspace_bytes());
        let starts: Vec<_> = memory.iter_mut().map(Memory::start).collect();
        let arguments = operands.iter().map(|o| starts[o.same_as.unwrap_or(o.index)]);
        let arguments: Vec<_> = arguments.chain([workspace.start()]).collect();
        // SAFETY: each operand and the workspace are as large as the plan expects.
        let allocations =
            allocations::during(|| unsafe { plan.execute(null_mut(), &arguments).unwrap() });
        assert_eq!(allocations, 0, "{}", self.descriptor);

        let out = self.descriptor.operand("out").unwrap();
        let found = memory[out.index].read(out);
        memory[out.index].write(out, &self.values[out.index]);
        let is_intact = memory.iter().zip(&before).all(|(after, before)| after.0 == before.0)
            && workspace.0[plan.workspace_bytes().div_ceil(8)..]
                .iter()
                .all(|&word| word == u64::MAX);
        assert!(is_intact, "a stray write in {}", self.descriptor);
        found
    }

    /// Holds the plan of each machine to `expected`, within the conformance suite's tolerance or
    /// less.
    fn check(&self, expected: &[f64], plan: impl Fn(&'static Machine) -> Box<dyn Plan>) {
        let share = match self.descriptor.operands[0].dtype {
            DType::F16 => 1e-3,
            DType::Bf16 => 8e-3,
            DType::F32 => 1e-5,
            DType::F64 => 1e-13,
            DType::I8 | DType::U8 => 0.0,
            other => panic!("there is no tolerance for {other}"),
        };
        let limit = share * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
        for machine in MACHINES.iter() {
            for (at, (found, expected)) in
                self.run(&*plan(machine)).iter().zip(expected).enumerate()
            {
                assert!(
                    (found - expected).abs() <= limit,
                    "element {at} is {found}, not {expected}, with {:?} x{} in {}",
                    machine.isa,
                    machine.threads.count(),
                    self.descriptor
                );
            }
        }
    }
}

fn activate(name: &str, x: f64) -> f64 {
    match name {
        "relu" => x.max(0.0),
        "silu" => x / (1.0 + (-x).exp()),
        other => panic!("there is no reference for {other}"),
    }
}
