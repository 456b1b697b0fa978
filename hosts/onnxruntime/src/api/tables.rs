//! The part of ONNX Runtime's C API that we call or implement, as its version 1.24 has it.

use std::ffi::{c_char, c_void};

use super::declare::{callbacks, constants, functions};

/// `ORT_API_VERSION`, which is the minor version of ONNX Runtime.
pub(crate) const VERSION: u32 = 24;

/// A pointer to one of ONNX Runtime's objects, or to one of our tables.
pub(crate) type Handle = *mut c_void;
/// An `OrtStatus`, which is null for success.
pub(crate) type Status = *mut c_void;
pub(crate) type Text = *const c_char;
/// C's `bool`.
pub(crate) type Flag = u8;

constants! {
    ORT_FAIL = 1,
    ORT_INVALID_ARGUMENT = 2,
    ORT_NOT_IMPLEMENTED = 9,
    ORT_LOGGING_LEVEL_VERBOSE = 0,
    ORT_LOGGING_LEVEL_INFO = 1,
    ORT_LOGGING_LEVEL_WARNING = 2,
    ORT_LOGGING_LEVEL_ERROR = 3,
    ORT_OP_ATTR_INT = 1,
    ORT_OP_ATTR_INTS = 2,
    ORT_OP_ATTR_FLOAT = 3,
    ORT_OP_ATTR_FLOATS = 4,
    ORT_OP_ATTR_STRING = 5,
    ORT_OP_ATTR_STRINGS = 6,
    ORT_OP_ATTR_GRAPH = 7,
    ORT_OP_ATTR_TENSOR = 8,
    ONNX_TYPE_TENSOR = 1,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4 = 21,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4 = 22,
    OrtHardwareDeviceType_CPU = 0,
    OrtHardwareDeviceType_GPU = 1,
    OrtMemoryInfoDeviceType_CPU = 0,
    OrtMemoryInfoDeviceType_GPU = 1,
    OrtDeviceMemoryType_DEFAULT = 0,
    OrtDeviceAllocator = 0,
}

functions! {
    /// What every version of ONNX Runtime starts with.
    ApiBase = "OrtApiBase" {
        0 GetApi(version: u32) -> Handle;
        1 GetVersionString() -> Text;
    }
}

functions! {
    /// The functions for any application.
    Api = "OrtApi" {
        0 CreateStatus(code: i32, message: Text) -> Status;
        2 GetErrorMessage(status: Status) -> Text;
        51 GetTensorMutableData(value: Handle, data: *mut Handle) -> Status;
        55 CastTypeInfoToTensorInfo(info: Handle, tensor: *mut Handle) -> Status;
        56 GetOnnxTypeFromTypeInfo(info: Handle, kind: *mut i32) -> Status;
        60 GetTensorElementType(tensor: Handle, element: *mut i32) -> Status;
        61 GetDimensionsCount(tensor: Handle, rank: *mut usize) -> Status;
        62 GetDimensions(tensor: Handle, sizes: *mut i64, rank: usize) -> Status;
        90 KernelContext_GetInput(context: Handle, index: usize, value: *mut Handle) -> Status;
        91 KernelContext_GetOutput(context: Handle, index: usize, shape: *const i64, rank: usize, value: *mut Handle) -> Status;
        93 ReleaseStatus(status: Status) -> ();
        96 ReleaseValue(value: Handle) -> ();
        247 Logger_LogMessage(logger: Handle, level: i32, message: Text, file: Text, line: i32, function: Text) -> Status;
        248 Logger_GetLoggingSeverityLevel(logger: Handle, level: *mut i32) -> Status;
        272 ReadOpAttr(attribute: Handle, kind: i32, data: Handle, room: usize, bytes: *mut usize) -> Status;
        289 GetValueInfoName(value: Handle, name: *mut Text) -> Status;
        290 GetValueInfoTypeInfo(value: Handle, info: *mut Handle) -> Status;
        295 CreateKeyValuePairs(pairs: *mut Handle) -> ();
        296 AddKeyValuePair(pairs: Handle, key: Text, value: Text) -> ();
        298 GetKeyValuePairs(pairs: Handle, keys: *mut *const Text, values: *mut *const Text, count: *mut usize) -> ();
        300 ReleaseKeyValuePairs(pairs: Handle) -> ();
        307 HardwareDevice_Type(hardware: Handle) -> i32;
        308 HardwareDevice_VendorId(hardware: Handle) -> u32;
        317 GetEpApi() -> Handle;
        318 GetTensorSizeInBytes(value: Handle, bytes: *mut usize) -> Status;
        320 CreateMemoryInfo_V2(name: Text, device_type: i32, vendor: u32, ordinal: i32, memory_type: i32, alignment: usize, allocator_type: i32, info: *mut Handle) -> Status;
        326 ValueInfo_GetInitializerValue(value: Handle, initializer: *mut Handle) -> Status;
        331 ValueInfo_IsConstantInitializer(value: Handle, is_constant: *mut bool) -> Status;
        336 Graph_GetNumOperatorSets(graph: Handle, count: *mut usize) -> Status;
        337 Graph_GetOperatorSets(graph: Handle, domains: *mut Text, versions: *mut i64, count: usize) -> Status;
        338 Graph_GetNumInputs(graph: Handle, count: *mut usize) -> Status;
        339 Graph_GetInputs(graph: Handle, values: *mut Handle, count: usize) -> Status;
        340 Graph_GetNumOutputs(graph: Handle, count: *mut usize) -> Status;
        341 Graph_GetOutputs(graph: Handle, values: *mut Handle, count: usize) -> Status;
        342 Graph_GetNumInitializers(graph: Handle, count: *mut usize) -> Status;
        343 Graph_GetInitializers(graph: Handle, values: *mut Handle, count: usize) -> Status;
        344 Graph_GetNumNodes(graph: Handle, count: *mut usize) -> Status;
        345 Graph_GetNodes(graph: Handle, nodes: *mut Handle, count: usize) -> Status;
        346 Graph_GetParentNode(graph: Handle, node: *mut Handle) -> Status;
        349 Node_GetName(node: Handle, name: *mut Text) -> Status;
        350 Node_GetOperatorType(node: Handle, op: *mut Text) -> Status;
        351 Node_GetDomain(node: Handle, domain: *mut Text) -> Status;
        353 Node_GetNumInputs(node: Handle, count: *mut usize) -> Status;
        354 Node_GetInputs(node: Handle, values: *mut Handle, count: usize) -> Status;
        355 Node_GetNumOutputs(node: Handle, count: *mut usize) -> Status;
        356 Node_GetOutputs(node: Handle, values: *mut Handle, count: usize) -> Status;
        357 Node_GetNumImplicitInputs(node: Handle, count: *mut usize) -> Status;
        358 Node_GetImplicitInputs(node: Handle, values: *mut Handle, count: usize) -> Status;
        359 Node_GetNumAttributes(node: Handle, count: *mut usize) -> Status;
        360 Node_GetAttributes(node: Handle, attributes: *mut Handle, count: usize) -> Status;
        362 OpAttr_GetTensorAttributeAsOrtValue(attribute: Handle, value: *mut Handle) -> Status;
        363 OpAttr_GetType(attribute: Handle, kind: *mut i32) -> Status;
        364 OpAttr_GetName(attribute: Handle, name: *mut Text) -> Status;
        365 Node_GetNumSubgraphs(node: Handle, count: *mut usize) -> Status;
        366 Node_GetSubgraphs(node: Handle, graphs: *mut Handle, count: usize, names: *mut Text) -> Status;
        368 Node_GetEpName(node: Handle, provider: *mut Text) -> Status;
        379 GetSessionOptionsConfigEntries(options: Handle, pairs: *mut Handle) -> Status;
        390 TensorTypeAndShape_HasShape(tensor: Handle) -> Flag;
        414 GetTensorElementTypeAndShapeDataReference(value: Handle, element: *mut i32, shape: *mut *const i64, rank: *mut usize) -> Status;
    }
}

functions! {
    /// The functions for execution providers.
    EpApi = "OrtEpApi" {
        0 CreateEpDevice(factory: Handle, hardware: Handle, metadata: Handle, options: Handle, device: *mut Handle) -> Status;
        2 EpGraphSupportInfo_AddNodesToFuse(support: Handle, nodes: *const Handle, count: usize, options: *const FusionOptions) -> Status;
        5 EpDevice_AddAllocatorInfo(device: Handle, info: Handle) -> Status;
        6 MemoryInfo_GetMemoryDevice(info: Handle) -> Handle;
        7 Value_GetMemoryDevice(value: Handle) -> Handle;
        9 MemoryDevice_GetDeviceType(memory: Handle) -> i32;
        10 MemoryDevice_GetMemoryType(memory: Handle) -> i32;
        11 MemoryDevice_GetVendorId(memory: Handle) -> u32;
        12 MemoryDevice_GetDeviceId(memory: Handle) -> u32;
    }
}

impl ApiBase {
    /// # Safety
    /// `base` is an `OrtApiBase`, of a library that stays loaded.
    pub unsafe fn new(base: Handle) -> Self {
        Self(base.cast())
    }

    /// The functions of this version, unless ONNX Runtime is older.
    pub fn api(self, version: u32) -> Option<Api> {
        // SAFETY: any version may be asked for.
        let table = unsafe { self.GetApi(version) };
        (!table.is_null()).then_some(Api(table.cast()))
    }
}

impl Api {
    pub fn for_providers(self) -> EpApi {
        // SAFETY: it takes no arguments.
        EpApi(unsafe { self.GetEpApi() }.cast())
    }
}

/// `OrtNodeFusionOptions`.
#[repr(C)]
pub(crate) struct FusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

callbacks! {
    /// Lists our devices, and makes a provider for each session.
    FactoryTable = "OrtEpFactory" {
        GetName(Handle) -> Text;
        GetVendor(Handle) -> Text;
        GetSupportedDevices(Handle, *const Handle, usize, *mut Handle, usize, *mut usize) -> Status;
        CreateEp(Handle, *const Handle, *const Handle, usize, Handle, Handle, *mut Handle) -> Status;
        ReleaseEp(Handle, Handle) -> ();
        GetVendorId(Handle) -> u32;
        GetVersion(Handle) -> Text;
        ValidateCompiledModelCompatibilityInfo;
        CreateAllocator(Handle, Handle, Handle, *mut Handle) -> Status;
        ReleaseAllocator(Handle, Handle) -> ();
        CreateDataTransfer(Handle, *mut Handle) -> Status;
        IsStreamAware(Handle) -> Flag;
        CreateSyncStreamForDevice(Handle, Handle, Handle, *mut Handle) -> Status;
        GetHardwareDeviceIncompatibilityDetails;
        CreateExternalResourceImporterForDevice;
        GetNumCustomOpDomains;
        GetCustomOpDomains;
    }
}

callbacks! {
    /// The provider of one session.
    ProviderTable = "OrtEp" {
        GetName(Handle) -> Text;
        GetCapability(Handle, Handle, Handle) -> Status;
        Compile(Handle, *mut Handle, *mut Handle, usize, *mut Handle, *mut Handle) -> Status;
        ReleaseNodeComputeInfos(Handle, *mut Handle, usize) -> ();
        GetPreferredDataLayout;
        ShouldConvertDataLayoutForOp;
        SetDynamicOptions;
        OnRunStart;
        OnRunEnd;
        CreateAllocator;
        CreateSyncStreamForDevice;
        GetCompiledModelCompatibilityInfo;
        GetKernelRegistry;
        IsConcurrentRunSupported;
    }
}

callbacks! {
    /// Runs one partition.
    ComputeTable = "OrtNodeComputeInfo" {
        CreateState(Handle, Handle, *mut Handle) -> Status;
        Compute(Handle, Handle, Handle) -> Status;
        ReleaseState(Handle, Handle) -> ();
    }
}

callbacks! {
    /// Gives out one GPU's memory.
    AllocatorTable = "OrtAllocator" {
        Alloc(Handle, usize) -> Handle;
        Free(Handle, Handle) -> ();
        Info(Handle) -> Handle;
        Reserve(Handle, usize) -> Handle;
        GetStats;
        AllocOnStream;
    }
}

callbacks! {
    /// Copies tensors to and from the GPUs.
    TransferTable = "OrtDataTransferImpl" {
        Release(Handle) -> ();
        CanCopy(Handle, Handle, Handle) -> Flag;
        CopyTensors(Handle, *mut Handle, *mut Handle, *mut Handle, usize) -> Status;
    }
}
