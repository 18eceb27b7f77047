"""The CPU time of any program's warm start under devshim, against its own start on the CPU under plain Python.

python benchmarks/warm_start.py --cpu-flag=--cpu main.py --quick-test-for-ci --disable-api-nodes

The program must exit once it has started. Run this in the program's folder and environment.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from pairs import environment

LIMIT = 1.15


def cpu_seconds(command: list[str], variables: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} ended with status {result.returncode}:\n{result.stdout}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu-flag", action="append", default=[], help="what makes the program choose the CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    ours = [str(Path(sys.executable).with_name("devshim")), "run", "--quiet", options.script, *options.arguments]
    plain = [sys.executable, options.script, *options.arguments, *options.cpu_flag]
    ratios = []
    for setting in ({}, {"PYTHONDONTWRITEBYTECODE": "1"}):
        with tempfile.TemporaryDirectory() as scratch:
            # devshim's cache starts empty. Python's own stays from the first setting, which favours the plain start.
            variables = environment(Path(scratch)) | setting
            first, _ = cpu_seconds(ours, variables), cpu_seconds(plain, variables)
            rounds = [(cpu_seconds(ours, variables), cpu_seconds(plain, variables)) for _ in range(options.rounds)]
        ratios.append(median(a / b for a, b in rounds))
        times = f"plain {median(b for _, b in rounds):.2f} s, devshim's first start {first:.2f} s"
        print(f"{next(iter(setting), 'default'):24} {ratios[-1]:.2f}x  ({times})", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
