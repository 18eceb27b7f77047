"""CuPy, as PyTorch programs use it: to compile and launch kernels of their own."""

from devshim.core.plugins import Patch, Supplier, lazy
from devshim.core.rules import BLOCKS, CHANGES, Rule
from devshim.custom_kernels.cuda import toolchain

SUPPLIED = """
    RawKernel RawModule memoize util.memoize _util.memoize asarray array asnumpy from_dlpack ndarray dtype
    zeros ones empty full arange zeros_like ones_like empty_like ascontiguousarray
    bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128
    cuda.compile_with_cache cuda.get_cuda_path cuda.Device cuda.Stream cuda.ExternalStream cuda.get_current_stream
    cuda.runtime.deviceSynchronize cuda.runtime.getDeviceCount
"""

PATCH = Patch(
    after_import={"cupy": lazy(f"{__name__}.package", "adapt_installed")},
    supplies={"cupy": Supplier(lazy(f"{__name__}.package", "module"))},
    rules=[
        Rule(
            CHANGES,
            "runs the program's own kernels on the CPU",
            names=" ".join(f"cupy.{name}" for name in SUPPLIED.split()),
            when=toolchain.serves,
        ),
        Rule(BLOCKS, "needs CUDA, and has no replacement", "use NumPy or torch for this part", names="cupy"),
    ],
)
