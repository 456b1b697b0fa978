//! The constants and state that programs on one device share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use stream_executor_sdk::quoted;

use crate::planning::lowered::Preparation;
use crate::program::{BufferSpec, Role};
use crate::runtime::allocator::Block;
use crate::runtime::order::Resource;
use crate::{Buffer, DType, Device, Error, Layout, Result, Tensors};

/// Lets several programs share their state, and one copy of each constant in each packed layout.
///
/// A host with a few shapes, such as a prompt and then single tokens, initializes a program for
/// each with [`Program::initialize_in`](super::Program::initialize_in). Buffers are matched by
/// name. The executables keep what they use, so the store may be dropped before them.
pub struct Store<'data> {
    pub(super) device: Device,
    data: &'data Tensors,
    state: HashMap<String, (Vec<usize>, Buffer)>,
    /// Weak, so that a constant that every plan has packed does not stay beside its packed forms.
    constants: HashMap<ConstantKey, (Weak<Resource>, usize)>,
}

/// A constant's name and type, and which form of which view of it.
type ConstantKey = (String, DType, Option<(Layout, String)>);

impl<'data> Store<'data> {
    /// A store whose constants, and any initial state, come from `data`.
    pub fn new(device: &Device, data: &'data Tensors) -> Self {
        Self { device: device.clone(), data, state: HashMap::new(), constants: HashMap::new() }
    }

    /// Finds a missing or misshapen tensor, before any plan is built.
    pub(super) fn check(&self, spec: &BufferSpec) -> Result<()> {
        if spec.role == Role::Constant
            || (spec.role == Role::State && self.data.contains(&spec.name))
        {
            self.data.matching(&spec.name, spec.dtype, &spec.shape)?;
        }
        Ok(())
    }

    fn upload(&self, spec: &BufferSpec) -> Result<Buffer> {
        let buffer =
            self.device.upload_tensor(&self.data.get_as(&spec.name, spec.dtype, &spec.shape)?)?;
        // No other buffer is likely to want a weight's memory.
        buffer.block.keep_out_of_pool();
        Ok(buffer)
    }

    pub(super) fn state(&mut self, spec: &BufferSpec) -> Result<Buffer> {
        if !self.state.contains_key(&spec.name) {
            let given = self.data.contains(&spec.name);
            let buffer = if given {
                self.upload(spec)
            } else {
                self.device.zeros(spec.dtype, spec.elements())
            };
            self.state.insert(spec.name.clone(), (spec.shape.clone(), buffer?));
        }
        let (shape, buffer) = &self.state[&spec.name];
        if (buffer.dtype(), shape) == (spec.dtype, &spec.shape) {
            return Ok(buffer.alias());
        }
        Err(Error::InvalidData {
            subject: format!("the state {}", quoted(&spec.name)),
            reason: format!(
                "is {}{shape:?} in an earlier program, but {} here",
                buffer.dtype(),
                spec.layout()
            ),
        })
    }

    /// A whole constant, as the program declares it.
    pub(super) fn constant(&mut self, spec: &BufferSpec) -> Result<Block> {
        self.cached((spec.name.clone(), spec.dtype, None), |store| Ok(store.upload(spec)?.block))
    }

    /// The form of a view of a constant that a plan wants. `view` has been validated. If the
    /// whole constant has to be uploaded, it is left in `source`.
    pub(super) fn prepared(
        &mut self,
        spec: &BufferSpec,
        view: &Layout,
        preparation: &Preparation,
        source: &mut Option<Block>,
    ) -> Result<Block> {
        let form = Some((view.clone(), preparation.key.clone()));
        self.cached((spec.name.clone(), spec.dtype, form), |store| {
            let whole = source.insert(store.constant(spec)?).clone();
            let source = Block { address: whole.address + view.byte_range().start, ..whole };
            // SAFETY: validation has kept the view inside its buffer, all of which was uploaded.
            unsafe { preparation.run(&store.device.open, source) }
        })
    }

    fn cached(
        &mut self,
        key: ConstantKey,
        make: impl FnOnce(&mut Self) -> Result<Block>,
    ) -> Result<Block> {
        if let Some((resource, address)) = self.constants.get(&key)
            && let Some(resource) = resource.upgrade()
        {
            return Ok(Block { resource, address: *address });
        }
        let block = make(self)?;
        self.constants.insert(key, (Arc::downgrade(&block.resource), block.address));
        Ok(block)
    }
}

impl std::fmt::Debug for Store<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.device.name()).finish()
    }
}
