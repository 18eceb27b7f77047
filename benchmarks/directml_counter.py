"""Counts what reaches DirectML and Direct3D 12. torch cannot, as one of its operators may be several of DirectML's.

COM objects of one class share a table of methods. So wrapping the methods of objects that are made here also wraps
those of torch-directml's. This has run only under Wine.
"""

import contextlib
import ctypes
import dataclasses
import sys
import uuid
from ctypes import POINTER, WINFUNCTYPE, byref, c_uint, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import torch
import torch_directml

_INTERFACES = {
    "ID3D12Device": "189819f1-1db6-4b57-be54-1821339b85f7",
    "ID3D12CommandAllocator": "6102dee4-af59-4b09-b999-b44d73f09b24",
    "ID3D12GraphicsCommandList": "5b160d0f-ac1b-4185-8ba8-b3ae42a5a455",
    "IDMLDevice": "6dbd6437-96fd-423f-a98c-ae5e7c2a573f",
    "IDMLCommandRecorder": "e6857a76-2e3e-4fdd-bff4-5d2ba10fb453",
    "IDMLBindingTable": "29c687dc-de74-4e3b-ab00-1168f2fc3cfc",
}
# Places in the tables of methods, from d3d12.h and DirectML.h.
_CREATE_ALLOCATOR, _CREATE_LIST, _GET_HEAP_PROPERTIES, _COPY_BUFFER_REGION = 9, 12, 14, 15
_CREATE_RECORDER, _CREATE_TABLE, _RECORD_DISPATCH, _BIND_INPUTS, _BIND_OUTPUTS = 11, 12, 8, 8, 9
_FEATURE_LEVEL_11, _UPLOAD_HEAP, _READBACK_HEAP, _BUFFER_BINDING, _PAGE_EXECUTE_READWRITE = 0xB000, 2, 3, 1, 0x40


@dataclasses.dataclass
class Counts:
    operators: int = 0
    # The bytes of the buffers that operators bind, and of copies on the device. No cache is taken into account.
    traffic: int = 0
    uploads: int = 0
    # Downloads, for each of which the host waits until the GPU is idle.
    waits: int = 0


class _Buffer(ctypes.Structure):
    _fields_ = (("resource", c_void_p), ("offset", c_uint64), ("size", c_uint64))


class _Binding(ctypes.Structure):
    _fields_ = (("type", c_uint), ("buffer", POINTER(_Buffer)))


def _slot(instance, index):
    return c_void_p.from_address(c_void_p.from_address(instance).value + index * ctypes.sizeof(c_void_p))


def _method(instance, index):
    def call(*arguments):
        prototype = WINFUNCTYPE(ctypes.HRESULT, *[c_void_p] * (1 + len(arguments)))
        return prototype(_slot(instance, index).value)(instance, *arguments)

    return call


def _create(interface, function, *arguments):
    made = c_void_p()
    function(*arguments, uuid.UUID(_INTERFACES[interface]).bytes_le, byref(made))
    return made.value


def _write(slot, address):
    protect, before = ctypes.windll.kernel32.VirtualProtect, c_uint()
    protect(byref(slot), ctypes.sizeof(slot), _PAGE_EXECUTE_READWRITE, byref(before))
    slot.value = address
    protect(byref(slot), ctypes.sizeof(slot), before, byref(before))


def _heap_type(resource):
    properties = (c_uint * 5)()
    with contextlib.suppress(OSError):  # A tiled resource has no heap of its own.
        _method(resource, _GET_HEAP_PROPERTIES)(properties, byref(c_uint()))
    return properties[0]


class Counter:
    def __init__(self):
        self._one = torch.ones(1).to(torch_directml.device())
        directml = ctypes.OleDLL(str(next(Path(torch_directml.__file__).parent.glob("DirectML*.dll"))))
        device = _create("ID3D12Device", ctypes.oledll.d3d12.D3D12CreateDevice, None, _FEATURE_LEVEL_11)
        allocator = _create("ID3D12CommandAllocator", _method(device, _CREATE_ALLOCATOR), 0)
        commands = _create("ID3D12GraphicsCommandList", _method(device, _CREATE_LIST), 0, 0, allocator, None)
        dml = _create("IDMLDevice", directml.DMLCreateDevice, c_void_p(device), 0)
        recorder = _create("IDMLCommandRecorder", _method(dml, _CREATE_RECORDER))
        table = _create("IDMLBindingTable", _method(dml, _CREATE_TABLE), None)
        self._wrappers, self._are_carriers = [], False
        self._wrap(recorder, _RECORD_DISPATCH, self._dispatched, c_void_p, c_void_p, c_void_p)
        self._wrap(table, _BIND_INPUTS, self._bound, c_uint, POINTER(_Binding))
        self._wrap(table, _BIND_OUTPUTS, self._bound, c_uint, POINTER(_Binding))
        self._wrap(commands, _COPY_BUFFER_REGION, self._copied, c_void_p, c_uint64, c_void_p, c_uint64, c_uint64)

    def count(self, function):
        """What one call issues."""
        self._one.cpu()
        self._counts = Counts(waits=-1)  # For the download that ends the count.
        for slot, original, wrapper in self._wrappers:
            original.value = slot.value  # devshim's shader library may have wrapped it since the last count.
            _write(slot, ctypes.cast(wrapper, c_void_p).value)
        try:
            with self._counting_shaders():
                function()
            self._one.cpu()
        finally:
            for slot, original, _ in self._wrappers:
                _write(slot, original.value)
        return self._counts

    def _wrap(self, instance, index, note, *types):
        slot, prototype = _slot(instance, index), WINFUNCTYPE(None, c_void_p, *types)
        original = c_void_p()

        def wrapper(this, *arguments):
            note(*arguments)
            prototype(original.value)(this, *arguments)

        self._wrappers.append((slot, original, prototype(wrapper)))

    def _counting_shaders(self):
        """The operators that carry a shader's tensors move nothing. Each row of its groups reads the inputs once."""
        if (module := sys.modules.get("devshim.backends.directml.shaders.launch")) is None:
            return contextlib.nullcontext()
        launch = module.Shader.__call__

        def counted(shader, groups, out, inputs, constants):
            self._counts.traffic += out.nbytes + groups[1] * sum(each.nbytes for each in inputs if each is not None)
            with mock.patch.object(self, "_are_carriers", True):
                launch(shader, groups, out, inputs, constants)

        return mock.patch.object(module.Shader, "__call__", counted)

    def _dispatched(self, commands, operator, table):
        self._counts.operators += 1

    def _bound(self, count, bindings):
        if self._are_carriers:
            return
        self._counts.traffic += sum(each.buffer[0].size for each in bindings[:count] if each.type == _BUFFER_BINDING)

    def _copied(self, target, target_offset, source, source_offset, size):
        if _heap_type(target) == _READBACK_HEAP:
            self._counts.waits += 1
        elif _heap_type(source) == _UPLOAD_HEAP:
            self._counts.uploads += 1
        else:
            self._counts.traffic += 2 * size
