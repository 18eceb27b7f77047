"""What a quantized layer issues on DirectML for one float16 token, beside a float16 layer of the same size."""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import torch
from directml_counter import Counter

import devshim

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from packing import FORMATS, relative_error, sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    # float16 gets a shader only once a quantized layer has had them tried.
    parser.add_argument("formats", nargs="*", default=["int4", "int8", "gptq4", "awq", "nf4", "float16"])
    parser.add_argument("--size", type=int, default=4096, help="the number of inputs, and of outputs")
    parser.add_argument("--plain", action="store_true", help="use DirectML's operators, as when the shaders cannot run")
    options = parser.parse_args()
    if unknown := set(options.formats) - {"float16", *FORMATS}:
        parser.error(f"unknown formats {sorted(unknown)}; choose from float16, {', '.join(FORMATS)}")
    devshim.patch(quiet=True)
    if options.plain:
        importlib.import_module("devshim.backends.directml.shaders.matmul").MAX_TOKENS = 0
    counter, x = Counter(), torch.randn(1, options.size).half()
    print(f"{'':10}{'operators':>10}{'MiB':>8}{'waits':>6}{'error':>8}")
    for name in options.formats:
        if name == "float16":
            matrix = torch.randn(options.size, options.size).half()
            layer = functools.partial(torch.nn.functional.linear, x.cuda(), matrix.cuda())
        else:
            weight = sample(name, options.size, options.size, 64 if name in ("nf4", "nested") else 128)
            matrix, layer = weight.matrix, functools.partial(weight.to("cuda"), x.cuda())
        error = relative_error(layer(), x.double() @ matrix.double().T)
        counts = counter.count(layer)
        print(f"{name:10}{counts.operators:10}{counts.traffic / 2**20:8.1f}{counts.waits:6}{error:8.0e}", flush=True)


if __name__ == "__main__":
    main()
