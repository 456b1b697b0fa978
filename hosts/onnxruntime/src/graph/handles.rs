//! Safe views of the graph that ONNX Runtime shows a provider.

use std::marker::PhantomData;
use std::ptr;

use stream_executor::Result;
use stream_executor_onnx::messages;
use stream_executor_sdk::ffi::string;

use crate::api::{self, Api, Handle, Status, Text, api};
use crate::value::Value;

type Count = unsafe fn(Api, Handle, *mut usize) -> Status;
type Fill = unsafe fn(Api, Handle, *mut Handle, usize) -> Status;

/// Declares a reference to an object that lives as long as its graph.
macro_rules! references {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $name<'g>(Handle, PhantomData<&'g ()>);

        impl $name<'_> {
            /// # Safety
            /// `handle` is such an object, and outlives the result.
            pub unsafe fn new(handle: Handle) -> Self {
                Self(handle, PhantomData)
            }
        }
    )*};
}

references! {
    /// An `OrtGraph`.
    GraphRef;
    /// An `OrtNode`.
    NodeRef;
    /// An `OrtValueInfo`, or null for an optional value that a node leaves out.
    ValueRef;
    /// An `OrtOpAttr`.
    AttributeRef;
}

/// One of the lists of `owner`.
///
/// # Safety
/// The two functions count and give that list, whose items `wrap` may take.
unsafe fn list<T>(
    owner: Handle,
    count: Count,
    fill: Fill,
    wrap: unsafe fn(Handle) -> T,
) -> Result<Vec<T>> {
    // SAFETY: the functions take such an owner, and the list has room for all its items.
    unsafe {
        let mut handles = vec![ptr::null_mut(); api::get(|out| count(api(), owner, out))?];
        api::check(fill(api(), owner, handles.as_mut_ptr(), handles.len()))?;
        Ok(handles.into_iter().map(|handle| wrap(handle)).collect())
    }
}

/// # Safety
/// `get` gives a string of `owner`.
unsafe fn text(owner: Handle, get: unsafe fn(Api, Handle, *mut Text) -> Status) -> Result<String> {
    // SAFETY: the function takes such an owner, whose string is copied at once.
    unsafe { Ok(string(api::get(|out| get(api(), owner, out))?)) }
}

impl<'g> GraphRef<'g> {
    pub fn nodes(self) -> Result<Vec<NodeRef<'g>>> {
        // SAFETY: these functions list a graph's nodes.
        unsafe { list(self.0, Api::Graph_GetNumNodes, Api::Graph_GetNodes, NodeRef::new) }
    }

    pub fn inputs(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a graph.
        unsafe { list(self.0, Api::Graph_GetNumInputs, Api::Graph_GetInputs, ValueRef::new) }
    }

    pub fn outputs(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a graph.
        unsafe { list(self.0, Api::Graph_GetNumOutputs, Api::Graph_GetOutputs, ValueRef::new) }
    }

    pub fn initializers(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a graph.
        unsafe {
            list(self.0, Api::Graph_GetNumInitializers, Api::Graph_GetInitializers, ValueRef::new)
        }
    }

    pub fn opsets(self) -> Result<Vec<messages::Opset>> {
        // SAFETY: the graph is alive, and both lists have room for all its opsets.
        unsafe {
            let count = api::get(|out| api().Graph_GetNumOperatorSets(self.0, out))?;
            let mut domains = vec![ptr::null(); count];
            let mut versions = vec![0; count];
            api::check(api().Graph_GetOperatorSets(
                self.0,
                domains.as_mut_ptr(),
                versions.as_mut_ptr(),
                count,
            ))?;
            let opsets = domains.into_iter().zip(versions);
            Ok(opsets
                .map(|(domain, version)| messages::Opset { domain: string(domain), version })
                .collect())
        }
    }

    pub fn is_subgraph(self) -> Result<bool> {
        // SAFETY: the graph is alive.
        let parent = unsafe { api::get(|out| api().Graph_GetParentNode(self.0, out)) }?;
        Ok(!parent.is_null())
    }
}

impl<'g> NodeRef<'g> {
    pub fn handle(self) -> Handle {
        self.0
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the function gives a string of a node.
        unsafe { text(self.0, Api::Node_GetName) }
    }

    pub fn op(self) -> Result<String> {
        // SAFETY: the function gives a string of a node.
        unsafe { text(self.0, Api::Node_GetOperatorType) }
    }

    pub fn domain(self) -> Result<String> {
        // SAFETY: the function gives a string of a node.
        unsafe { text(self.0, Api::Node_GetDomain) }
    }

    /// The provider that has claimed it, or nothing.
    pub fn provider(self) -> Result<String> {
        // SAFETY: the function gives a string of a node.
        unsafe { text(self.0, Api::Node_GetEpName) }
    }

    pub fn inputs(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a node.
        unsafe { list(self.0, Api::Node_GetNumInputs, Api::Node_GetInputs, ValueRef::new) }
    }

    pub fn outputs(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a node.
        unsafe { list(self.0, Api::Node_GetNumOutputs, Api::Node_GetOutputs, ValueRef::new) }
    }

    /// The values that its subgraphs read from outside.
    pub fn captured(self) -> Result<Vec<ValueRef<'g>>> {
        // SAFETY: these functions list values of a node.
        unsafe {
            list(self.0, Api::Node_GetNumImplicitInputs, Api::Node_GetImplicitInputs, ValueRef::new)
        }
    }

    pub fn input_names(self) -> Result<Vec<String>> {
        self.inputs()?.into_iter().map(ValueRef::name).collect()
    }

    pub fn output_names(self) -> Result<Vec<String>> {
        self.outputs()?.into_iter().map(ValueRef::name).collect()
    }

    pub fn attributes(self) -> Result<Vec<AttributeRef<'g>>> {
        // SAFETY: these functions list a node's attributes.
        unsafe {
            list(self.0, Api::Node_GetNumAttributes, Api::Node_GetAttributes, AttributeRef::new)
        }
    }

    /// Each subgraph, with the name of its attribute.
    pub fn subgraphs(self) -> Result<Vec<(String, GraphRef<'g>)>> {
        // SAFETY: the node is alive, and both lists have room for all its subgraphs.
        unsafe {
            let count = api::get(|out| api().Node_GetNumSubgraphs(self.0, out))?;
            let mut graphs = vec![ptr::null_mut(); count];
            let mut names = vec![ptr::null(); count];
            api::check(api().Node_GetSubgraphs(
                self.0,
                graphs.as_mut_ptr(),
                count,
                names.as_mut_ptr(),
            ))?;
            Ok(names
                .into_iter()
                .zip(graphs)
                .map(|(name, graph)| (string(name), GraphRef::new(graph)))
                .collect())
        }
    }
}

impl<'g> ValueRef<'g> {
    /// It is empty for a value that is left out.
    pub fn name(self) -> Result<String> {
        if self.0.is_null() {
            return Ok(String::new());
        }
        // SAFETY: the function gives a string of a value.
        unsafe { text(self.0, Api::GetValueInfoName) }
    }

    /// Its contents, if it is an initializer that no run can replace.
    pub fn constant(self) -> Result<Option<Value<'g>>> {
        // SAFETY: the value is alive, and its initializer lasts as long as the graph.
        unsafe {
            if self.0.is_null()
                || !api::get(|out| api().ValueInfo_IsConstantInitializer(self.0, out))?
            {
                return Ok(None);
            }
            Value::new(api::get(|out| api().ValueInfo_GetInitializerValue(self.0, out))?).map(Some)
        }
    }

    /// `None` if ONNX Runtime has not inferred it.
    pub fn declared_type(self) -> Result<Option<messages::Type>> {
        if self.0.is_null() {
            return Ok(None);
        }
        // SAFETY: the value is alive, and owns its type. `sizes` has room for all its axes.
        unsafe {
            let info = api::get(|out| api().GetValueInfoTypeInfo(self.0, out));
            let Some(info) = info.ok().filter(|info| !info.is_null()) else { return Ok(None) };
            if api::get(|out| api().GetOnnxTypeFromTypeInfo(info, out))? != api::ONNX_TYPE_TENSOR {
                return Ok(Some(messages::Type { tensor: None }));
            }
            let tensor = api::get(|out| api().CastTypeInfoToTensorInfo(info, out))?;
            let element = api::get(|out| api().GetTensorElementType(tensor, out))?;
            let mut sizes = vec![0; api::get(|out| api().GetDimensionsCount(tensor, out))?];
            api::check(api().GetDimensions(tensor, sizes.as_mut_ptr(), sizes.len()))?;
            // The importer takes a size of -1 as an open one, as ONNX Runtime does.
            let dimension = |size| messages::Dimension { size: Some(size), name: String::new() };
            let shape = messages::Shape { dimensions: sizes.into_iter().map(dimension).collect() };
            let shape = (api().TensorTypeAndShape_HasShape(tensor) != 0).then_some(shape);
            Ok(Some(messages::Type { tensor: Some(messages::TensorType { element, shape }) }))
        }
    }
}

impl AttributeRef<'_> {
    pub fn name(self) -> Result<String> {
        // SAFETY: the function gives a string of an attribute.
        unsafe { text(self.0, Api::OpAttr_GetName) }
    }

    /// Its `OrtOpAttrType`, unless it is of a kind that has none.
    pub fn kind(self) -> Option<i32> {
        // SAFETY: the attribute is alive.
        unsafe { api::get(|out| api().OpAttr_GetType(self.0, out)) }.ok()
    }

    /// The numbers or the text of an attribute of this kind. Each of several texts ends in a NUL.
    pub fn bytes(self, kind: i32) -> Result<Vec<u8>> {
        let mut count = 0;
        // SAFETY: the attribute is alive, and each call is told how much room it has.
        unsafe {
            // With no room, this gives the size, and fails unless that is 0.
            _ = api::check(api().ReadOpAttr(self.0, kind, ptr::null_mut(), 0, &mut count));
            // ONNX Runtime writes numbers through aligned pointers.
            let mut words = vec![0_u64; count.div_ceil(size_of::<u64>())];
            if count > 0 {
                api::check(api().ReadOpAttr(
                    self.0,
                    kind,
                    words.as_mut_ptr().cast(),
                    count,
                    &mut count,
                ))?;
            }
            Ok(words.into_iter().flat_map(u64::to_ne_bytes).take(count).collect())
        }
    }

    /// Calls `read` with the value of an attribute that is a tensor.
    pub fn with_tensor<T>(self, read: impl FnOnce(&Value<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: the attribute is alive. The tensor is ours, and is released after its last use.
        unsafe {
            let tensor = api::get(|out| api().OpAttr_GetTensorAttributeAsOrtValue(self.0, out))?;
            let outcome = Value::new(tensor).and_then(|value| read(&value));
            api().ReleaseValue(tensor);
            outcome
        }
    }
}
