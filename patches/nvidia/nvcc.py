"""An nvcc that tells its version and compiles nothing. It is not on the PATH of a build."""

from __future__ import annotations

import linecache
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from types import ModuleType
from typing import Any

from devshim.core import cache, nvidia_commands
from devshim.core.logging import log
from devshim.core.patcher import Patcher
from devshim.runtime import callers
from devshim.runtime.cuda import sensors

_ASKS_VERSION = (["-V"], ["--version"])
_IN_A_SHELL = re.compile(r"(^\s*|[;|&(`\n]\s*)nvcc(?:\.exe)?(?=\s+(?:-V|--version)(?![\w-]))")
_RUNS_NVCC = re.compile(r"""bin(?:[/\\]+|['"]\s*[,/]\s*['"])nvcc""")
# The scripts in which setuptools and pip run a build.
_BUILD_SCRIPTS = ("setup.py", "_in_process.py")


def main() -> int:
    if sys.argv[1:] not in _ASKS_VERSION:
        log("error: there is no CUDA toolkit here; this nvcc only tells its version, and compiles nothing")
        return 1
    version = sensors.cuda_version()
    print("nvcc: devshim's stand-in for the Cuda compiler driver")
    # Programs take the word after "release".
    print(f"Cuda compilation tools, release {version}, V{version}.0")
    return 0


def with_stand_in(command: Any) -> Any:
    if shutil.which("nvcc") or is_building():
        return command
    if not isinstance(command, str):
        asks = command[0] in ("nvcc", "nvcc.exe") and list(command[1:]) in _ASKS_VERSION
        if asks:
            return [_stand_in(), *command[1:]]
        # With shell=True, the first item is a whole command.
        return [with_stand_in(command[0])] if len(command) == 1 else command
    quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return _IN_A_SHELL.sub(lambda match: match[1] + quote([_stand_in()]), command)


def adapt_cuda_home(cpp_extension: ModuleType, patcher: Patcher) -> None:
    """Only a file that runs `CUDA_HOME/bin/nvcc` itself gets a folder. Others take None to mean no kernels."""

    def read(module: ModuleType) -> Any:
        home, frame = vars(module).get("CUDA_HOME"), sys._getframe(1)
        if home is not None or not callers.is_program(frame) or is_building():
            return home
        if not _RUNS_NVCC.search("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))):
            return None
        return os.path.dirname(os.path.dirname(real)) if (real := shutil.which("nvcc")) else stand_in_home()

    def write(module: ModuleType, value: Any) -> None:
        vars(module)["CUDA_HOME"] = value

    def delete(module: ModuleType) -> None:
        del vars(module)["CUDA_HOME"]

    # torch's own code reads its global, which stays as it is.
    plain = type(cpp_extension)
    cpp_extension.__class__ = type(plain.__name__, (plain,), {"CUDA_HOME": property(read, write, delete)})
    patcher.on_undo(lambda: setattr(cpp_extension, "__class__", plain))


def stand_in_home() -> str:
    return os.path.dirname(os.path.dirname(_stand_in()))


def _stand_in() -> str:
    return os.path.join(nvidia_commands.folder_of("nvcc", cache.folder()), "nvcc")


def is_building() -> bool:
    files = (str(frame.f_globals.get("__file__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(os.path.basename(file) in _BUILD_SCRIPTS for file in files)
