"""Compiles and links one extension. Objects and libraries are cached by what went into them."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from devshim.core import cache
from devshim.core.logging import log
from devshim.core.state import state
from devshim.errors import NeedsCudaError
from devshim.hardware import processor

from . import llvm_ir, mirror, spellings, toolchain
from .translate import Translator
from .vectors import listing

_TORCH = Path(torch.__file__).parent
_TORCHS_HEADERS = mirror.PartlyRead(_TORCH / "include")
_TORCHS_HEADERS.names = spellings.TORCHS_OWN
_RUNTIME = toolchain.HOME / "runtime"
_LARGEST_KEPT_OBJECT = 32 << 20
_EMBEDDING = """
    .section .rodata
    .globl devshim_lockstep_start, devshim_lockstep_end
    .hidden devshim_lockstep_start, devshim_lockstep_end
devshim_lockstep_start: .incbin "lockstep.so"
devshim_lockstep_end:
    .section .note.GNU-stack, "", %progbits
"""


class BuildError(NeedsCudaError):
    """The compiler's own messages are in it, with the user's files and lines."""


class _Job(NamedTuple):
    source: str
    flags: Sequence[str]
    is_lockstep: bool
    # The texts that it reads.
    inputs: Sequence[str]


class Build:
    def __init__(
        self,
        name: str,
        sources: Iterable[str] | Mapping[str, str],
        host_options: Iterable[str] = (),
        cuda_options: Iterable[str] = (),
        link_options: Iterable[str] = (),
    ) -> None:
        """Reads the sources, which may be gone when they are compiled. A mapping gives texts in place of files."""
        self.name, self._link_options = name, toolchain.link_options(link_options)
        self._options = {False: _own_options(host_options), True: _own_options(cuda_options)}
        both = [*self._options[False], *self._options[True]]
        self._folders = list(dict.fromkeys(value for option, value in both if option == "-I"))
        forced = [value for option, value in both if option == "-include" and os.path.isfile(value)]
        paths = [os.path.abspath(path) for path in sources if not path.endswith((".h", ".cuh", ".hpp"))]
        given = sources if isinstance(sources, Mapping) else {}
        self._read = {path: mirror.read_all([path, *forced], self._folders, given) for path in paths}
        self.texts = {path: text for texts in self._read.values() for path, text in texts.items()}

    def library(self) -> str:
        """The path of the shared library, which is built unless the cache has it."""
        self._compiler = toolchain.compiler(tuple(toolchain.command()))
        kept = Path(cache.folder(), "devshim-kernels", "cuda")
        key = self.name, self._read, self._options, self._link_options, cache.source_stamp(str(toolchain.HOME))
        target = kept / f"{_identifier(self.name)[:80]}-{self._digest(key)}.so"
        if target.exists():
            return str(target)
        try:
            kept.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Other ranks wait for the first one's build.
            with open(f"{target}.lock", "w") as lock, tempfile.TemporaryDirectory(dir=kept) as work:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():
                    self._build(Path(work), kept).replace(target)
        except OSError as error:
            raise BuildError(f"the extension {self.name} could not be built in {kept} ({error})") from error
        return str(target)

    def _build(self, work: Path, kept: Path) -> Path:
        started = time.monotonic()
        self._say(f"building the CUDA extension {self.name} for the CPU, once")
        translated = self._write_mirror(work)
        jobs = self._jobs(translated)
        objects: dict[int, Path] = {}
        # Each compiler takes up to 2 GiB.
        pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or min(len(processor.usable_cores()), 8)))
        try:
            futures = {pool.submit(self._compile, job, work, kept): at for at, job in enumerate(jobs)}
            for future in as_completed(futures):
                objects[futures[future]] = future.result()
                if time.monotonic() - started > 10:
                    self._say(f"{self.name}: compiled {len(objects)} of {len(jobs)}")
        finally:
            pool.shutdown(cancel_futures=True)
        # The runtime is last among the jobs. It is linked first, so that its own copies of templates are kept.
        fast, lockstep = (
            [objects[at] for at in reversed(range(len(jobs))) if jobs[at].is_lockstep == wanted]
            for wanted in (False, True)
        )
        self._link(fast, lockstep, work)
        for path in objects.values():
            if path.stat().st_size > _LARGEST_KEPT_OBJECT:
                path.unlink()
        self._say(f"{self.name}: built in {time.monotonic() - started:.0f} s")
        return work / "fast.so"

    def _write_mirror(self, work: Path) -> dict[str, str]:
        translator = Translator(self.texts, self._folders)
        translated = {path: translator.translate(path) for path in self.texts}
        for path, text in translated.items():
            # Errors then name the user's own file and line.
            mirror.write(mirror.path_in(str(work), path), f"#line 1 {mirror.quoted(path)}\n{text}\n".encode("latin-1"))
        for folder in self._folders:  # For a path with ".." in it.
            os.makedirs(mirror.path_in(str(work), folder), exist_ok=True)
        return translated

    def _jobs(self, translated: dict[str, str]) -> list[_Job]:
        jobs = []
        for path, texts in self._read.items():
            inputs, is_cuda = [translated[each] for each in texts], path.endswith(".cu")
            has_prelude = is_cuda or any("DEVSHIM_LIBRARY" in text for text in inputs)
            if has_prelude or any("<devshim/" in text for text in inputs):
                inputs += _own_files("include/*/*")
            flags = [
                self._compiler.for_processor,
                f"-DTORCH_EXTENSION_NAME={_identifier(self.name)}",
                "-iquote",
                os.path.dirname(path),
            ]
            flags += [f'-DDEVSHIM_UNIT="{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"']
            flags += ["-include", "devshim/cuda.h" if is_cuda else "devshim/kernel.h"] * has_prelude
            uses_policy = toolchain.thrust_folders() and any(re.search(r"thrust::device\b", text) for text in inputs)
            # With CUDA, every header of Thrust's declares the policies.
            flags += ["-include", "thrust/execution_policy.h"] if uses_policy else []
            flags += self._with_mirror(self._options[is_cuda])
            source = mirror.path_in(".", path)
            if is_cuda:
                flags += [f"-DDEVSHIM_{name}={value}" for name, value in spellings.NVCC_MACROS.items()]
                flags += self._compiler.device_flags
                inputs += _own_files("llvm_ir.py") + _own_files("vectors/listing.py")
                jobs.append(_Job(source, [*flags, *self._compiler.fast_flags], False, inputs))
                if any(re.search(r"__(global|device|constant)__", text) for text in texts.values()):
                    jobs.append(_Job(source, [*flags, *self._compiler.lockstep_flags], True, inputs))
            else:
                # Bindings are the slowest to compile, and gain nothing from more optimization.
                jobs.insert(
                    0, _Job(source, [*flags, "-O1" if "PYBIND11_MODULE" in texts[path] else "-O2"], False, inputs)
                )
        # With no options for the processor, it uses only the registers that its switch of fibers knows of.
        runtime = ["-O2", "-fno-omit-frame-pointer", '-DDEVSHIM_UNIT=""']
        inputs = _own_files("include/*/*") + _own_files("runtime/*")
        jobs.append(_Job(str(_RUNTIME / "fast.cpp"), runtime, False, inputs))
        jobs.append(_Job(str(_RUNTIME / "lockstep.cpp"), [*runtime, "-DDEVSHIM_LOCKSTEP"], True, inputs))
        return jobs

    def _with_mirror(self, options: Sequence[tuple[str, str]]) -> list[str]:
        flags = []
        for option, value in options:
            is_mirrored = option == "-I" or (option == "-include" and value in self.texts)
            flags += [option, mirror.path_in(".", value) if is_mirrored else value]
        # The originals come last, for a header whose name only the preprocessor can work out.
        return flags + [f"-I{value}" for option, value in options if option == "-I"]

    def _compile(self, job: _Job, work: Path, kept: Path) -> Path:
        target = kept / f"{self._digest(job)}.o"
        if not target.exists():
            self._compile_anew(job, work / target.name)
            (work / target.name).replace(target)
        return target

    def _compile_anew(self, job: _Job, target: Path) -> None:
        work, flags = target.parent, [*self._compiler.flags, *job.flags]

        def from_source(*options: str) -> None:
            command = [*flags, *_torch_flags(), "-x", "c++", job.source, *options]
            if slim := _slim_flags("".join(job.inputs)):
                with contextlib.suppress(BuildError):  # The real headers decide whether it is an error.
                    return self._run([*slim, *command], work)
            return self._run(command, work)

        is_cuda = job.source.endswith(".cu")
        if is_cuda and self._compiler.is_clang:
            between = target.with_suffix(".ll")
            from_source("-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", between.name)
            between.write_text(llvm_ir.with_a_gpus_arithmetic(between.read_text("latin-1")), "latin-1")
            self._run([*flags, "-c", between.name, "-o", target.name], work)
            between.unlink()
        elif is_cuda and self._compiler.has_vectors and not job.is_lockstep:
            dump, between = target.with_suffix(".rtl"), target.with_suffix(".s")
            from_source(f"-fdump-rtl-expand-details={dump.name}", "-S", "-o", between.name)
            listing.append_to_assembly(dump, between)
            dump.unlink(missing_ok=True)
            self._run(["-c", between.name, "-o", target.name], work)
            between.unlink()
        else:
            from_source("-c", "-o", target.name)

    def _link(self, fast: list[Path], lockstep: list[Path], work: Path) -> None:
        libraries = [f"-L{_TORCH / 'lib'}", "-Xlinker", "-rpath", "-Xlinker", str(_TORCH / "lib"), "-Wl,--as-needed"]
        libraries += [*self._link_options, "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python", "-ldl", "-pthread"]
        common = ["-shared", "-Wl,--gc-sections", "-Wl,--wrap=__assert_fail,--wrap=expf,--wrap=exp2f,--wrap=printf"]
        (work / "exports").write_text("{ global: devshim_lockstep_build; local: *; };")
        wraps = [f"-Wl,--wrap={name}" for name in ("memcpy", "memmove", "memset")]
        self._run(
            [*common, *wraps, "-s", "-Wl,--version-script=exports", *lockstep, *libraries, "-o", "lockstep.so"], work
        )
        (work / "embedding.s").write_text(_EMBEDDING)
        self._run([*common, *fast, "embedding.s", *libraries, "-o", "fast.so"], work)

    def _run(self, arguments: Sequence[str | Path], work: Path) -> None:
        command = [*self._compiler.command, *arguments]
        done = subprocess.run(
            command, cwd=work, capture_output=True, stdin=subprocess.DEVNULL, env={**os.environ, "LC_ALL": "C"}
        )
        if done.returncode:
            problem = (
                _explanation(done.stderr.decode(errors="replace"))
                or f"{command[0]} ended with status {done.returncode}"
            )
            raise BuildError(f"the CUDA extension {self.name} cannot be built for the CPU: {problem}")

    def _digest(self, *parts: object) -> str:
        whole = parts, self._compiler.identity, _torch_flags(), torch.__version__
        return hashlib.sha256(ascii(whole).encode()).hexdigest()[:24]

    @staticmethod
    def _say(message: str) -> None:
        if not state.options.quiet:
            log(message)


def _own_options(given: Iterable[str]) -> list[tuple[str, str]]:
    """The folders of Python, the system and a CUDA toolkit must not be translated, nor most of torch's."""
    kept = []
    for option, value in toolchain.split_options(given):
        if option == "-I" or (option == "-include" and os.path.isfile(value)):
            value = os.path.abspath(value)
        is_system = value in ("/usr/include", "/usr/local/include", sysconfig.get_path("include"))
        if option != "-I" or not (
            is_system or Path(value).is_relative_to(_TORCH) or Path(value, "cuda_runtime.h").exists()
        ):
            kept.append((option, value))
    return [*kept, ("-I", _TORCHS_HEADERS)]


@functools.cache
def _own_files(pattern: str) -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(toolchain.HOME.glob(pattern))]


def _slim_flags(text: str) -> list[str]:
    if not re.search(r"torch/(?:extension|torch|all)\.h", text) or re.search(r"torch::(?:nn|autograd|jit)\b", text):
        return []
    uses_pybind = re.search(r"(?i)pybind|\bpy::|Python\.h", text)
    return [f"-I{toolchain.HOME / 'slim'}", *(["-DDEVSHIM_USES_PYBIND"] if uses_pybind else [])]


def _torch_flags() -> list[str]:
    include = _TORCH / "include"
    folders = [toolchain.HOME / "include", include, include / "torch/csrc/api/include", sysconfig.get_path("include")]
    flags = [f"-I{folder}" for folder in (*folders, *toolchain.thrust_folders())]
    return [*flags, "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _explanation(output: str) -> str:
    missing = re.search(r"(?m)^(.+?:\d+):\d+: fatal error: '?([^\s':]+)'?(?:: No such file| file not found)", output)
    if missing and missing[2].startswith("thrust/"):
        return f"{missing[1]} includes Thrust; run `pip install {toolchain.THRUST}`"
    if missing and re.match(r"cu[a-zA-Z_]|nv|nccl|cuda/|texture", missing[2]):
        return f"{missing[1]} includes {missing[2]}, a part of CUDA that has no counterpart there"
    if used := re.search(rf"(?m)^(.+?:\d+):\d+: error: [^'\n]*'({spellings.LIBRARY_NAME})'", output):
        return f"{used[1]} uses {used[2]}, a part of CUDA that has no counterpart there"
    lines = output.splitlines()
    errors = [line for line in lines if re.search(r"\berror\b|required from here|undefined reference", line)]
    return "".join(f"\n  {line[:400]}" for line in (errors or lines)[:12])
