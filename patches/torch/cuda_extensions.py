"""Has `load`, `load_inline` and `setup.py` build CUDA sources for the CPU."""

from __future__ import annotations

import inspect
import json
import os
import shutil
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from devshim.core.patcher import Patcher
from devshim.custom_kernels.cuda.build import Build, BuildError
from devshim.custom_kernels.cuda.module import LazyExtension

_IS_CUDA_EXTENSION = "_devshim_is_cuda"


def install(cpp_extension: ModuleType, patcher: Patcher) -> None:
    _adapt_load(cpp_extension, patcher)
    _adapt_setup(cpp_extension, patcher)


def _adapt_load(cpp_extension: ModuleType, patcher: Patcher) -> None:
    original = cpp_extension._jit_compile

    # `load` and `load_inline` both end here, with their sources in files.
    @patcher.replace(cpp_extension, "_jit_compile")
    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        sources = [os.fspath(path) for path in given["sources"]]
        if not (given["with_cuda"] or _has_kernels(sources)):
            return original(*args, **kwargs)
        folders = [f"-I{os.fspath(folder).strip()}" for folder in given["extra_include_paths"] or ()]
        host, cuda = ([*(given[name] or ()), *folders] for name in ("extra_cflags", "extra_cuda_cflags"))
        build = Build(given["name"], sources, host, cuda, given["extra_ldflags"] or ())
        if not given["is_python_module"]:
            torch.ops.load_library(path := build.library())
            return path
        # Some programs import it by name afterwards.
        module = sys.modules[build.name] = LazyExtension(build)
        if any("TORCH_LIBRARY" in text for text in build.texts.values()):
            module.load_now()
        return module


def _adapt_setup(cpp_extension: ModuleType, patcher: Patcher) -> None:
    # torch's own fails at once if there is no toolkit.
    @patcher.replace(cpp_extension, "CUDAExtension")
    def cuda_extension(name: str, sources: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if not key.startswith("dlink")}
        extension = cpp_extension.CppExtension(name, list(map(os.fspath, sources)), *args, **kwargs)
        setattr(extension, _IS_CUDA_EXTENSION, True)
        if not hasattr(cpp_extension.BuildExtension.build_extensions, _IS_CUDA_EXTENSION):
            _adapt_builder(cpp_extension.BuildExtension, patcher)
        return extension


def _adapt_builder(builder: Any, patcher: Patcher) -> None:
    original = builder.build_extensions

    @patcher.replace(builder, "build_extensions")
    def build_extensions(self: Any) -> None:
        declared = self.extensions
        ours = [each for each in declared if hasattr(each, _IS_CUDA_EXTENSION)]
        for extension in ours:
            _build_extension(self, extension)
        self.extensions = [each for each in declared if each not in ours]
        try:
            if self.extensions:
                original(self)
        finally:
            self.extensions = declared

    setattr(builder.build_extensions, _IS_CUDA_EXTENSION, True)


def _build_extension(builder: Any, extension: Any) -> None:
    options = extension.extra_compile_args
    by_compiler = options if isinstance(options, dict) else {"cxx": options, "nvcc": options}
    shared = [f"-I{os.fspath(folder)}" for folder in (*extension.include_dirs, *(builder.include_dirs or ()))]
    shared += [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in extension.define_macros]
    shared += [f"-U{name}" for name in extension.undef_macros]
    host, cuda = ([*shared, *by_compiler.get(name, ())] for name in ("cxx", "nvcc"))
    linking = [f"-L{os.path.abspath(folder)}" for folder in extension.library_dirs]
    linking += [*map(os.path.abspath, extension.extra_objects), *(f"-l{name}" for name in extension.libraries)]
    build = Build(
        extension.name.rpartition(".")[2], extension.sources, host, cuda, [*linking, *extension.extra_link_args]
    )
    try:
        library = build.library()
    except BuildError as error:
        # `devshim install` goes on without it, and says so.
        if not (reports := json.loads(os.environ.get("DEVSHIM_BUILD", "{}")).get("reports")):
            raise
        with open(reports, "a", encoding="utf-8") as file:
            print(json.dumps(["failed", str(error)]), json.dumps(["skipped", extension.name]), sep="\n", file=file)
        extension.optional = True
        return
    os.makedirs(os.path.dirname(target := builder.get_ext_fullpath(extension.name)) or ".", exist_ok=True)
    shutil.copyfile(library, target)


def _has_kernels(sources: Iterable[str]) -> bool:
    return any(path.endswith((".cu", ".cuh")) for path in sources)
