"""PJRT's C interface, as far as xlapy uses it. The source is `pjrt_c_api.h` in openxla/xla."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

from xlapy.ir import ELEMENT_TYPES

VERSION = (0, 112)

_SLOTS = """
Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy
Event_IsReady Event_Error Event_Await Event_OnReady Client_Create Client_Destroy Client_PlatformName
Client_ProcessIndex Client_PlatformVersion Client_Devices Client_AddressableDevices
Client_LookupDevice Client_LookupAddressableDevice Client_AddressableMemories Client_Compile
Client_DefaultDeviceAssignment Client_BufferFromHostBuffer DeviceDescription_Id
DeviceDescription_ProcessIndex DeviceDescription_Attributes DeviceDescription_Kind
DeviceDescription_DebugString DeviceDescription_ToString Device_GetDescription Device_IsAddressable
Device_LocalHardwareId Device_AddressableMemories Device_DefaultMemory Device_MemoryStats Memory_Id
Memory_Kind Memory_DebugString Memory_ToString Memory_AddressableByDevices Executable_Destroy
Executable_Name Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs
Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis Executable_OutputMemoryKinds
Executable_OptimizedProgram Executable_Serialize LoadedExecutable_Destroy
LoadedExecutable_GetExecutable LoadedExecutable_AddressableDevices LoadedExecutable_Delete
LoadedExecutable_IsDeleted LoadedExecutable_Execute Executable_DeserializeAndLoad
LoadedExecutable_Fingerprint Buffer_Destroy Buffer_ElementType Buffer_Dimensions
Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices Buffer_GetMemoryLayout
Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete Buffer_IsDeleted
Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent Buffer_UnsafePointer
Buffer_IncreaseExternalReferenceCount Buffer_DecreaseExternalReferenceCount
Buffer_OpaqueDeviceMemoryDataPointer CopyToDeviceStream_Destroy CopyToDeviceStream_AddChunk
CopyToDeviceStream_TotalBytes CopyToDeviceStream_GranuleSize CopyToDeviceStream_CurrentBytes
TopologyDescription_Create TopologyDescription_Destroy TopologyDescription_PlatformName
TopologyDescription_PlatformVersion TopologyDescription_GetDeviceDescriptions
TopologyDescription_Serialize TopologyDescription_Attributes Compile Executable_OutputElementTypes
Executable_OutputDimensions Buffer_CopyToMemory Client_CreateViewOfDeviceBuffer
Executable_Fingerprint Client_TopologyDescription Executable_GetCompiledMemoryStats Memory_Kind_Id
ExecuteContext_Create ExecuteContext_Destroy Buffer_CopyRawToHost
AsyncHostToDeviceTransferManager_Destroy AsyncHostToDeviceTransferManager_TransferData
Client_CreateBuffersForAsyncHostToDevice AsyncHostToDeviceTransferManager_RetrieveBuffer
AsyncHostToDeviceTransferManager_Device AsyncHostToDeviceTransferManager_BufferCount
AsyncHostToDeviceTransferManager_BufferSize AsyncHostToDeviceTransferManager_SetBufferError
AsyncHostToDeviceTransferManager_AddMetadata Client_DmaMap Client_DmaUnmap
Client_CreateUninitializedBuffer Client_UpdateGlobalProcessInfo TopologyDescription_Deserialize
Client_CreateAliasBuffer Client_FulfillAliasBuffer LoadedExecutable_GetDeviceAssignment
Client_CreateErrorBuffer AsyncHostToDeviceTransferManager_TransferLiteral Buffer_CopyRawToHostFuture
Device_PoisonExecution Device_CreateAsyncTrackingEvent AsyncTrackingEvent_Destroy
Executable_GetCompileOptions Buffer_DonateWithControlDependency Event_Create Event_Set
Device_GetAttributes Client_Load LoadedExecutable_AddressableDeviceLogicalIds Buffer_Bitcast
Error_ForEachPayload TopologyDescription_Fingerprint Executable_ParameterMemoryKinds
Device_ClearMemoryStats TopologyDescription_MakeCanonicalShapeForMemorySpace
TopologyDescription_GetMemorySpaceKindIds
"""
#: The function table, in order.
SLOTS = tuple(_SLOTS.split())

# A field is `name:type`, and a pointer if it has no type. Every struct here also starts with
# `struct_size` and `extension_start`.
_FIELD_TYPES: dict[str, Any] = {
    "": ctypes.c_size_t,
    "size": ctypes.c_size_t,
    "int": ctypes.c_int,
    "bool": ctypes.c_bool,
    "i64": ctypes.c_int64,
}

#: Calls that take one handle and only read facts about it, by the kind of that handle.
_QUERIES = {
    "Error": {
        "Error_Message": "error message message_size:size",
        "Error_GetCode": "error code:int",
    },
    "Client": {
        "Client_PlatformName": "client platform_name platform_name_size:size",
        "Client_ProcessIndex": "client process_index:int",
        "Client_PlatformVersion": "client platform_version platform_version_size:size",
        "Client_Devices": "client devices num_devices:size",
        "Client_AddressableDevices": "client addressable_devices num_addressable_devices:size",
        "Client_AddressableMemories": "client addressable_memories num_addressable_memories:size",
    },
    "Device": {
        "DeviceDescription_Id": "device_description id:int",
        "DeviceDescription_ProcessIndex": "device_description process_index:int",
        "DeviceDescription_Attributes": "device_description num_attributes:size attributes",
        "DeviceDescription_Kind": "device_description device_kind device_kind_size:size",
        "DeviceDescription_DebugString": "device_description debug_string debug_string_size:size",
        "DeviceDescription_ToString": "device_description to_string to_string_size:size",
        "Device_GetDescription": "device device_description",
        "Device_IsAddressable": "device is_addressable:bool",
        "Device_LocalHardwareId": "device local_hardware_id:int",
        "Device_AddressableMemories": "device memories num_memories:size",
        "Device_DefaultMemory": "device memory",
        "Device_GetAttributes": (
            "device attributes num_attributes:size device_attributes attributes_deleter"
        ),
    },
    "Memory": {
        "Memory_Id": "memory id:int",
        "Memory_Kind": "memory kind kind_size:size",
        "Memory_Kind_Id": "memory kind_id:int",
        "Memory_DebugString": "memory debug_string debug_string_size:size",
        "Memory_ToString": "memory to_string to_string_size:size",
        "Memory_AddressableByDevices": "memory devices num_devices:size",
    },
    "Executable": {
        "Executable_Name": "executable executable_name executable_name_size:size",
        "Executable_NumReplicas": "executable num_replicas:size",
        "Executable_NumPartitions": "executable num_partitions:size",
        "Executable_NumOutputs": "executable num_outputs:size",
        "Executable_SizeOfGeneratedCodeInBytes": "executable size_in_bytes:i64",
        "Executable_GetCostAnalysis": "executable num_properties:size properties",
        "Executable_OutputElementTypes": "executable output_types num_output_types:size",
        "Executable_OutputDimensions": "executable num_outputs:size dims dim_sizes",
        "Executable_OutputMemoryKinds": (
            "executable num_outputs:size memory_kinds memory_kind_sizes"
        ),
        "Executable_ParameterMemoryKinds": (
            "executable num_parameters:size memory_kinds memory_kind_sizes"
        ),
        "LoadedExecutable_GetExecutable": "loaded_executable executable",
        "LoadedExecutable_AddressableDevices": (
            "executable addressable_devices num_addressable_devices:size"
        ),
        "LoadedExecutable_AddressableDeviceLogicalIds": (
            "executable addressable_device_logical_ids num_addressable_device_logical_ids:size"
        ),
        "LoadedExecutable_GetDeviceAssignment": (
            "executable serialized_bytes serialized_bytes_size:size serialized_device_assignment "
            "serialized_device_assignment_deleter"
        ),
    },
    "Buffer": {
        "Buffer_ElementType": "buffer type:int",
        "Buffer_Dimensions": "buffer dims num_dims:size",
        "Buffer_UnpaddedDimensions": "buffer unpadded_dims num_dims:size",
        "Buffer_DynamicDimensionIndices": "buffer dynamic_dim_indices num_dynamic_dims:size",
        "Buffer_OnDeviceSizeInBytes": "buffer on_device_size_in_bytes:size",
        "Buffer_Device": "buffer device",
        "Buffer_Memory": "buffer memory",
        "Buffer_IsOnCpu": "buffer is_on_cpu:bool",
        "Buffer_ReadyEvent": "buffer event",
    },
}

_STATISTICS = (
    "peak_bytes_in_use num_allocs largest_alloc_size bytes_limit bytes_reserved "
    "peak_bytes_reserved bytes_reservable_limit largest_free_block_bytes pool_bytes peak_pool_bytes"
)

#: The arguments of the other calls. One may stop short of fields that xlapy does not touch.
_CALLS = {
    "Plugin_Attributes": "attributes num_attributes:size",
    "Event_IsReady": "event is_ready:bool",
    "Event_OnReady": "event callback user_arg",
    "Client_Create": (
        "create_options num_options:size kv_get_callback kv_get_user_arg kv_put_callback "
        "kv_put_user_arg client"
    ),
    "Client_LookupDevice": "client id:int device",
    "Client_LookupAddressableDevice": "client local_hardware_id:int addressable_device",
    "Client_DefaultDeviceAssignment": (
        "client num_replicas:int num_partitions:int default_assignment_size:size default_assignment"
    ),
    "Client_Compile": "client program compile_options compile_options_size:size executable",
    "Client_BufferFromHostBuffer": (
        "client data type:int dims num_dims:size byte_strides num_byte_strides:size "
        "host_buffer_semantics:int device memory device_layout done_with_host_buffer buffer"
    ),
    "Device_MemoryStats": "device bytes_in_use:i64 "
    + " ".join(f"{name}:i64 {name}_is_set:bool" for name in _STATISTICS.split()),
    "Executable_OptimizedProgram": "executable program",
    "LoadedExecutable_IsDeleted": "executable is_deleted:bool",
    "LoadedExecutable_Execute": (
        "executable options argument_lists num_devices:size num_args:size output_lists "
        "device_complete_events execute_device"
    ),
    "Buffer_IsDeleted": "buffer is_deleted:bool",
    "Buffer_ToHostBuffer": "src host_layout dst dst_size:size event",
    "Buffer_CopyToDevice": "buffer dst_device dst_buffer",
    "Buffer_CopyToMemory": "buffer dst_memory dst_buffer",
    "Buffer_UnsafePointer": "buffer buffer_pointer",
}


def _struct(name: str, fields: str) -> Any:
    parts = [field.partition(":") for field in f"struct_size:size extension_start {fields}".split()]
    layout = [(field, _FIELD_TYPES[kind]) for field, _, kind in parts]
    return type(f"PJRT_{name}", (ctypes.Structure,), {"_fields_": layout})


def used_size(struct: Any) -> int:
    """What `struct_size` holds: the end of the last field, with no padding after it."""
    last = getattr(struct, struct._fields_[-1][0])
    return int(last.offset + last.size)


ARGS = {
    slot: _struct(f"{slot}_Args", fields)
    for table in (_CALLS, *_QUERIES.values())
    for slot, fields in table.items()
}
Version = _struct("Api_Version", "major_version:int minor_version:int")
Program = _struct("Program", "code code_size:size format format_size:size")
NamedValue = _struct("NamedValue", "name name_size:size type:int int64_value:i64 value_size:size")
ExecuteOptions = _struct(
    "ExecuteOptions",
    "send_callbacks recv_callbacks num_send_ops:size num_recv_ops:size launch_id:int "
    "non_donatable_input_indices num_non_donatable_input_indices:size",
)
#: It follows the header of a `PJRT_Buffer_MemoryLayout`.
TiledLayout = _struct("Buffer_MemoryLayout_Tiled", "minor_to_major minor_to_major_size:size")
NAMED_INT64_LIST = 2

WORD = ctypes.sizeof(ctypes.c_void_p)
HEADER_SIZE = 2 * WORD
#: Where the answer to a query starts in its arguments, after the header and the handle.
ANSWER_START = HEADER_SIZE + WORD

#: Each query's place in the block of answers that a handle of its kind points to.
ANSWER_OFFSETS: dict[str, int] = {}
#: The size of that block, by kind.
ANSWER_SIZES = dict.fromkeys(_QUERIES, 0)
for _kind, _queries in _QUERIES.items():
    for _slot in _queries:
        ANSWER_OFFSETS[_slot] = ANSWER_SIZES[_kind]
        ANSWER_SIZES[_kind] += ctypes.sizeof(ARGS[_slot]) - ANSWER_START


class Code(enum.IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


_BUFFER_TYPES = """
- i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64 f16 f32 f64 bf16 complex<f32> complex<f64> f8E5M2 f8E4M3FN
f8E4M3B11FNUZ f8E5M2FNUZ f8E4M3FNUZ i4 ui4 - i2 ui2 f8E4M3 f8E3M4 f8E8M0FNU f4E2M1FN - - f6E2M3FN
f6E3M2FN
"""
#: By their numbers in `PJRT_Buffer_Type`.
ELEMENTS = {n: ELEMENT_TYPES[x] for n, x in enumerate(_BUFFER_TYPES.split()) if x != "-"}
TYPE_NUMBERS = {element: number for number, element in ELEMENTS.items()}
