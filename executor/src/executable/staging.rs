//! Executes on a framework's tensors, which may be misaligned or overlap.

use std::collections::HashMap;

use super::Executable;
use crate::program::{BufferSpec, Role};
use crate::{ALIGNMENT, Buffer, Result, Stream};

fn is_aligned(buffer: &Buffer) -> bool {
    buffer.address().is_multiple_of(ALIGNMENT)
}

fn copy_of(buffer: &Buffer, stream: &Stream) -> Result<Buffer> {
    let mut copy = stream.allocate(buffer.dtype(), buffer.len())?;
    stream.copy(&mut copy, buffer)?;
    Ok(copy)
}

fn is_read(spec: &&BufferSpec) -> bool {
    matches!(spec.role, Role::Input | Role::InOut)
}

impl Executable {
    /// The buffers whose contents a host gives: the inputs, and those that the program both reads and
    /// writes.
    pub fn all_reads(&self) -> impl Iterator<Item = &BufferSpec> {
        self.ports.iter().map(|port| &port.spec).filter(is_read)
    }

    /// The one of [`Self::all_reads`] that has this name.
    pub fn reads(&self, name: &str) -> Option<&BufferSpec> {
        self.port(name).map(|port| &port.spec).filter(is_read)
    }

    /// Like [`Self::execute`], with a copy on `stream` wherever that would refuse a buffer. So it may
    /// allocate.
    ///
    /// - A buffer may be misaligned, and an input may share memory with an output.
    /// - An output may be named several times.
    /// - A buffer that the program both reads and writes may also be named among the inputs, which
    ///   gives its old contents. If the two are the same memory, nothing is copied.
    pub fn execute_staged(
        &mut self,
        stream: &Stream,
        inputs: &[(&str, &Buffer)],
        outputs: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        // What the program writes for each name: the first such output, or a stand-in for it.
        let mut targets = HashMap::new();
        for (name, output) in outputs.iter_mut() {
            if !targets.contains_key(name) {
                let target = if is_aligned(output) {
                    output.slice_mut(..)?
                } else if self.reads(name).is_some() {
                    copy_of(output, stream)?
                } else {
                    stream.allocate(output.dtype(), output.len())?
                };
                targets.insert(*name, target);
            }
        }

        let mut by_address: Vec<_> = targets.values().filter(|target| !target.is_empty()).collect();
        by_address.sort_unstable_by_key(|target| target.address());
        let mut sources = Vec::new();
        for &(name, input) in inputs {
            if targets.get(name).is_some_and(|target| target.address() == input.address()) {
                continue;
            }
            // Targets that overlap each other are refused below, so only the last to start can reach it.
            let before_end =
                by_address.partition_point(|it| it.address() < input.address() + input.bytes());
            let is_overwritten =
                by_address[..before_end].last().is_some_and(|it| it.overlaps(input));
            let is_usable = is_aligned(input) && !is_overwritten;
            sources
                .push((name, if is_usable { input.slice(..)? } else { copy_of(input, stream)? }));
        }
        let mut reads = Vec::new();
        for (name, source) in &sources {
            match targets.get_mut(name) {
                Some(target) => stream.copy(target, source)?,
                None => reads.push((*name, source)),
            }
        }

        let mut writes: Vec<_> = targets.iter_mut().map(|(name, target)| (*name, target)).collect();
        self.execute(stream, &reads, &mut writes)?;
        for (name, output) in outputs {
            if output.address() != targets[name].address() {
                stream.copy(output, &targets[name])?;
            }
        }
        Ok(())
    }
}
