//! The constants and state that programs on one device share.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use stream_executor_sdk::quoted;

use crate::base::error::list;
use crate::program::{BufferSpec, Role};
use crate::runtime::allocator::Block;
use crate::runtime::order::Resource;
use crate::{Buffer, DType, Device, Error, Layout, Options, Result, Tensors};

/// Lets several programs share their state, and one copy of each constant in each packed layout.
///
/// A host with a few shapes, such as a prompt and then single tokens, initializes a program for
/// each with [`Program::initialize_in`](crate::Program::initialize_in). Buffers are matched by
/// name. The executables keep what they use, so the store may be dropped before them.
///
/// The store keeps a state until [`Self::drop_state`], and a constant only while some executable
/// uses it.
pub struct Store<'data> {
    pub(super) device: Device,
    data: Cow<'data, Tensors>,
    state: HashMap<String, SharedState>,
    /// The tensors whose overflow has been warned of. One tensor may be uploaded in many parts.
    overflowed: Mutex<HashSet<String>>,
    /// It is locked while a program's constants are loaded. Replicas in the host's memory share it.
    pub(super) constants: Arc<Mutex<SharedConstants>>,
}

/// The constants that some executable holds.
#[derive(Default)]
pub(crate) struct SharedConstants(HashMap<ConstantKey, SharedConstant>);

struct SharedState {
    shape: Vec<usize>,
    buffer: Buffer,
}

/// A constant's memory, for as long as an executable uses it. So one that every plan has packed does
/// not stay beside its packed forms.
struct SharedConstant {
    resource: Weak<Resource>,
    address: usize,
}

/// Names the contents of a constant's memory, whichever program made it.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct ConstantKey {
    pub source: ConstantSource,
    pub dtype: DType,
    pub bytes: usize,
    /// The view of it that has been prepared for a plan, and that preparation's key.
    pub prepared: Option<(Layout, String)>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum ConstantSource {
    /// The tensor of this name.
    Tensor(String),
    /// Folded thunks, by the hash of what they compute.
    Derived(u128),
}

impl Store<'static> {
    /// A store that owns `data`, so that it can live in a struct beside its executables.
    pub fn owning(device: &Device, data: Tensors) -> Self {
        Self::with_data(device, Cow::Owned(data))
    }
}

impl<'data> Store<'data> {
    /// A store whose constants, and any initial state, come from `data`.
    pub fn new(device: &Device, data: &'data Tensors) -> Self {
        Self::with_data(device, Cow::Borrowed(data))
    }

    fn with_data(device: &Device, data: Cow<'data, Tensors>) -> Self {
        Self {
            device: device.clone(),
            data,
            state: HashMap::new(),
            overflowed: Mutex::default(),
            constants: Arc::default(),
        }
    }

    /// Shares `constants` with other stores of the same data, whose devices can read each other's
    /// memory and pack in the same way.
    pub(crate) fn sharing(self, constants: Arc<Mutex<SharedConstants>>) -> Self {
        Self { constants, ..self }
    }

    /// Takes the constants and the initial state of later programs from `data`.
    ///
    /// A constant that some executable still uses is shared by its name, and is not read again. So
    /// a tensor with other values needs another name.
    pub fn set_data(&mut self, data: Tensors) {
        self.data = Cow::Owned(data);
        self.overflowed.get_mut().clear();
    }

    /// Initializes later programs with `options`, in place of its device's.
    pub fn set_options(&mut self, options: Options) {
        self.device = self.device.with_options(options);
    }

    /// Lets go of the state of this name. Its memory is freed with the last executable that uses
    /// it, and the next program that names it starts it anew.
    pub fn drop_state(&mut self, name: &str) -> Result<()> {
        if self.state.remove(name).is_some() {
            return Ok(());
        }
        let mut known: Vec<_> = self.state.keys().collect();
        known.sort();
        let reason = format!("is no state of the store, which has [{}]", list(known));
        Err(Error::argument(quoted(name), reason))
    }

    /// Finds a missing or misshapen tensor, before any plan is built.
    pub(super) fn check(&self, spec: &BufferSpec) -> Result<()> {
        let has_initial_state = spec.role == Role::State && self.data.contains(&spec.name);
        if spec.role == Role::Constant || has_initial_state {
            self.data.matching(&spec.name, spec.dtype, &spec.shape)?;
        }
        Ok(())
    }

    /// A new buffer with the tensor that `spec` names.
    pub(super) fn upload(&self, spec: &BufferSpec) -> Result<Buffer> {
        self.upload_part(spec, 0..spec.bytes())
    }

    /// A new buffer with these bytes of the buffer `spec`, which are whole elements.
    pub(super) fn upload_part(&self, spec: &BufferSpec, bytes: Range<usize>) -> Result<Buffer> {
        let tensor = self.data.matching(&spec.name, spec.dtype, &spec.shape)?;
        let size = spec.dtype.real().size();
        let mut buffer = self.device.allocate(spec.dtype, bytes.len() / spec.dtype.size())?;
        let part = tensor.reals(bytes.start / size..bytes.end / size);
        if let Some(overflow) = buffer.write_converted(&part, &spec.name)?
            && self.overflowed.lock().insert(spec.name.clone())
        {
            overflow.warn(&Tensors::subject(&spec.name));
        }
        // No other buffer is likely to want a weight's memory.
        buffer.block.keep_out_of_pool();
        Ok(buffer)
    }

    /// The state that `spec` names, which is made if no earlier program has.
    pub(super) fn state(&mut self, spec: &BufferSpec) -> Result<Buffer> {
        if !self.state.contains_key(&spec.name) {
            let buffer = if self.data.contains(&spec.name) {
                self.upload(spec)?
            } else {
                self.device.zeros(spec.dtype, spec.elements())?
            };
            self.state.insert(spec.name.clone(), SharedState { shape: spec.shape.clone(), buffer });
        }
        let SharedState { shape, buffer } = &self.state[&spec.name];
        if buffer.dtype() == spec.dtype && *shape == spec.shape {
            return Ok(buffer.alias());
        }
        let earlier = Layout::dense(buffer.dtype(), shape.clone());
        Err(Error::InvalidData {
            subject: format!("the state {}", quoted(&spec.name)),
            reason: format!("is {earlier} in an earlier program, but {} here", spec.layout()),
        })
    }
}

impl SharedConstants {
    /// The constant with this key, if some executable still holds it.
    pub(super) fn get(&self, key: &ConstantKey) -> Option<Block> {
        let SharedConstant { resource, address } = self.0.get(key)?;
        Some(Block { resource: resource.upgrade()?, address: *address })
    }

    /// Offers a constant to later programs.
    pub(super) fn share(&mut self, key: ConstantKey, block: &Block) {
        let resource = Arc::downgrade(&block.resource);
        self.0.insert(key, SharedConstant { resource, address: block.address });
    }

    /// Forgets the constants that no executable holds any more.
    pub(super) fn forget_freed(&mut self) {
        self.0.retain(|_, constant| constant.resource.strong_count() > 0);
    }
}

impl std::fmt::Debug for Store<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.device.name()).finish()
    }
}
