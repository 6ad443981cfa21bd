"""XLA's foreign function interface, as far as kernels use it. A test holds it against jaxlib's header."""

import ctypes
import re
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import jax

from tapwise_lowering.codegen.values import I8, I32, I64, Pointer

VERSION = (0, 3)
RESOURCE_EXHAUSTED = 8
S32 = 4
"""The `dtype` of a buffer of 32-bit integers."""


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": [*fields.items()]})


_HEAD = {"struct_size": c_size_t, "extension_start": c_void_p}
_API_BEFORE_THREADS = """
    Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register ExecutionContext_Get
    State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads
"""

Version = _struct("XLA_FFI_Api_Version", **_HEAD, major_version=c_int32, minor_version=c_int32)
Api = _struct(
    "XLA_FFI_Api",
    **_HEAD,
    api_version=Version,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _API_BEFORE_THREADS.split()},
)
Buffer = _struct("XLA_FFI_Buffer", **_HEAD, dtype=c_int32, data=c_void_p)
Arguments = _struct("XLA_FFI_Args", **_HEAD, size=c_int64, types=c_void_p, args=c_void_p)
Results = _struct("XLA_FFI_Rets", **_HEAD, size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _struct(
    "XLA_FFI_CallFrame", **_HEAD, api=c_void_p, ctx=c_void_p, stage=c_int32, args=Arguments, rets=Results
)
Extension = _struct("XLA_FFI_Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
Metadata = _struct("XLA_FFI_Metadata", struct_size=c_size_t, api_version=Version, traits=c_int32)
MetadataExtension = _struct("XLA_FFI_Metadata_Extension", extension_base=Extension, metadata=c_void_p)
METADATA = 1
"""The type of the extension by which XLA asks a handler for its version."""
CreateError = _struct("XLA_FFI_Error_Create_Args", **_HEAD, message=c_void_p, errc=c_int32)
Schedule = _struct("XLA_FFI_ThreadPool_Schedule_Args", **_HEAD, ctx=c_void_p, task=c_void_p, data=c_void_p)
CountThreads = _struct("XLA_FFI_ThreadPool_NumThreads_Args", **_HEAD, ctx=c_void_p, num_threads=c_void_p)
DestroyError = _struct("XLA_FFI_Error_Destroy_Args", **_HEAD, error=c_void_p)


def field(base: Pointer, struct: Any, path: str) -> Pointer:
    """The address of a field, such as `args.size`."""
    offset = 0
    for name in path.split("."):
        offset, struct = offset + getattr(struct, name).offset, dict(struct._fields_)[name]
    return (base.of(I8) + offset).of(I32 if struct is c_int32 else I64)


@cache
def installed_version() -> tuple[int, ...]:
    """From the header that jaxlib ships. Empty if it names none."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text() if header.is_file() else ""
    return tuple(map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text, re.MULTILINE)))
