"""Times a program's own kernels beside plain torch on the same threads."""

import os
import statistics
import time

import torch


def cpu_time():
    """With that of the compilers."""
    return sum(os.times()[:4])


def seconds(function, inputs, clock):
    start = clock()
    function(*inputs)
    return clock() - start


def compare(language, cases, repeats):
    """Each case has a name, a function that launches the kernel, its plain twin, and their inputs."""
    # On one thread, CPU time leaves out what other processes take.
    clock, ratios = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter, []
    print(f"| Kernel | {language}, ms | torch, ms | Ratio | First launch, CPU s |\n|---|---|---|---|---|")
    for name, kernel, plain, inputs in cases:
        first = seconds(kernel, [each.clone() for each in inputs], cpu_time)
        untouched = [each.clone() for each in inputs]
        times = [(seconds(kernel, inputs, clock), seconds(plain, inputs, clock)) for _ in range(repeats)]
        # Last, since a race check serves the first launches.
        found, expected = (function(*(each.clone() for each in untouched)).float() for function in (kernel, plain))
        assert (found - expected).norm() <= 1e-2 * expected.norm(), f"{name} is wrong"
        ours, theirs = map(min, zip(*times, strict=True))
        ratios.append(ours / theirs)
        print(f"| {name} | {ours * 1000:.2f} | {theirs * 1000:.2f} | {ratios[-1]:.2f} | {first:.1f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, highest {max(ratios):.2f}")
