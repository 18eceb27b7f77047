"""The fused shaders for quantized layers, against float64."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from packing import FORMATS, random_cases, relative_error, sample

from devshim.backends.directml import float16, raw
from devshim.backends.directml.shaders import launch, library, matmul, rounding, trial
from devshim.core.state import state
from devshim.errors import DevshimError
from devshim.hardware.child_process import Child

FUSED = [name for name in FORMATS if name[-1] not in "23"]


@pytest.fixture(autouse=True)
def only_for_products():
    """So that other tests see DirectML's own rounding, and `launches` counts products alone."""
    assert trial.shaders_work(state.interface.name)
    rounding.is_enabled = False


@contextlib.contextmanager
def launches(expected):
    with mock.patch.object(launch.Shader, "__call__", autospec=True, side_effect=launch.Shader.__call__) as called:
        yield
    assert called.call_count == expected


def assert_rounded_from(found, exact):
    """As close as float32's sums allow, and then the nearest number of its own dtype."""
    relative = 2**-11 if found.dtype is torch.float16 else 0
    torch.testing.assert_close(found.cpu().double(), exact, rtol=relative, atol=2e-6 * exact.abs().max().item())


@pytest.mark.parametrize("name", FUSED)
def test_odd_shapes_in_both_dtypes(name):
    for seed, (tokens, outputs, inputs) in enumerate([(1, 1, 8), (1, 34, 1096), (3, 7, 72), (9, 67, 136), (64, 5, 16)]):
        outputs *= 8 if name.startswith(("gptq", "desc_act", "awq")) else 1
        scales, zero_format = (torch.float16, torch.float32)[seed // 2 % 2], ("v1", "v1_unwrapped", "v2")[seed % 3]
        layer = sample(name, outputs, inputs, 8 if seed == 2 else 32, scales, seed, zero_format)
        for dtype in (torch.float16, torch.float32):
            x = torch.randn(tokens, inputs).to(dtype)
            with launches(1):
                found = layer.to("cuda")(x.cuda())
            assert found.dtype is dtype and found.is_contiguous()
            assert_rounded_from(found, x.double() @ layer.matrix.T)


@pytest.mark.parametrize("name", ["int4", "int8", "desc_act4", "gptq4", "awq", "nested"])
def test_any_shape_takes_a_route_that_is_right(name):
    for layer, x in random_cases(name, 6):
        found = layer.to("cuda")(x[:13].cuda())
        assert relative_error(found, x[:13].double() @ layer.matrix.T) < (1e-3 if x.dtype is torch.float16 else 1e-5)


@pytest.mark.parametrize("name", FUSED)
def test_one_token_moves_little_more_than_the_weight(name, count):
    layer, x = sample(name, 128, 1024, 64).to("cuda"), torch.randn(1, 1024).half().cuda()
    counts, packed = count(lambda: layer(x)), layer.arguments[0].nbytes
    assert packed < counts.traffic <= 1.5 * packed and counts.operators <= 4 and counts.waits == counts.uploads == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_inputs_that_are_views(dtype):
    layer, x = sample("int4", 6, 16), torch.randn(17, 33).to(dtype)
    views = [
        lambda x: x.view(-1)[1:33].view(2, 16),
        lambda x: x[3, 5:21],
        lambda x: x[1:, 2:7].t(),
        lambda x: x[:2, 1::2],
        lambda x: x[0, :16].expand(2, 3, 16),
        lambda x: x.view(-1)[:16],
    ]
    for view in views:
        with launches(1):
            assert_rounded_from(layer.to("cuda")(view(x.cuda())), view(x).double() @ layer.matrix.T)


@pytest.mark.parametrize("name", ["int4", "int8", "gptq4", "nested"])
def test_weights_that_start_inside_their_storage(name):
    def shifted(part):
        if not torch.is_tensor(part):
            return part
        return torch.cat([part.new_ones(3), part.flatten()]).cuda()[3:].view(part.shape)

    layer, x = sample(name, 8, 64), torch.randn(2, 64)
    with launches(1):
        found = layer._replace(arguments=tuple(map(shifted, layer.arguments)))(x.cuda())
    assert_rounded_from(found, x.double() @ layer.matrix.T)


def test_every_kind_of_float16_result_is_the_nearest():
    values = [1 + 2**-11, 1 + 3 * 2**-11, 2 - 2**-12, 2**-25, 3 * 2**-25, 2**-14 - 2**-26, 65519, 65520, 1e30, math.inf]
    scales = torch.tensor([*values, math.nan, 0]) * torch.tensor([[1], [-1]])
    scales = torch.cat([scales.flatten(), torch.randn(500) * 2.0 ** torch.randint(-26, 17, (500,))])
    layer = sample("int8", 1, 4)._replace(arguments=(torch.ones(len(scales), 4).char(), scales, 8))
    with launches(1):
        found = layer.to("cuda")(torch.tensor([1, 0, 0, 0]).half().cuda())
    torch.testing.assert_close(found.cpu(), scales.half(), rtol=0, atol=0, equal_nan=True)


def test_rounding_gives_the_nearest_float16_in_one_operator(monkeypatch, count):
    monkeypatch.setattr(rounding, "is_enabled", True)
    monkeypatch.setattr(float16, "casts_are_exact", lambda: False)
    monkeypatch.setattr(launch, "MAX_GROUPS", 7)
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.float16).float()
    ties = ((every + every.roll(-1)) / 2).nan_to_num(65520, 1e30, -65520)
    wide = torch.stack([every, ties, ties.nextafter(every), ties.nextafter(ties * 2)])
    with launches(1):
        found = wide.cuda().half().cpu()
    assert torch.equal(found.isnan(), wide.isnan())
    assert torch.equal(*(x.nan_to_num(0, math.inf, -math.inf).view(torch.int16) for x in (found, wide.half())))
    x = torch.ones(5).cuda()
    assert count(x.half).operators == 1


@pytest.mark.parametrize("part", [0, slice(3), slice(4), slice(1, 4), slice(0, 6, 2)], ids=str)
def test_rounding_into_a_view_leaves_the_rest_alone(monkeypatch, part):
    monkeypatch.setattr(rounding, "is_enabled", True)
    expected, wide = torch.randn(7).half(), torch.randn(9)
    found = expected.cuda()
    found[part], expected[part] = wide.cuda()[2:][part], wide[2:][part]
    assert torch.equal(found.cpu(), expected)


def test_a_nan_stays_in_its_own_token():
    x = torch.randn(3, 64).half()
    x[1, 40] = math.nan
    assert sample("nf4", 5, 64).to("cuda")(x.cuda()).cpu().isnan().tolist() == [[False] * 5, [True] * 5, [False] * 5]


def test_it_runs_in_order_with_the_operators_around_it():
    """Buffers are freed, reused and overwritten long before the GPU gets to them."""
    layer, x = sample("int8", 32, 32), torch.randn(2, 32)
    packed, scales, bits = layer.to("cuda").arguments

    def chain():
        y, scale = x.cuda(), scales.float()
        for _ in range(100):
            found = layer.operator(y, False, packed.clone(), scale, bits)
            y.zero_()
            scale.neg_()
            y = found.mul_(0.1).add_(0.5)
        return y

    exact = x.double()
    for step in range(100):
        exact = exact @ layer.matrix.T * 0.1 * (-1) ** step + 0.5
    with launches(100):
        assert relative_error(chain(), exact) < 1e-5


def test_threads_keep_their_launches_apart():
    layers = [sample(name, 8, 64) for name in ("int4", "gptq4", "nested")]
    x = torch.randn(1, 64)
    placed = [(layer.to("cuda"), x.cuda()) for layer in layers]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda pair: [pair[0](pair[1] * 2) for _ in range(20)], placed))
    for layer, found in zip(layers, results, strict=True):
        assert_rounded_from(torch.cat(found), (2 * x.double() @ layer.matrix.T).expand(20, 8))


@pytest.mark.parametrize("name", ["int4", "gptq4", "nf4"])
def test_a_bias_and_the_backward_pass(name):
    layer, x, bias, upstream = sample(name, 16, 64), torch.randn(2, 3, 64), torch.randn(16), torch.randn(2, 3, 16)
    moved, moved_bias = x.cuda().requires_grad_(), bias.cuda().requires_grad_()
    with launches(1):
        found = layer.to("cuda")(moved).add_(moved_bias)
        found.backward(upstream.cuda())
    assert_rounded_from(found.detach(), x.double() @ layer.matrix.T + bias)
    assert relative_error(moved.grad, upstream.double() @ layer.matrix) < 1e-5
    assert relative_error(moved_bias.grad, upstream.sum((0, 1))) < 1e-5


def test_many_tokens_take_directmls_own_product():
    layer, x = sample("int4", 8, 32), torch.randn(matmul.MAX_TOKENS + 1, 32)
    with launches(0):
        assert relative_error(layer.to("cuda")(x.cuda()), x.double() @ layer.matrix.T) < 1e-5


def test_a_group_beyond_the_scales_is_refused():
    layer = sample("desc_act4", 8, 64, 32)
    layer.arguments[3][5] = 2
    with pytest.raises(DevshimError, match="g_idx names a group outside 0 to 1"):
        layer.to("cuda")(torch.ones(1, 64).cuda())


def test_a_launch_that_directml_does_not_see_is_an_error(monkeypatch):
    layer, x = sample("int4", 8, 32), torch.randn(1, 32)
    with monkeypatch.context() as patched, pytest.raises(library.ShaderError, match="did not take devshim's shader"):
        patched.setattr(raw, "bitwise_and", lambda *operands, out: out)
        layer.to("cuda")(x.cuda())
    assert_rounded_from(layer.to("cuda")(x.cuda()), x.double() @ layer.matrix.T)


def test_the_compilers_error_is_passed_on():
    with pytest.raises(library.ShaderError, match="undeclared identifier 'missing'"):
        launch.Shader("[numthreads(1, 1, 1)] void main() { missing = 1; }")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (library, "_DIRECTML_SHA256", "0", "checked only with torch-directml 0.2.5"),
        (library, "_TORCH_DIRECTML", "0.2.6", "checked only with torch-directml 0.2.6"),
        (library, "PATH", library.PATH.with_name("absent.dll"), "installed without its shader library"),
        (trial, "_TRIAL", "import os; os._exit(5)", "failed their trial (it ended with status 5)"),
    ],
    ids=["another DirectML", "another torch-directml", "no library", "a crash"],
)
def test_directmls_operators_serve_where_the_shaders_may_not(monkeypatch, capfd, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(trial, "shaders_work", trial.shaders_work.__wrapped__)
    layer, x = sample("int4", 8, 32), torch.randn(1, 32)
    with launches(0):
        assert relative_error(layer.to("cuda")(x.cuda()), x.double() @ layer.matrix.T) < 1e-5
    assert reason in capfd.readouterr().err and not rounding.is_enabled


def test_a_slow_import_is_not_remembered_as_a_failure(monkeypatch):
    def stalls_after_one_line(child, patience, real=Child.lines):
        with contextlib.closing(real(child, patience)) as lines:
            yield next(lines)
        child.timed_out, child.failure = True, "it gave no answer"

    monkeypatch.setattr(Child, "lines", stalls_after_one_line)
    monkeypatch.setattr(trial, "_TRIAL", trial._TRIAL + "# Never tried before.")
    with mock.patch.object(trial.cache, "remember") as remember:
        assert not trial.shaders_work.__wrapped__(state.interface.name)
    remember.assert_not_called()


def test_the_trial_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(matmul, "multiply", lambda *arguments, real=matmul.multiply: real(*arguments) * 1.01)
    with pytest.raises(ArithmeticError, match=r"the shader is wrong by 0\.0"):
        trial.try_shaders()
