"""Windows' list of adapters. Unlike CIM, DXGI is quick, omits removed cards, and counts past 4 GB."""

from __future__ import annotations

import ctypes
import sys
import uuid
from typing import Any

_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c").bytes_le
# Places in the interfaces' tables of methods.
_RELEASE, _GET_DESC, _CHECK_INTERFACE_SUPPORT, _ENUM_ADAPTERS_1 = 2, 8, 9, 12


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        *((field, ctypes.c_uint) for field in ("vendor", "device", "subsystem", "revision")),
        *((field, ctypes.c_size_t) for field in ("video_memory", "system_memory", "shared_memory")),
        ("luid", ctypes.c_uint * 2),
    )


def list_adapters() -> list[dict[str, Any]]:
    if sys.platform != "win32":
        return []
    factory, adapter = ctypes.c_void_p(), ctypes.c_void_p()
    try:
        if ctypes.WinDLL("dxgi").CreateDXGIFactory1(_FACTORY_1, ctypes.byref(factory)) != 0:
            return []
    except OSError:
        return []  # Nano Server has no DXGI, and so no GPU.
    adapters: list[dict[str, Any]] = []
    while _call(factory, _ENUM_ADAPTERS_1, ctypes.c_uint(len(adapters)), ctypes.pointer(adapter)) == 0:
        found, version = _Description(), (ctypes.c_uint16 * 4)()
        _call(adapter, _GET_DESC, ctypes.pointer(found))
        knows_driver = _call(adapter, _CHECK_INTERFACE_SUPPORT, ctypes.c_char_p(_DEVICE), ctypes.pointer(version)) == 0
        _call(adapter, _RELEASE)
        adapters.append(
            {
                "name": found.name.strip(),
                "vendor": found.vendor,
                "device": found.device,
                "memory": found.video_memory,
                "driver": ".".join(map(str, reversed(version))) if knows_driver else None,
            }
        )
    _call(factory, _RELEASE)
    return adapters


def _call(instance: ctypes.c_void_p, place: int, *arguments: Any) -> int:
    methods = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    # 64-bit Windows has one calling convention.
    method = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p, *map(type, arguments))(methods[place])
    return int(method(instance, *arguments))
