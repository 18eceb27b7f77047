"""Memory figures from DXCore, the system's list of GPUs. torch-directml reports none."""

from __future__ import annotations

import ctypes
import sys
import uuid
from typing import Any, NamedTuple

from devshim.core.logging import located
from devshim.errors import DevshimError

_FACTORY = "78ee5945-c36e-4b13-a669-005dd11c0f06"
_ADAPTER_LIST = "526c7776-40e9-459b-b711-f32ad76dfc28"
_ADAPTER = "f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e"
_DIRECT3D_12_COMPUTE = "248e2800-a793-4724-abaa-23a6de1be090"
# Positions in the method tables of dxcore_interface.h.
_CREATE_ADAPTER_LIST, _GET_ADAPTER, _GET_ADAPTER_COUNT, _GET_PROPERTY, _QUERY_STATE = 3, 3, 4, 6, 9
_DRIVER_VERSION, _DRIVER_DESCRIPTION, _MEMORY_BUDGET = 1, 2, 1


class Budget(NamedTuple):
    """Bytes of the GPU's memory that the system grants this process, and that the process holds."""

    total: int
    used: int


class Adapter:
    def __init__(self, name: str) -> None:
        library = ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
        factory, adapters, self._adapter = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        _check(library.DXCoreCreateAdapterFactory(_guid(_FACTORY), ctypes.byref(factory)))
        wanted = _guid(_DIRECT3D_12_COMPUTE)
        _call(factory, _CREATE_ADAPTER_LIST, ctypes.c_uint32(1), wanted, _guid(_ADAPTER_LIST), ctypes.byref(adapters))
        # By name, as torch-directml leaves some adapters out of its numbering.
        for index in range(_call(adapters, _GET_ADAPTER_COUNT)):
            _call(adapters, _GET_ADAPTER, ctypes.c_uint32(index), _guid(_ADAPTER), ctypes.byref(self._adapter))
            text = ctypes.create_string_buffer(1024)
            _call(self._adapter, _GET_PROPERTY, ctypes.c_uint32(_DRIVER_DESCRIPTION), ctypes.c_size_t(1024), text)
            if text.value.decode(errors="replace").strip() == name.strip():
                return
        raise DevshimError(located(f"the system no longer lists {name}; check its driver, and start the program again"))

    def driver_version(self) -> int:
        version = ctypes.c_uint64()
        _call(self._adapter, _GET_PROPERTY, ctypes.c_uint32(_DRIVER_VERSION), ctypes.c_size_t(8), ctypes.byref(version))
        return version.value

    def budget(self) -> Budget:
        local_segment, figures = (ctypes.c_uint32 * 2)(), (ctypes.c_uint64 * 4)()
        sized = [part for data in (local_segment, figures) for part in (ctypes.c_size_t(ctypes.sizeof(data)), data)]
        _call(self._adapter, _QUERY_STATE, ctypes.c_uint32(_MEMORY_BUDGET), *sized)
        return Budget(figures[0], figures[1])


def _guid(text: str) -> Any:
    return ctypes.create_string_buffer(uuid.UUID(text).bytes_le, 16)


def _call(interface: ctypes.c_void_p, position: int, *arguments: Any) -> int:
    methods = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))).contents
    return _check(ctypes.CFUNCTYPE(ctypes.c_int32)(methods[position])(interface, *arguments))


def _check(result: int) -> int:
    if result < 0:
        raise DevshimError(
            located(f"DXCore would not report the GPU's memory (0x{result & 0xFFFFFFFF:08X}); update the GPU's driver")
        )
    return result
