"""The names in torch that the rewrite and the run time must agree on."""

from __future__ import annotations

# For each module, the names at which the program sees something other than the truth.
PROXIED = {
    "torch": set(
        """
        cuda is_autocast_enabled get_autocast_dtype get_autocast_gpu_dtype get_device_module get_default_device
        Stream Event accelerator
        """.split()
    ),
    "torch.accelerator": set(
        """
        Graph current_accelerator current_device_idx current_device_index current_stream device_count device_index
        empty_cache empty_host_cache get_memory_info is_available max_memory_allocated max_memory_reserved
        memory_allocated memory_reserved memory_stats reset_accumulated_memory_stats reset_peak_memory_stats
        set_device_idx set_device_index set_stream synchronize
        """.split()
    ),
    "torch.version": {"cuda"},
    "torch.backends.cuda": {"is_built"},
    "torch.backends.cudnn": {"is_available", "version"},
    "torch.distributed": {"is_nccl_available"},
}
# These pass `device=` on to the program's own code, or want the word "cuda" itself.
_NOT_FACTORIES = {"load", "autocast", "GradScaler", "compile", "vmap", "cond"}
FACTORY_MODULES = ("torch", "torch.nn", "torch.fft", "torch.nested", "torch.sparse", "torch.signal.windows")
# Each of those modules gets an attribute of this name, which has the wrappers of its factories.
FACTORIES = "__devshim_factories__"
# torch gets one of this name, which has `FloatTensor` and its kin as `isinstance` must see them.
HOST_TYPES = "__devshim_types__"
_OTHER_FACTORIES = {"torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader", "torch.nn.utils.skip_init"}
# These touch the device before they reach the dispatcher, so they are wrapped for all callers.
FROM_DATA = ("tensor", "as_tensor", "asarray", "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor")
# These make a new tensor whose side is known, even with no `device=`.
CREATORS = frozenset(
    """
    zeros ones empty empty_strided full rand randn randint randperm arange linspace logspace eye scalar_tensor
    from_numpy frombuffer tril_indices triu_indices hann_window hamming_window
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    Tensor FloatTensor DoubleTensor HalfTensor BFloat16Tensor LongTensor IntTensor ShortTensor CharTensor ByteTensor
    BoolTensor
    """.split()
)
SIXTEEN_BIT = {"torch.float16", "torch.half", "torch.bfloat16"}


def is_proxied(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    return attribute in PROXIED.get(module, ()) or is_cuda_module(module)


def is_cuda_module(name: str) -> bool:
    # torch.cuda.amp is patched where it stands, so that its classes stay the real ones.
    return f"{name}.".startswith("torch.cuda.") and not f"{name}.".startswith("torch.cuda.amp.")


def is_factory(name: str) -> bool:
    """Whether `device=` and `pin_memory=` go from this function straight into torch."""
    module, _, attribute = name.rpartition(".")
    return name in _OTHER_FACTORIES or (module in FACTORY_MODULES and attribute not in _NOT_FACTORIES)


def takes_device(module: str, name: str) -> bool:
    """The same for a function or a class, by where it is defined."""
    is_torchs = module == "torch" or module.startswith(("torch._C", "torch.nn.modules.")) or module in FACTORY_MODULES
    return is_factory(f"{module}.{name}") or (is_torchs and name not in _NOT_FACTORIES)
