"""Checks one entry of PyTorch's operator database on the device against the CPU."""

import dataclasses
import math
import random
import warnings
from unittest import mock

import torch
from generated_samples import GENERATORS, generate
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_map_only

import devshim
from devshim.core.state import state

# Their results are uninitialised, depend on where the storage starts, or need CUDA or a compressed sparse layout.
LEFT_OUT = ("empty", "new_empty", "as_strided", "jiterator", "sparse.", "resize_", "torch.ops.aten._", "_segment")
# A device draws these in another order than the CPU.
RANDOM = ("dropout", "rrelu", "multinomial", "bernoulli", "exponential", "randint", "scaled_dot", "multi_head")
TOLERANCES = {torch.float16: (1e-2, 1e-2), torch.float64: (1e-9, 1e-9), torch.complex128: (1e-9, 1e-9)}
# For each form, numbers to put into the samples, and what share of the elements they replace.
SPOILERS = {
    "extremes": [
        ([math.nan, math.inf, -math.inf, 0, 1, -1, 1e-5, -1e-5, 60, -60], 0.5),
        ([math.nan], 0.1),
        ([math.inf], 0.1),
        ([-math.inf], 0.6),
    ],
    "huge": [([sign * size for sign in (1, -1) for size in (1e-30, 1e-9, 88, 100, 3e4, 1e7, 1e11, 1e25, 3e38)], 0.7)],
}
# LAPACK may not return, and the others turn the numbers into integers.
UNDEFINED_AT_EXTREMES = """
    linalg.eig svd pinv lstsq matrix_norm matrix_rank linalg.cond linalg.norm pca_ grid_sample hist frexp polynomial
""".split()
# Which of the two these give depends on the order of their steps, which differs between the CPU and CUDA too.
NAN_OR_INFINITY = """
    var_mean std_mean batch_norm instance_norm layer_norm group_norm _softmax_backward_data interpolate upsample
""".split()
# For float16 inputs, as on CUDA. The CPU's are float16.
KEEP_FLOAT32_STATISTICS = (
    "native_layer_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
)
TAKE_HUGE_NUMBERS = """
    max min amax amin argmax argmin aminmax clamp sort argsort topk where softmax log_softmax logsumexp logaddexp
    nn.functional.softmin nn.functional.gelu nn.functional.hardswish nn.functional.leaky_relu nn.functional.glu
    nn.functional.max_pool1d nn.functional.max_pool2d nn.functional.cross_entropy masked_fill
""".split()


def _full_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


OPERATORS = {_full_name(op): op for op in op_db if not op.name.startswith(LEFT_OUT)}


class Mismatch(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Settings:
    dtype: str = "float32"
    seed: int = 0
    samples: int = 4
    # "plain", "views" (inputs are strided parts of larger tensors), "inplace" (on such a view), "out",
    # "aliased" (the result goes into an operand), "volumes" (five dimensions), "extremes" (NaN, infinity and zero) or
    # "huge" (finite numbers from all of float32's range).
    form: str = "plain"


def check(name, settings):
    """Returns the verdict and its detail. The verdict is "right", "wrong", "raises" or "no samples"."""
    op, checked = OPERATORS[name], 0
    for sample in _samples(op, settings):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*fall back to run on the CPU")  # It would not be counted.
            try:
                expected = _run(op, sample, settings, torch.device("cpu"))
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue  # The CPU refuses this sample in this form, so there is nothing to compare with.
            try:
                with mock.patch("torch.manual_seed", _seed_both_alike):
                    _compare(op, sample, settings, _run(op, sample, settings, devshim.device()), expected)
            except Mismatch as error:
                return "wrong", f"{error}; {_describe(sample)}"
            except Exception as error:
                return "raises", f"{type(error).__name__}: {str(error)[:300]}; {_describe(sample)}"
        checked += 1
    return "right" if checked else "no samples", ""


def _seed_both_alike(seed):
    """The device's generator gets the host's state, so that its draws can be compared with the CPU's."""
    state.interface.generator.set_state(torch.random.manual_seed(seed).get_state())


def _describe(sample):
    def brief(tensor):
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    return str(tree_map_only(torch.Tensor, brief, (sample.input, *sample.args, dict(sample.kwargs)))).replace("'", "")


def _samples(op, settings):
    dtype = getattr(torch, settings.dtype)
    has_form = {"inplace": op.inplace_variant, "out": op.supports_out, "aliased": _may_overwrite_operands(op)}
    if ("conv" in op.name or "pool" in op.name) and not (dtype.is_floating_point or dtype.is_complex):
        return []  # CUDA has none of these for integers either.
    if op.name == "masked.logsumexp" and not dtype.is_floating_point:
        return []  # It turns minus infinity into an integer, which C++ leaves undefined.
    if op.name == "_softmax_backward_data" and settings.form == "views":
        return []  # The CPU's own answer changes with the strides.
    if not has_form.get(settings.form, True) or dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(settings.seed)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, _differentiates(op, settings)))
    if any(word in op.name for word in RANDOM) or (op.name == "normal" and settings.form != "plain"):
        samples = [sample for sample in samples if _is_repeatable(op, sample)]
    if dtype is torch.float16 and op.name in ("sort", "msort", "argsort"):
        # The longest has ties in this type, whose order is open unless the sort is stable.
        samples = [sample for sample in samples if sample.input.numel() <= 2048 or sample.kwargs.get("stable")]
    if dtype is torch.int64:
        samples += [_enlarged(sample) for sample in samples if isinstance(sample.input, torch.Tensor) and _scales(op)]
    chooser = random.Random(settings.seed)
    samples = chooser.sample(samples, min(len(samples), settings.samples or len(samples)))
    if _full_name(op) in GENERATORS and dtype.is_floating_point:
        samples += [generate(_full_name(op), chooser, dtype) for _ in range(4 * settings.samples or 16)]
    if settings.form == "volumes":
        return [_as_volumes(sample) for sample in samples if _has_few_dimensions(sample.input)]
    if settings.form in SPOILERS:
        samples = [sample for sample in samples if _takes_extremes(op, sample, settings.form)]
        spoiled = [_spoiled(op, sample, *spoiler) for sample in samples for spoiler in SPOILERS[settings.form]]
        return spoiled + (_every_number(op, samples[0], SPOILERS[settings.form][0][0], dtype) if samples else [])
    return samples


def _has_few_dimensions(value):
    return isinstance(value, torch.Tensor) and not value.is_sparse and 0 < value.dim() < 5 and value.numel() < 1000


def _as_volumes(sample):
    """The input, and each tensor with as many dimensions, becomes a batch of two."""

    def deepen(value):
        if not _has_few_dimensions(value) or value.dim() != sample.input.dim():
            return value
        batch = value.detach().expand(2, *[1] * (4 - value.dim()), *value.shape)
        return batch.contiguous().requires_grad_(value.requires_grad)

    return sample.transform(deepen)


def _may_overwrite_operands(op):
    """Only an element-wise operator is defined then."""
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or op.name in "addcmul addcdiv lerp clamp where".split()


def _into_each_operand(op, first, args, kwargs):
    """In place with the tensor for every operand, and with `out=` for each operand in turn."""

    def is_operand(value):
        return isinstance(value, torch.Tensor) and value.dtype is first.dtype

    results = []
    if op.inplace_variant is not None:
        for alias in (lambda x: x, lambda x: x.view(x.shape).data):
            target = first.clone()
            results.append(op.inplace_variant(target, *[alias(target) if is_operand(x) else x for x in args], **kwargs))
    if op.supports_out and is_operand(whole := op(first, *args, **kwargs)):
        for at in [at for at, x in enumerate((first, *args)) if is_operand(x)]:
            operands = [x.expand(whole.shape).contiguous().clone() if is_operand(x) else x for x in (first, *args)]
            results.append(op(*operands, **kwargs, out=operands[at]))
    return results


def _takes_extremes(op, sample, form):
    if not isinstance(sample.input, torch.Tensor | list) or any(word in op.name for word in UNDEFINED_AT_EXTREMES):
        return False
    if op.name in ("byte", "char", "short", "int", "long"):
        return False  # C++ leaves the result undefined.
    # A sum of huge numbers depends on its order.
    return form == "extremes" or isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or op.name in TAKE_HUGE_NUMBERS


def _spoiled(op, sample, numbers, share):
    numbers = torch.tensor(numbers)

    def spoil(value):
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.is_sparse:
            return value
        if "conv_transpose" in op.name and value is not sample.input:
            return value.detach()  # Algorithms differ in which values meet the zeros between the inputs.
        chosen = numbers[torch.randint(len(numbers), value.shape)].to(value.dtype)
        return torch.where(torch.rand(value.shape) < share, chosen, value.detach())

    return sample.transform(spoil)


def _every_number(op, sample, numbers, dtype):
    """An element-wise operator gets each of the numbers, or each pair of them."""
    numbers = torch.tensor([*numbers, 0.5, -0.5, 3, -3]).to(dtype)
    if isinstance(op, UnaryUfuncInfo) and not any(isinstance(x, torch.Tensor) for x in sample.args):
        return [SampleInput(numbers, args=sample.args, kwargs=sample.kwargs)]
    if isinstance(op, BinaryUfuncInfo):
        others = [numbers, *(numbers.tolist() if op.supports_rhs_python_scalar else ())]
        return [SampleInput(numbers[:, None], args=(other,), kwargs=sample.kwargs) for other in others]
    return []


def _is_repeatable(op, sample):
    return sample.kwargs.get("dropout_p") == 0 or sample.kwargs.get("training") is False


def _scales(op):
    """Whether the first argument can be any integer, and the result stays an integer or a truth value."""
    return not any(
        word in op.name
        for word in ("bincount", "one_hot", "embedding", "unravel", "pow", "shift", "space", "sin", "cos", "tan")
    )


def _enlarged(sample):
    """The database's integers are tiny, and would hide arithmetic that is done in 32 bits or in float32."""
    return sample.transform(lambda value: value * (2**37 + 2**30 + 1) if value is sample.input else value)


def _differentiates(op, settings):
    dtype = getattr(torch, settings.dtype)
    return (
        op.supports_autograd
        and dtype in op.supported_backward_dtypes("cpu")
        and settings.form not in ("out", "aliased")
    )


def _as_view(tensor, device):
    if tensor.is_sparse or 0 in tensor.shape:
        return tensor.to(device, copy=True)
    base = torch.zeros([2, *(length + 1 for length in reversed(tensor.shape))], dtype=tensor.dtype, device=device)
    # DirectML treats views with and without an offset very differently.
    start, part = (1, slice(1, None)) if tensor.numel() % 2 else (0, slice(-1))
    view = base[(start, *[part] * tensor.dim())].permute(tuple(reversed(range(tensor.dim()))))
    return view.copy_(tensor)


def _run(op, sample, settings, device, dtype=None):
    """What can be seen after the call, by name."""
    leaves, inputs = [], []

    def place(tensor):
        placed = tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)
        if tensor.requires_grad:
            leaves.append(placed.requires_grad_())
        inputs.append(_as_view(placed, device) if settings.form in ("views", "inplace") else placed)
        return inputs[-1]

    first, args, kwargs = tree_map_only(torch.Tensor, place, (sample.input, sample.args, dict(sample.kwargs)))
    if "device" in kwargs:
        kwargs["device"] = device
    if op.name == "tensor_split":
        args = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)  # As on CUDA.
    torch.manual_seed(settings.seed)
    if settings.form == "aliased":
        result = _into_each_operand(op, first, args, kwargs)
    else:
        result = (op.inplace_variant if settings.form == "inplace" else op)(first, *args, **kwargs)
    if settings.form == "out":
        out = tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), result)
        op(first, *args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
        result = out
    outputs = tree_flatten(result)[0]
    seen = {f"result {at}": value for at, value in enumerate(outputs)}
    seen |= {f"input {at} afterwards": t if t._base is None else t._base for at, t in enumerate(inputs)}
    if settings.form == "inplace":
        outputs = [seen["input 0 afterwards"]]
    return seen | _gradients(sample.output_process_fn_grad(result) if settings.form == "plain" else outputs, leaves)


def _gradients(result, leaves):
    outputs = [value for value in tree_flatten(result)[0] if isinstance(value, torch.Tensor) and value.requires_grad]
    if not outputs or not leaves:
        return {}
    outputs = [output.to_dense() if output.is_sparse else output for output in outputs]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(out.shape, generator=generator).bfloat16().to(out.device, out.dtype) for out in outputs]
    gradients = torch.autograd.grad(outputs, leaves, weights, allow_unused=True, materialize_grads=True)
    return {f"gradient {at}": gradient for at, gradient in enumerate(gradients)}


def _compare(op, sample, settings, actual, expected):
    if actual.keys() != expected.keys():
        raise Mismatch(f"gave {list(actual)}, not {list(expected)}")
    for name, wanted in expected.items():
        value = actual[name]
        if not isinstance(wanted, torch.Tensor):
            if value != wanted and not _close(torch.tensor(value), torch.tensor(wanted)):
                raise Mismatch(f"{name} is {value}, not {wanted}")
            continue
        # bfloat16 is float32 on the device, which devshim says.
        dtype = torch.float32 if wanted.dtype is torch.bfloat16 and not value.is_cpu else wanted.dtype
        if op.name in KEEP_FLOAT32_STATISTICS and name in ("result 1", "result 2") and value.dtype is torch.float32:
            value = value.to(dtype)
        if (value.shape, value.dtype) != (wanted.shape, dtype):
            raise Mismatch(f"{name} is {value.dtype} {list(value.shape)}, not {dtype} {list(wanted.shape)}")
        if (
            value.is_cpu
            and "device" not in sample.kwargs
            and op.name != "to"
            and actual.get("input 0 afterwards") is not None
        ):
            raise Mismatch(f"{name} has left the device")
        if settings.form == "plain" and name.startswith("result") and _breaks_view(value, wanted):
            raise Mismatch(f"{name} is not contiguous, so .view() would fail")
        value, wanted = (_dense(tensor) for tensor in (value, wanted))
        if settings.form == "extremes" and any(word in op.name for word in NAN_OR_INFINITY):
            value, wanted = (tensor.nan_to_num(math.nan, math.nan, math.nan) for tensor in (value, wanted))
        if not _close(value, wanted) and not _as_close_as_the_cpu(op, sample, settings, name, value, wanted):
            raise Mismatch(f"{name} is {_first_difference(value, wanted)}")


def _breaks_view(value, wanted):
    return not wanted.is_sparse and wanted.is_contiguous() and not value.is_contiguous()


def _dense(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def _close(value, wanted, slack=0):
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(value, wanted)
    rtol, atol = TOLERANCES.get(torch.float16 if wanted.dtype is torch.bfloat16 else wanted.dtype, (1e-3, 1e-4))
    return torch.allclose(value, wanted.to(value.dtype), rtol, atol + slack, equal_nan=True)


def _as_close_as_the_cpu(op, sample, settings, name, value, wanted):
    """For an ill-conditioned sample, where the CPU's own answer is far from the one in float64."""
    if not wanted.is_floating_point() or not getattr(torch, settings.dtype).is_floating_point:
        return False
    exact = _dense(_run(op, sample, settings, torch.device("cpu"), torch.float64)[name])
    errors = (exact - wanted).abs().nan_to_num(0, 0, 0)
    return _close(value, exact.to(wanted.dtype), slack=4 * errors.max().item())


def _first_difference(value, wanted):
    pairs = enumerate(zip(value.flatten(), wanted.flatten(), strict=True))
    return next(f"{got.item()} at {at}, not {right.item()}" for at, (got, right) in pairs if not _close(got, right))
