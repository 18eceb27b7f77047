"""What devshim adds to one operator call on DirectML, beside stock torch-directml in the same process."""

import itertools
import timeit

import torch
import torch_directml

import devshim

CALLS = {
    "x + x": lambda x: x + x,
    "x @ x": lambda x: x @ x,
    "x.tanh()": lambda x: x.tanh(),
    "x.view(-1)": lambda x: x.view(-1),
    "x.t()": lambda x: x.t(),
    "x[0, 0].item()": lambda x: x[0, 0].item(),
    "x.relu()": lambda x: x.relu(),
    "x.clone()": lambda x: x.clone(),
    "x.fill_(1)": lambda x: x.fill_(1),
}


def microseconds(x: torch.Tensor) -> dict[str, float]:
    def run(call) -> float:
        seconds = timeit.timeit(lambda: call(x), number=20)
        x.cpu()  # The queue empties outside the timing.
        return seconds / 20 * 1e6

    return {name: min(run(call) for _ in range(10)) for name, call in CALLS.items()}


def main() -> None:
    tensors = {"CPU": torch.ones(4, 4), "device": torch.ones(4, 4).to(torch_directml.device())}
    rounds = []
    # They take turns, since a machine's speed drifts.
    for _ in range(7):
        stock = {where: microseconds(x) for where, x in tensors.items()}
        devshim.patch(quiet=True)
        rounds.append((stock, {where: microseconds(x) for where, x in tensors.items()}))
        devshim.unpatch()
    for where, name in itertools.product(tensors, CALLS):
        before, ours = (min(times[where][name] for times in side) for side in zip(*rounds, strict=True))
        print(f"{where:7}{name:16}{before:8.1f} us stock {ours:8.1f} us with devshim {ours / before:6.2f}x")


if __name__ == "__main__":
    main()
