"""Compares the device with the CPU on PyTorch's operator database: values, shapes, dtypes, inputs and gradients.

It fails if any operator is wrong or kills the process, or if fewer than 98% are right. The common layers also get
generated arguments. Entries that are uninitialised, random or only for CUDA are left out. --form varies the samples:

plain           as the database has them
views, inplace  strided parts of larger tensors, read or written in place
out             with `out=`
aliased         with the result written into an operand, as in `x -= x`
volumes         with five dimensions, as in 3-D networks
extremes        with NaN, infinity and zero, and no gradients; in norms and resizing, NaN and infinity count as equal
huge            with numbers from all of float32's range, for operators that do not sum
"""

import argparse
import collections
import itertools
import json
import queue
import subprocess
import sys
import threading

FORMS = ["plain", "views", "inplace", "out", "aliased", "volumes", "extremes", "huge"]
MIN_RIGHT = 0.98
# Importing the database is the slowest step.
SECONDS_TO_ANSWER = 600
_MARK = "sweep: "


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", help="such as nn.functional.conv2d; all if left out")
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--form", nargs="+", default=["plain"], choices=FORMS)
    parser.add_argument("--samples", type=int, default=4, help="from the database, for each operator; 0 takes all")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth operator")
    parser.add_argument("--known-values", action="store_true", help="let the CPU compute on small integer tensors")
    parser.add_argument("--worker-from", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def work(options):
    """Check the cases from one on, and say which is next before each, since it may kill this process."""
    from operator_cases import OPERATORS, Settings, check

    from devshim.backends.directml import known_values

    if not options.known_values:
        known_values.MAX_ELEMENTS = 0
    names = options.operators or list(OPERATORS)[:: options.every]
    cases = itertools.product(options.dtype, options.form, options.seed, names)
    for number, (dtype, form, seed, name) in itertools.islice(enumerate(cases), options.worker_from, None):
        case = {"number": number, "run": f"{dtype}, {form}, seed {seed}", "name": name}
        print(_MARK + json.dumps(case), flush=True)
        verdict, detail = check(name, Settings(dtype, seed, options.samples, form))
        print(_MARK + json.dumps(case | {"verdict": verdict, "detail": detail}), flush=True)


def lines_of(worker):
    lines = queue.Queue()
    threading.Thread(target=lambda: [*map(lines.put, worker.stdout), lines.put(None)], daemon=True).start()
    try:
        yield from iter(lambda: lines.get(timeout=SECONDS_TO_ANSWER), None)
    except queue.Empty:
        worker.kill()
        yield "it hung"


def results():
    start = 0
    while True:
        # After a "--" the option would pass for an operator, and each worker would start another.
        command = [sys.executable, "-m", "devshim", "run", sys.argv[0], "--worker-from", str(start), *sys.argv[1:]]
        pending, output = None, []
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, errors="replace", **pipes) as worker:
            for line in lines_of(worker):
                if not line.startswith(_MARK):
                    output.append(line)
                    if line.startswith("devshim: using"):
                        print(line, end="")
                    continue
                pending, output = json.loads(line.removeprefix(_MARK)), []
                if "verdict" in pending:
                    yield pending
                    pending = None
        if pending is None:
            if worker.returncode:
                sys.exit(f"the sweep's worker failed with status {worker.returncode}:\n{''.join(output)}")
            return
        yield pending | {"verdict": "died", "detail": "".join(output[-1:]).strip()}
        start = pending["number"] + 1


def main():
    options = parse_arguments()
    if options.worker_from is not None:
        return work(options)
    runs = collections.defaultdict(collections.Counter)
    for case in results():
        if case["verdict"] != "no samples":
            runs[case["run"]][case["verdict"]] += 1
        if case["detail"] or case["verdict"] == "died":
            print(f"{case['verdict']}: {case['name']} ({case['run']}): {case['detail']}", flush=True)
    for run, counts in runs.items():
        listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "raises", "wrong", "died"))
        print(f"{run}: {listed}, of {counts.total()}")
    passed = (not c["wrong"] and not c["died"] and c["right"] >= MIN_RIGHT * c.total() for c in runs.values())
    return 0 if runs and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
