//! Makes one thunk of the neighbours that a library can do in one launch.
//!
//! The library decides. A [`Bundle`] grows by one thunk at a time, for as long as the library lists an
//! algorithm for it. Every operand keeps its buffer, so nothing changes for the other thunks.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::ops::{Bundle, Overlap};

use super::lower::{Buffers, LoweredThunk, Module};
use super::{Stage, descriptor, library_of};
use crate::base::headroom::Headroom;
use crate::base::ranges::overlap;
use crate::program::{Node, Role};
use crate::{Descriptor, Library, Result};

/// `pinned` has the positions of the thunks that have to stay as they were written.
pub(super) fn run(
    module: &mut Module<'_>,
    libraries: &[Library],
    pinned: &HashSet<usize>,
) -> Result<()> {
    if !libraries.iter().any(|library| library.raw.takes_bundles) {
        return Ok(());
    }
    let headroom = Headroom::new(module.thunks.len());
    let mut bundler = Bundler {
        buffers: &module.buffers,
        libraries,
        pinned,
        operand_counts: operand_counts(module),
        verdicts: HashMap::new(),
    };
    let mut done = Vec::with_capacity(module.thunks.len());
    let mut growing = Growing::default();
    for (index, thunk) in std::mem::take(&mut module.thunks).into_iter().enumerate() {
        headroom.check(index)?;
        if thunk.stage == Stage::Initialize {
            done.push(thunk);
            continue;
        }
        growing.members.push(thunk);
        if let Some(joined) = bundler.offer(&growing.members) {
            growing.joined = Some(joined);
        } else {
            let next = Growing { members: Vec::from_iter(growing.members.pop()), joined: None };
            done.extend(std::mem::replace(&mut growing, next).finish());
        }
    }
    done.extend(growing.finish());
    module.thunks = done;
    Ok(())
}

/// The thunks that the next one may join.
#[derive(Default)]
struct Growing<'p> {
    members: Vec<LoweredThunk<'p>>,
    /// The members as one thunk, once there are two.
    joined: Option<LoweredThunk<'p>>,
}

impl<'p> Growing<'p> {
    /// The thunk that does their work, if there are any.
    fn finish(mut self) -> Option<LoweredThunk<'p>> {
        self.joined.or_else(|| self.members.pop())
    }
}

/// For each buffer, the number of operands that name it.
fn operand_counts(module: &Module<'_>) -> Vec<usize> {
    let mut counts = vec![0; module.buffers.specs.len()];
    for &buffer in module.thunks.iter().flat_map(|thunk| &thunk.node.buffers) {
        counts[buffer] += 1;
    }
    counts
}

struct Bundler<'a> {
    buffers: &'a Buffers,
    libraries: &'a [Library],
    pinned: &'a HashSet<usize>,
    operand_counts: Vec<usize>,
    /// Whether each bundle that has been offered was taken. A model's layers repeat.
    verdicts: HashMap<Descriptor, bool>,
}

impl<'a> Bundler<'a> {
    /// The members as one thunk, if there are several and their library takes them.
    fn offer<'p>(&mut self, members: &[LoweredThunk<'p>]) -> Option<LoweredThunk<'p>> {
        let [first, .., last] = members else { return None };
        let library = self.willing_library(first)?;
        let operands: usize = members.iter().map(|member| member.node.buffers.len()).sum();
        let is_of_one_plugin =
            self.willing_library(last)?.raw.factory.plugin == library.raw.factory.plugin;
        if !is_of_one_plugin || operands >= MAX_ARGUMENTS {
            return None;
        }
        let joined = LoweredThunk {
            node: Cow::Owned(Node {
                custom_kind: Some(library.kind().clone()),
                ..self.join(members)
            }),
            origins: members.iter().flat_map(|member| member.origins.iter().copied()).collect(),
            helps: None,
            may_overflow: false,
            position: last.position,
            stage: Stage::Execute,
            is_rewritten: true,
        };
        // A failure is a refusal too. If it lasts, the members' own plans report it.
        let ask =
            |bundle: &Descriptor| library.raw.algorithms(bundle).is_ok_and(|it| !it.is_empty());
        let is_taken =
            self.verdicts.entry(descriptor(&joined, self.buffers)).or_insert_with_key(ask);
        is_taken.then_some(joined)
    }

    /// The library of a thunk that may be a member.
    fn willing_library(&self, thunk: &LoweredThunk<'_>) -> Option<&'a Library> {
        let is_pinned = thunk.origins.iter().any(|origin| self.pinned.contains(origin));
        if is_pinned || thunk.helps.is_some() || !thunk.node.is_of_the_format() {
            return None;
        }
        library_of(&thunk.node, self.libraries).filter(|library| library.raw.takes_bundles)
    }

    fn join(&self, members: &[LoweredThunk<'_>]) -> Node {
        let mut bundle = Bundle::default();
        let mut buffers = Vec::new();
        for LoweredThunk { node, .. } in members {
            let mut member = node.descriptor.clone();
            for operand in &mut member.operands {
                operand.index += buffers.len();
                operand.same_as = operand.same_as.map(|written| written + buffers.len());
            }
            buffers.extend(&node.buffers);
            bundle.overlaps.extend(overlaps(&bundle, &member, &buffers));
            bundle.members.push(member);
        }
        let is_private = |buffer: usize| {
            let inside = buffers.iter().filter(|&&other| other == buffer).count();
            self.buffers.specs[buffer].role == Role::Temp && inside == self.operand_counts[buffer]
        };
        let written = bundle.operands().filter(|operand| operand.is_written());
        bundle.private = written.map(|it| it.index).filter(|&it| is_private(buffers[it])).collect();
        Node { descriptor: bundle.to_descriptor(), buffers, ..Node::new(Bundle::OP) }
    }
}

/// The overlaps of `member` with the members so far. `buffers` has the buffer of each operand.
fn overlaps(bundle: &Bundle, member: &Descriptor, buffers: &[usize]) -> Vec<Overlap> {
    let mut found = Vec::new();
    for later in &member.operands {
        for earlier in bundle.operands().filter(|it| buffers[it.index] == buffers[later.index]) {
            let is_written = earlier.is_written() || later.is_written();
            if is_written && overlap(&earlier.byte_range(), &later.byte_range()) {
                let distance = later.byte_range().start as i64 - earlier.byte_range().start as i64;
                found.push(Overlap { earlier: earlier.index, later: later.index, distance });
            }
        }
    }
    found
}
