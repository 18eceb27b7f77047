"""Turns a uv.lock into the list of what `uv sync --no-dev` would install on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker

from devshim.cli.install import torch_family

_PYPI = "https://pypi.org/simple"
_Package = dict[str, Any]


def requirements(lock: dict[str, Any], folder: Path) -> list[str]:
    packages = lock["package"]
    roots = [each for each in packages if "." in each["source"].values()]
    # A workspace need not have a project of its own.
    wanted = [{"name": name} for name in [each["name"] for each in roots] or lock["manifest"]["members"]]
    lines: dict[str, None] = {}
    seen = set()
    for dependency in wanted:
        package = _resolve(dependency, packages)
        lines |= dict.fromkeys(_lines(package, folder))
        # The torch that is kept has dependencies of its own.
        if package["name"] in torch_family.OLDEST:
            continue
        for extra in ("", *dependency.get("extra", ())):
            if (id(package), extra) not in seen:
                seen.add((id(package), extra))
                listed = package.get("optional-dependencies", {}).get(extra) if extra else package.get("dependencies")
                wanted += filter(_applies, listed or ())
    return list(lines)


def _applies(dependency: _Package) -> bool:
    return "marker" not in dependency or Marker(dependency["marker"]).evaluate({"extra": ""})


def _resolve(dependency: _Package, packages: list[_Package]) -> _Package:
    """It names a version and a source only where the lock has several."""
    keys = [key for key in ("name", "version", "source") if key in dependency]
    for package in packages:
        if all(package.get(key) == dependency[key] for key in keys):
            return package
    raise KeyError(dependency["name"])


def _lines(package: _Package, folder: Path) -> Iterator[str]:
    name, source = package["name"], package["source"]
    if "registry" in source:
        if (index := source["registry"].rstrip("/")) != _PYPI and name not in torch_family.OLDEST:
            yield f"--extra-index-url {index}" if "://" in index else f"--find-links {_uri(folder, index)}"
        yield f"{name}=={package['version']}"
    elif "git" in source:
        address = urlsplit(source["git"])
        inside = "".join(f"#subdirectory={each}" for each in parse_qs(address.query).get("subdirectory", ()))
        yield f"{name} @ git+{address._replace(query='', fragment='').geturl()}@{address.fragment}{inside}"
    elif "url" in source:
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        yield f"{name} @ {source['url']}{inside}"
    elif "editable" in source:
        yield f"-e {_uri(folder, source['editable'])}"
    elif "virtual" not in source:
        yield f"{name} @ {_uri(folder, source.get('path') or source['directory'])}"


def _uri(folder: Path, path: str) -> str:
    return (folder / path).resolve().as_uri()
