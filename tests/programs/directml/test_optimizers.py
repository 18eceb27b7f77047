"""The foreach operators, which torch's optimizers choose on this device."""

import functools
import math

import pytest
import torch

OPTIMIZERS = {
    "Adam": functools.partial(torch.optim.Adam, betas=(0.5, 0.999), weight_decay=0.1),
    "AdamW": functools.partial(torch.optim.AdamW, amsgrad=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "RMSprop": functools.partial(torch.optim.RMSprop, momentum=0.9, centered=True),
    "Adagrad": torch.optim.Adagrad,
}
STEPS = {
    "add": lambda x, y: torch._foreach_add(x, y, alpha=-0.5),
    "add_": lambda x, y: torch._foreach_add_(x, y),
    "add_ to itself": lambda x, y: torch._foreach_add_(x, [each.detach() for each in x]),
    "add_ numbers": lambda x, y: torch._foreach_add_(x, [0.5 * at for at in range(len(x))]),
    "mul_": lambda x, y: torch._foreach_mul_(x, 3),
    "div_": lambda x, y: torch._foreach_div_(x, 0.3),
    "sqrt": lambda x, y: torch._foreach_sqrt(x),
    "lerp_": lambda x, y: torch._foreach_lerp_(x, y, 0.1),
    "lerp_ from the end": lambda x, y: torch._foreach_lerp_(x, y, 0.75),
    "lerp_ to itself": lambda x, y: torch._foreach_lerp_(x, x, 0.75),
    "addcmul_": lambda x, y: torch._foreach_addcmul_(x, x, y, 0.25),
    "addcdiv_": lambda x, y: torch._foreach_addcdiv_(x, y, x, [-0.5] * len(x)),
}
# What to make of a 4 by 6 matrix. DirectML's kernels take the first few as they are.
FORMS = {
    "matrix": lambda x: x,
    "number": lambda x: x[0, 0],
    "volume": lambda x: x.view(2, 2, 1, 2, 3),
    "six dimensions": lambda x: x.view(2, 2, 1, 2, 1, 3),
    "slice": lambda x: x[1:],
    "transposed": lambda x: x.t(),
    "empty": lambda x: x[:0],
    "float64": lambda x: x.double(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_takes_the_cpus_steps(name, same_as_cpu):
    def train(*starts):
        weights = [start.clone().requires_grad_() for start in starts]
        optimizer = OPTIMIZERS[name](weights, lr=0.1)
        for _ in range(3):
            for weight in weights:
                weight.grad = weight.detach() * 2 + 1
            optimizer.step()
        return torch.cat([weight.detach().flatten() for weight in weights])

    same_as_cpu(train, torch.randn(()), torch.randn(3, 4), torch.randn(2, 1, 2, 2, 2))


@pytest.mark.parametrize("name", STEPS)
def test_each_step_on_every_form_of_tensor(name):
    def run(form, device):
        x, y = ([form(matrix.to(device, copy=True)), matrix.to(device, copy=True)] for matrix in matrices)
        return [each.cpu() for each in (*(STEPS[name](x, y) or ()), *x, *y)]

    matrices = torch.randn(2, 4, 6)
    matrices[0, 1, :3] = torch.tensor([math.nan, math.inf, 0])
    matrices[:, 3, :3] = torch.tensor([[1, 1, 1e20], [3e38, -math.inf, 1e15]])
    for form in FORMS.values():
        torch.testing.assert_close(run(form, "cuda"), run(form, "cpu"), equal_nan=True)


def test_lerp_of_many_tensors_and_of_large_ones(count):
    starts, ends = ([torch.randn(size) for size in (*range(1, 40), 2**16 + 1, 3)] for _ in range(2))
    placed, targets = ([tensor.cuda() for tensor in tensors] for tensors in (starts, ends))
    counts = count(lambda: torch._foreach_lerp_(placed, targets, 0.1))
    for _ in range(3):
        torch._foreach_lerp_(starts, ends, 0.1)
    torch.testing.assert_close([tensor.cpu() for tensor in placed], starts)
    assert counts.operators < 1.5 * len(starts) and counts.traffic < 12 * sum(start.nbytes for start in starts)


def test_an_average_that_has_arrived_stays():
    values = torch.randn(100).cuda()
    average = values.clone()
    torch._foreach_lerp_([average], [values], 1e-4)
    assert torch.equal(average, values)


def test_autograd_notices_a_step_before_the_backward_pass():
    weight = torch.ones(2).cuda().requires_grad_()
    loss = (weight * weight).sum()
    with torch.no_grad():
        torch._foreach_mul_([weight], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_pass_through(same_as_cpu):
    x, y = torch.rand(2, 3).requires_grad_(), torch.rand(2, 3).requires_grad_()
    same_as_cpu(lambda x, y: torch._foreach_sqrt(torch._foreach_add([x], [y], alpha=2))[0], x, y)


def test_lists_of_unequal_length_are_refused():
    x = torch.ones(2).cuda()
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([x, x], [x])
