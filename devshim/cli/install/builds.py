"""Makes the packages that pip builds from source use the installed torch. `build_site` is the other half."""

from __future__ import annotations

import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from devshim.cli.install.plan import Plan
from devshim.cli.install.policy import Policy
from devshim.core.logging import log
from devshim.core.origin import SITE_FOLDER
from devshim.core.patcher import Patcher
from devshim.custom_kernels.cuda import toolchain
from devshim.custom_kernels.cuda.setup_script import SetupScript

_BUILD_SITE = os.path.join(os.path.dirname(__file__), "build_site")
_IMPORTS_PKG_RESOURCES = re.compile(rb"(?m)^(import|from) pkg_resources\b")
_OLD_SETUPTOOLS = "setuptools<81"


def adapt(plan: Plan, reports: str, patcher: Patcher) -> None:
    """`reports` is a file in which the builds say what they could not do."""
    from pip._internal.build_env import BuildEnvironment
    from pip._internal.cache import WheelCache

    _add_build_requirements(plan, patcher)
    if plan.policy.torch is None:
        return
    for kind in (BuildEnvironment, *BuildEnvironment.__subclasses__()):
        if "install_requirements" in vars(kind):
            _edit_build_requirements(kind, plan.policy, patcher)
    # A wheel that is built for this torch, or without its CUDA part, must not be served to another environment.
    patcher.set(WheelCache, "get_path_for_link", WheelCache.get_ephem_path_for_link)
    _start_children_with_site(plan, reports, patcher)


def read_reports(reports: str) -> list[tuple[str, str]]:
    """Each event once, with its extension, package or error."""
    lines = Path(reports).read_text(encoding="utf-8").splitlines() if os.path.exists(reports) else []
    return [(event, name) for event, name in map(json.loads, dict.fromkeys(lines))]


def remarks(plan: Plan, events: list[tuple[str, str]], has_failed: bool) -> Iterator[str]:
    for event, name in events:
        if event == "skipped":
            yield (
                f"the extension {name} is left out: it is CUDA C++, which cannot be built for {plan.device}; "
                "the program runs only if it can do without it"
            )
        elif event == "failed":
            yield from name.splitlines()
        elif has_failed:
            yield f"error: {name} insists on CUDA, so it cannot be built for {plan.device}; install the rest without it"


def _add_build_requirements(plan: Plan, patcher: Patcher) -> None:
    from pip._internal.req.req_install import InstallRequirement

    original = InstallRequirement.load_pyproject_toml

    @patcher.replace(InstallRequirement, "load_pyproject_toml")
    def load_pyproject_toml(package: Any) -> None:
        setup = Path(package.setup_py_path)
        needs_thrust = plan.prefers_cpu_code and plan.session and SetupScript(setup.parent).needs_thrust()
        if needs_thrust:
            package.use_pep517 = True  # An older pip would run setup.py with no environment to install it in.
        original(package)
        if not (package.pyproject_requires and setup.is_file()):
            return
        if needs_thrust:
            log(f"{package.name or setup.parent.name} is built with {toolchain.THRUST}: it includes Thrust")
            package.pyproject_requires = [*package.pyproject_requires, toolchain.THRUST]
        # Projects pin releases whose setup.py imports it, and pip builds with the newest setuptools, which lacks it.
        if _IMPORTS_PKG_RESOURCES.search(setup.read_bytes()):
            log(f"{package.name or setup.parent.name} is built with {_OLD_SETUPTOOLS}: it imports pkg_resources")
            package.pyproject_requires = [*package.pyproject_requires, _OLD_SETUPTOOLS]


def _edit_build_requirements(kind: Any, policy: Policy, patcher: Patcher) -> None:
    """Or pip would download a second torch for the build, and the result would not load beside the first."""
    original = vars(kind)["install_requirements"]

    @patcher.replace(kind, "install_requirements")
    def install_requirements(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        asked = call.arguments["requirements"]
        call.arguments["requirements"] = [
            each for each in asked if each == toolchain.THRUST or policy.serves_a_build(Requirement(each).name)
        ]
        return original(*call.args, **call.kwargs)


def _start_children_with_site(plan: Plan, reports: str, patcher: Patcher) -> None:
    """pip sets PYTHONPATH anew for each isolated build, so ours is added as the process starts."""
    start: Any = subprocess.Popen.__init__

    @patcher.replace(subprocess.Popen, "__init__")
    def start_with_site(*args: Any, env: Any = None, **kwargs: Any) -> None:
        folders, variables, session = [_BUILD_SITE], {}, plan.session
        if plan.prefers_cpu_code and not (kwargs.get("cwd") and SetupScript(kwargs["cwd"]).has_only_cuda_code()):
            session = None
        if session is not None:
            # Without PATH, since a build that found nvidia-smi there would take it for a sign of CUDA.
            variables = {name: value for name, value in session.environment().items() if name != "PATH"}
            del variables["PYTHONPATH"]
            folders.append(SITE_FOLDER)
        variables["DEVSHIM_BUILD"] = json.dumps({"path": sys.path, "reports": reports, "skips_cuda": session is None})
        merged = {**(os.environ if env is None else env), **variables}
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, merged.get("PYTHONPATH")]))
        start(*args, env={name: value for name, value in merged.items() if value is not None}, **kwargs)
