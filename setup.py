"""What pyproject.toml cannot say: devshim.pth at the top of site-packages, matrix.yaml, and the C libraries."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

# tools/build_wheels.py sets this to a wheel's platform tag. The libraries are then required.
WHEEL_PLATFORM = os.environ.get("DEVSHIM_WHEEL_PLATFORM")
FOR_WINDOWS = (WHEEL_PLATFORM or sysconfig.get_platform()).startswith("win")

# Unlike PYTHONPATH, a .pth file survives `python -I` and scripts that set PYTHONPATH themselves.
# It does nothing unless `devshim run` or `devshim.patch()` has set the variable.
START_UP = 'import os; "DEVSHIM_SESSION" in os.environ and __import__("devshim.launch.child").launch.child.start()\n'


class BuildWithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(top, "devshim.pth").write_text(START_UP, encoding="ascii")
        if not self.editable_mode:
            self.copy_file("matrix.yaml", str(Path(self.build_lib, "devshim")))


class BuildLibraries(build_ext):
    """They are plain C libraries, so they need neither Python's headers nor the compiler that built Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if FOR_WINDOWS else ".so")

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
        compiler = compiler or [next(filter(shutil.which, ("gcc", "clang")), "cc")]
        # GCC for Windows does not align the stack for AVX, yet moves registers to it as if it did.
        mingw = FOR_WINDOWS and "clang" not in compiler[0]
        flags = ["-Wa,-muse-unaligned-vector-move"] if mingw else [] if FOR_WINDOWS else ["-fPIC"]
        flags += ["-O3", "-std=gnu11", "-fvisibility=hidden"]
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        objects = {source: Path(self.build_temp, f"{at}.o") for at, source in enumerate(extension.sources)}
        commands = [[*compiler, *flags, "-c", source, "-o", path] for source, path in objects.items()]
        link = [*compiler, *(["-static"] if mingw else []), "-shared", *objects.values(), "-o", output]
        link += [f"-l{name}" for name in extension.libraries]
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(subprocess.check_call, commands))
            subprocess.check_call(link)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{output.name} was not built: {error}") from error


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", WHEEL_PLATFORM or super().get_tag()[2]


KERNEL = Extension(
    "devshim.quantization.devshim_cpu",
    sorted(path.as_posix() for path in Path("devshim/quantization/csrc").rglob("*.c")),
    optional=not WHEEL_PLATFORM,
)
# It puts compute shaders into DirectML's queue. Windows itself compiles their source, which is package data.
SHADER_LIBRARY = Extension(
    "devshim.backends.directml.shaders.devshim_directml",
    ["backends/directml/shaders/csrc/dispatch.c"],
    libraries=["d3d12", "d3dcompiler"],
    optional=not WHEEL_PLATFORM,
)

setup(
    ext_modules=[KERNEL, SHADER_LIBRARY] if FOR_WINDOWS else [KERNEL],
    cmdclass={"build_py": BuildWithStartUpFile, "build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
)
