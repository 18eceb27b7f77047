"""`devshim install`: decides what this machine needs, and starts pip with that."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from importlib.util import find_spec

from devshim.cli.install.plan import Plan
from devshim.cli.scan.rulebook import Rulebook
from devshim.core import nvidia_commands
from devshim.core import session as sessions
from devshim.core.logging import log
from devshim.core.options import Options
from devshim.custom_kernels.cuda import toolchain
from devshim.errors import UsageError
from devshim.hardware import commands, selection
from devshim.hardware.machine import Machine
from devshim.launch import launcher

# As in `python -m pip`, a folder of the project's must not stand in for a module.
_RUN_PIP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from devshim.cli.install import pip_process; sys.exit(pip_process.main(*sys.argv[1:]))"
)


def install(arguments: list[str], options: Options) -> int:
    machine = Machine(matrix_file=options.matrix)
    if find_spec("pip") is None:
        raise UsageError(f"this environment has no pip; run `{commands.python(machine)} -m ensurepip`")
    choice = selection.choose(options, machine)
    _, backend, found = choice.tried[-1]
    # This may itself run under devshim, as in a notebook. Builds must see the machine as it is.
    sessions.export(
        {sessions.VARIABLE: None, "PATH": nvidia_commands.without_stand_ins(os.environ.get("PATH", os.defpath))}
    )
    if found.passthrough and backend.runs_cuda:
        if not options.quiet:
            log("CUDA works here, so this is plain pip")
        return launcher.wait_for([sys.executable, "-m", "pip", "install", *arguments])
    choice.announce(options.quiet)
    plan = Plan(
        policy=Rulebook(backend, machine, found.details).packages,
        device=found.summary,
        session=choice.session(options) if toolchain.serves(backend) or not backend.emulates_cuda else None,
        prefers_cpu_code=backend.shares_host_memory,
        torch_command=None if options.backend else _command_for_torch(machine, choice),
    )
    # In a process of its own, pip can replace packages that this one has loaded.
    with tempfile.TemporaryDirectory(prefix="devshim-install-") as folder:
        with open(path := os.path.join(folder, "plan"), "wb") as file:
            pickle.dump(plan, file)
        return launcher.wait_for([sys.executable, "-c", _RUN_PIP, path, *arguments])


def _command_for_torch(machine: Machine, choice: selection.Choice) -> str | None:
    """Where there is a GPU and no torch, the command that installs the build for that GPU."""
    if machine.packages.torch is not None:
        return None
    gpus = [gpu for each in choice.tried for gpu in each.found.gpus]
    fixes = [commands.install_torch_for(machine, gpu) for gpu in gpus if gpu.vendor == "amd"]
    fixes += [each.fix for tried in choice.tried for each in tried.found.problems if " pip install " in each.fix]
    return next(filter(None, fixes), None)
