//! Runs the candidates for one operation on memory of its own, to check and to time them.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk::{self as sdk, ALIGNMENT, Direction, Operand, Space};

use crate::planning::lowered::{Bump, Recipe, Slot, aligned};
use crate::plugin::{RawPlan, RawStream};
use crate::reference::SpotCheck;
use crate::runtime::allocator::Block;
use crate::runtime::capture::Recorder;
use crate::runtime::order::Claim;
use crate::runtime::timing::{benchmark, fastest};
use crate::{Descriptor, Device, Result};

/// The launches that are timed as one. Each has its own copy of the constants, since in a real
/// program those have left the cache by the time that they are needed again.
const REPEATS: usize = 8;
const MOST_COPIED_BYTES: usize = 32 << 20;
/// Writing this much empties the last cache of any GPU.
const FLUSH_BYTES: usize = 128 << 20;
/// One launch that takes this long can be timed alone.
const LONG: Duration = Duration::from_micros(500);
const ROUNDS: usize = 5;

pub(super) struct Trial<'a> {
    device: &'a Device,
    descriptor: &'a Descriptor,
    check: &'a SpotCheck,
    memory: Block,
    /// The address of each operand's first copy, and the distance to the next, which may be 0.
    places: Vec<(usize, usize)>,
    entrants: Vec<Entrant>,
    /// As large as any entrant needs.
    scratch: (Block, usize),
}

struct Entrant {
    algorithm: String,
    steps: Vec<(Arc<RawPlan>, Vec<Slot>)>,
    /// The constants that it takes in a form of its own, by operand.
    prepared: Vec<(usize, Block)>,
}

impl<'a> Trial<'a> {
    pub fn new(
        device: &'a Device,
        descriptor: &'a Descriptor,
        check: &'a SpotCheck,
    ) -> Result<Self> {
        let mut size = Bump::default();
        let mut place = |operand: &Operand| {
            let start = operand.byte_range().start % ALIGNMENT;
            let bytes = aligned(start + operand.byte_range().len());
            let step = if operand.constant && bytes <= MOST_COPIED_BYTES { bytes } else { 0 };
            (size.take(bytes.max(REPEATS * step)).saturating_add(start), step)
        };
        let own: Vec<_> = descriptor.operands.iter().map(&mut place).collect();
        let memory = device.open.allocate(Space::Device, size.0)?;
        let places =
            descriptor.operands.iter().map(|operand| own[operand.same_as.unwrap_or(operand.index)]);
        let places: Vec<_> = places.map(|(offset, step)| (memory.address + offset, step)).collect();

        device.open.run_now(&mut [Claim::write(&memory.resource)], |stream| {
            descriptor.operands.iter().filter(|operand| !operand.is_written()).try_for_each(
                |operand| {
                    let ((first, step), bytes) =
                        (places[operand.index], operand.byte_range().len());
                    // SAFETY: every copy lies in the claimed block, and `run_now` returns after the work.
                    unsafe {
                        stream.repeat(first, bytes, check.pattern(operand))?;
                        (1..REPEATS).filter(|_| step > 0).try_for_each(|copy| {
                            stream.copy(Direction::OnDevice, first + copy * step, first, bytes)
                        })
                    }
                },
            )
        })?;
        let scratch = (device.open.allocate(Space::Device, 0)?, 0);
        Ok(Self { device, descriptor, check, memory, places, entrants: Vec::new(), scratch })
    }

    /// Runs a recipe, and says how its answer is wrong. If it is not, the recipe will be timed.
    pub fn enter(&mut self, recipe: &Recipe) -> Result<Option<String>> {
        let (device, operands) = (&self.device.open, &self.descriptor.operands);
        if recipe.scratch_bytes > self.scratch.1 {
            self.scratch =
                (device.allocate(Space::Device, recipe.scratch_bytes)?, recipe.scratch_bytes);
        }
        let prepared = recipe.preparations.iter().map(|preparation| {
            let source =
                Block { address: self.places[preparation.operand].0, ..self.memory.clone() };
            // SAFETY: the whole view lies there.
            Ok((preparation.operand, unsafe { preparation.run(device, source) }?))
        });
        let entrant = Entrant {
            algorithm: recipe.algorithm.clone(),
            steps: recipe
                .steps
                .iter()
                .map(|step| (step.plan.clone(), step.arguments.clone()))
                .collect(),
            prepared: prepared.collect::<Result<_>>()?,
        };

        let Some(out) = operands.iter().find(|operand| operand.is_written()) else {
            return Ok(None);
        };
        let (start, size) = (self.places[out.index].0, out.dtype.size());
        // A result that is never written keeps these values, which are not the right ones either.
        let before = self.check.pattern(out);
        let mut found = self.device.host_buffer::<u8>(self.check.offsets.len() * size)?;
        let mut claims = [Claim::write(&self.memory.resource), Claim::write(&found.block.resource)];
        // SAFETY: every range lies in memory that this holds, and `run_now` returns after the work.
        device.run_now(&mut claims, |stream| unsafe {
            stream.repeat(start, out.byte_range().len(), before)?;
            self.launch(stream, &entrant, 1)?;
            self.check.offsets.iter().enumerate().try_for_each(|(spot, offset)| {
                stream.copy(
                    Direction::ToHost,
                    found.block.address + spot * size,
                    start + offset * size,
                    size,
                )
            })
        })?;
        let difference = self.check.difference(found.as_mut_slice()?.to_vec());
        self.entrants.extend(difference.is_none().then_some(entrant));
        Ok(difference)
    }

    /// # Safety
    /// `self` and the entrant outlive the work, and nothing else uses their memory meanwhile.
    unsafe fn launch(
        &self,
        stream: &RawStream,
        entrant: &Entrant,
        repeats: usize,
    ) -> sdk::Result<()> {
        (0..repeats).try_for_each(|copy| {
            let address = |slot: &Slot| match *slot {
                Slot::Scratch(offset) => self.scratch.0.address + offset,
                Slot::Operand(index) => {
                    match entrant.prepared.iter().find(|(of, _)| *of == index) {
                        Some((_, block)) => block.address,
                        None => self.places[index].0 + copy * self.places[index].1,
                    }
                }
            };
            // SAFETY: the caller's promise, and each address holds what the recipe was made for.
            entrant.steps.iter().try_for_each(|(plan, arguments)| unsafe {
                stream.launch(plan.execute, arguments.iter().map(address))
            })
        })
    }

    /// The place of the fastest among those that were entered with a right answer.
    pub fn fastest(&self) -> Result<usize> {
        let (device, entrants) = (&self.device.open, &self.entrants);
        if entrants.len() < 2 {
            return Ok(0);
        }
        let claims = &mut [Claim::write(&self.memory.resource)];
        // SAFETY: here and below, `benchmark` returns after the work, and a capture runs none.
        let launch = |stream: &RawStream, index: usize, repeats| unsafe {
            self.launch(stream, &entrants[index], repeats)
        };
        let rough = benchmark(
            device,
            claims,
            entrants.len(),
            1,
            |_| Ok(()),
            |stream, index| launch(stream, index, 1),
        )?;
        let best = rough[fastest(&rough)];
        let close: Vec<_> =
            (0..entrants.len()).filter(|&index| rough[index] <= 2 * best + LONG).collect();
        let repeats = if best < LONG { REPEATS } else { 1 };

        // Without a graph, a short kernel's time is that of its launch on the host.
        let is_capturable =
            entrants.iter().flat_map(|it| &it.steps).all(|(plan, _)| plan.is_capturable);
        let capture = || {
            let recorder = Recorder::new(device, 1)?;
            let graph =
                |&index: &usize| recorder.capture(|lanes, _| launch(&lanes[0], index, repeats));
            close.iter().map(graph).collect::<sdk::Result<Vec<_>>>()
        };
        let graphs = is_capturable.then(capture).and_then(Result::ok);
        let flush = graphs.as_ref().and_then(|_| device.allocate(Space::Device, FLUSH_BYTES).ok());
        // SAFETY: as above.
        let times = unsafe {
            let prepare = |stream: &RawStream| {
                flush.iter().try_for_each(|it| stream.zero(it.address, FLUSH_BYTES))
            };
            benchmark(device, claims, close.len(), ROUNDS, prepare, |stream, place| match &graphs {
                Some(graphs) => stream.launch(graphs[place].execute, std::iter::empty()),
                None => launch(stream, close[place], repeats),
            })
        }?;
        let results = close.iter().zip(&times).map(|(&index, time)| {
            format!("{} {:.1?}", entrants[index].algorithm, *time / repeats as u32)
        });
        tracing::debug!("timed {}: {}", self.descriptor, results.collect::<Vec<_>>().join(", "));
        Ok(close[fastest(&times)])
    }
}
