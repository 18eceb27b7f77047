"""Builds wheels with the C libraries for Linux and for 64-bit Windows. Each serves every Python and every torch.

It runs on Linux, and needs GCC, MinGW-w64 (Debian's gcc-mingw-w64-x86-64) and `pip install build`.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
GLIBC = (2, 17)
LINUX = f"manylinux_{GLIBC[0]}_{GLIBC[1]}_{platform.machine()}"
COMPILERS = {LINUX: "gcc", "win_amd64": "x86_64-w64-mingw32-gcc"}


def check_glibc(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read("devshim/quantization/devshim_cpu.so")
    needed = max((int(major), int(minor)) for major, minor in re.findall(rb"GLIBC_(\d+)\.(\d+)", library))
    if needed > GLIBC:
        wheel.unlink()
        sys.exit(f"the kernel needs glibc {needed[0]}.{needed[1]}, which {LINUX} rules out; build on an older system")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, default=ROOT / "dist")
    folder = parser.parse_args().outdir
    if missing := [compiler for compiler in COMPILERS.values() if not shutil.which(compiler)]:
        sys.exit(f"{' and '.join(missing)} must be on the PATH; on Debian: apt install gcc gcc-mingw-w64-x86-64")
    for tag, compiler in COMPILERS.items():
        environment = {**os.environ, "CC": compiler, "DEVSHIM_WHEEL_PLATFORM": tag}
        # By way of an sdist, so that one platform's files never reach the other's wheel.
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], env=environment, check=True)
    for wheel in folder.glob(f"devshim-*-{LINUX}.whl"):
        check_glibc(wheel)


if __name__ == "__main__":
    main()
