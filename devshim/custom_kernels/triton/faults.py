"""What goes wrong in a kernel, worded the same for both engines."""

from __future__ import annotations

import enum

from devshim.core.logging import located, printable, warn_once
from devshim.core.state import state
from devshim.custom_kernels.triton import versions
from devshim.custom_kernels.triton.ir import Op
from devshim.errors import DevshimError, NeedsCudaError

# On a GPU, tensors are cut from segments of at least 2 MiB, in multiples of 512 bytes. So a kernel can read that far
# from a tensor, or write that far past its end, and nobody notices. Here such an access is skipped.
READ_SLACK, WRITE_SLACK = 2 << 20, 512

_FEATURES = {
    "tt.elementwise_inline_asm": "inline PTX",
    "tt.dot_scaled": "tl.dot_scaled",
    "tt.map_elementwise": "tl.map_elementwise",
}


class Fault(enum.IntEnum):
    """csrc/runtime.h has the same numbers."""

    ILLEGAL_ADDRESS = 1
    ASSERTION = 2
    DEADLOCK = 3
    NO_MEMORY = 4


def error(fault: Fault, kernel: str, op: Op) -> DevshimError:
    cause = {
        Fault.ILLEGAL_ADDRESS: f"{_access(op)} outside the tensors that it was given; check its masks and strides",
        Fault.ASSERTION: f"failed a device-side assert: {op.attributes.get('message')}",
        Fault.DEADLOCK: "is in a deadlock: it waits for something that no running program of its grid will do; "
        "with a C compiler, as many programs can wait for each other as the CPU has threads",
    }[fault]
    return DevshimError(_about(kernel, op, cause))


def warn_of_stray_access(kernel: str, op: Op) -> None:
    message = (
        f"the Triton kernel {kernel} {_access(op)} just outside the tensors that it was given; those elements are "
        "skipped as if masked, where a GPU would use whatever memory lies there"
    )
    warn_once(message, f"stray access at {op.place}", op.place)


def unsupported(kernel: str, op: Op, feature: str = "") -> NeedsCudaError:
    feature = feature or _FEATURES.get(op.name, op.name.replace("__nv_", "libdevice's "))
    way_out = "choose the program's plain PyTorch path if it has one, or use a GPU that Triton supports"
    return NeedsCudaError(_about(kernel, op, f"uses {feature}, which cannot run on the CPU; {way_out}"))


def needs_addresses(kernel: str) -> NeedsCudaError:
    return NeedsCudaError(
        located(
            f"the Triton kernel {kernel} finds tensors by their addresses, which {state.interface.name} does not "
            "show; choose the program's plain PyTorch path if it has one, or run it with --backend cpu"
        )
    )


def needs_bfloat16_bits(kernel: str) -> NeedsCudaError:
    return NeedsCudaError(
        located(
            f"the Triton kernel {kernel} takes the bits of a tensor that may stand for a bfloat16 one, which "
            f"{state.interface.name} keeps as float32; use float16, or run the program with --backend cpu"
        )
    )


def unreadable(name: str, line: str) -> DevshimError:
    return DevshimError(located(f"this Triton prints {name} in an unknown form ({line!r}); {versions.way_out()}"))


def _access(op: Op) -> str:
    return "reads" if op.name == "tt.load" else "writes"


def _about(kernel: str, op: Op, text: str) -> str:
    message = printable(f"the Triton kernel {kernel} {text}")
    return f"{printable(op.place)}: {message}" if op.place else located(message)
