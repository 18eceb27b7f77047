"""Lists of packages in all their formats, and what must change in them."""

from __future__ import annotations

import ast
import configparser
import contextlib
import os
import posixpath
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement

from devshim.cli.install import table
from devshim.cli.install.policy import Change, name_in_address
from devshim.cli.scan import extensions, files
from devshim.cli.scan.findings import Finding, Place, UnreadableError
from devshim.cli.scan.rulebook import Rulebook
from devshim.core.rules import CHANGES, LEAVE_OUT
from devshim.core.text import decode
from devshim.rewrite.tree import Tree

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The start of a fix that `with_commands` completes.
INSTALL = "install with"
_NAME = re.compile(r"(?:[\w-]+::)?([A-Za-z0-9][\w.-]*)", re.ASCII)
_INCLUDE = re.compile(r"(?m)^[ \t]*(?:-[rc]|--requirement|--constraint)[ \t=]*([^\s\0]+)")
_BUILD = Change("asks for a build for CUDA", "use a build without CUDA")
_TOML_TABLES = re.compile(r"dependenc|^requires$|packages$|^index$|^source$|index-url$")
# A line's number, and one requirement.
_Entries = Iterator[tuple[int, str]]


def read(file: files.File, text: str, book: Rulebook) -> list[Finding]:
    reader = {files.REQUIREMENTS: _lines, files.TOML: _toml, files.SETUP_CFG: _setup_cfg, files.CONDA: _conda}
    fix = None if file.kind == files.CONDA or file.name.lower().endswith("pipfile") else INSTALL
    entries = reader[file.kind](text)
    return [found for line, entry in entries for found in grade(Place(file.name, 0, line), entry, book, fix)]


def with_commands(findings: list[Finding], folder: str) -> list[Finding]:
    """Completes each fix that is `INSTALL` with the command for its file, as typed in the current folder."""
    commands = {}
    for name in {each.place.file for each in findings if each.fix == INSTALL}:
        path = Path(folder, name)
        commands[name] = _command_for(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return [
        each._replace(fix=f"{INSTALL} `{commands[each.place.file]}`") if each.fix == INSTALL else each
        for each in findings
    ]


def _command_for(path: Path) -> str:
    # A project that names no way to build it is only run from its folder.
    is_buildable = path.name == "pyproject.toml" and "[build-system]" in decode(path.read_bytes())
    arguments = ["-e", str(path.parent)] if is_buildable or path.suffix in (".py", ".cfg") else ["-r", str(path)]
    if path.name == "pyproject.toml" and path.with_name("uv.lock").is_file():
        arguments = ["-r", str(path.with_name("uv.lock"))]
    quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return f"devshim install {quote(arguments)}"


def included(found: Sequence[files.File]) -> list[files.File]:
    """The lists that these take in with `-r` or `-c`, under names that do not give them away."""
    lists = [file for file in found if file.kind == files.REQUIREMENTS]
    known, seen = len(lists), {os.path.realpath(file.path) for file in lists}
    for file in lists:
        with contextlib.suppress(OSError, UnreadableError):  # Said when the file is read for its packages.
            for other in _INCLUDE.findall(decode(file.read())):
                path = os.path.realpath(os.path.join(os.path.dirname(file.path), other))
                if path not in seen and "://" not in other:
                    seen.add(path)
                    name = posixpath.normpath(posixpath.join(posixpath.dirname(file.name), other))
                    lists.append(files.File(path, name, files.REQUIREMENTS))
    return lists[known:]


def grade(place: Place, entry: str, book: Rulebook, fix: str | None = INSTALL) -> list[Finding]:
    """`fix` is how to have `devshim install` make the change, or None if the user must."""
    entry = re.sub(r"(^|\s)#.*|\s--hash.*|\\$", "", entry).strip()
    requirement = _parse(entry)
    if requirement is not None and requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        return []
    change = book.packages.change(requirement) if requirement else None
    if change is not None and not change.alternatives and change.fix != LEAVE_OUT:
        fix = None  # To leave it out is only half of what is needed.
    if change is None and re.search(r"[/=]", entry) and table.CUDA_BUILD.search(entry):
        # An index is dropped for the user. A wheel that is named by its address has no known replacement.
        change, fix = _BUILD, None if ".whl" in entry else fix
    if change is None or not change.reason:
        return []
    return [
        Finding(place, entry if len(entry) <= 70 else f"{entry[:67]}...", CHANGES, change.reason, fix or change.fix)
    ]


def _parse(entry: str) -> Requirement | None:
    """None for an option."""
    # conda writes pytorch=1.7.1=build for torch==1.7.1.*
    entry = re.sub(r"^(?:[\w-]+::)?([\w.-]+) ?= ?(\d+(\.\d+)*).*", r"\1==\2.*", entry)
    entry = re.sub(r"^pytorch(?![\w-])", "torch", entry)
    with contextlib.suppress(ValueError, KeyError):
        requirement = Requirement(entry)
        if requirement.marker:
            requirement.marker.evaluate({"extra": ""})
        return requirement
    is_address = "/" in entry and not entry.startswith(("-f", "-i", "-r", "-c", "--"))
    match = _NAME.match(name_in_address(entry) if is_address else entry)
    return Requirement(match[1].rstrip("._-")) if match else None


def _lines(text: str) -> _Entries:
    return enumerate(text.split("\n"), 1)


def _toml(text: str) -> _Entries:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UnreadableError(f"it is not TOML: {error}") from error
    return _located(text, list(_toml_entries(document, "", False)))


def _toml_entries(value: Any, key: str, listed: bool) -> Iterator[tuple[str, str]]:
    """Each entry, after the text by which its line can be found."""
    if isinstance(value, dict):
        for name, inner in value.items():
            version = inner.get("version", "*") if isinstance(inner, dict) else inner
            if key.endswith(("dependencies", "packages")) and isinstance(version, str):  # Poetry and Pipenv.
                yield name, name + ("==" if version[:1].isdigit() else "") + version.lstrip("*").replace("^", ">=")
            else:
                yield from _toml_entries(inner, name, listed or bool(_TOML_TABLES.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from _toml_entries(inner, key, listed)
    elif listed and isinstance(value, str) and key != "name":
        yield value.partition(";")[0], f"--index-url {value}" if key.endswith("url") else value


def _setup_cfg(text: str) -> _Entries:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise UnreadableError(f"it is not a setup.cfg: {error.message.splitlines()[0]}") from error
    lists = [value for section in parser.values() for key, value in section.items() if "require" in section.name + key]
    return _located(text, [(entry, entry) for value in lists for entry in value.split("\n") if entry])


def _located(text: str, entries: list[tuple[str, str]]) -> _Entries:
    """The parsers keep no positions, but they keep the order."""
    text, start = re.sub(r"(?m)^[ \t]*#.*", "", text), 0
    for clue, entry in entries:
        pattern = re.compile(rf"""(?m)(?:^\s*|["']|= ?)({re.escape(clue)})(?![\w-])""")
        match = pattern.search(text, start) or pattern.search(text)
        start = match.start(1) if match else start
        yield text.count("\n", 0, start) + 1, entry


def _conda(text: str) -> _Entries:
    try:
        documents = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "it has control characters"
        raise UnreadableError(f"it is not YAML: {problem}", mark.line + 1 if mark else 0) from error
    for document in documents:
        yield from _conda_entries(document, "dependencies")


def _conda_entries(node: yaml.Node, key: str) -> _Entries:
    for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
        for item in value.value if name.value == key and isinstance(value, yaml.SequenceNode) else ():
            if isinstance(item, yaml.ScalarNode):
                yield item.start_mark.line + 1, item.value
            elif key != "pip":
                yield from _conda_entries(item, "pip")


def of_setup(tree: Tree, call: ast.Call) -> _Entries:
    for keyword in call.keywords:
        if keyword.arg in ("install_requires", "extras_require", "setup_requires"):
            for node in extensions.spelled_out(tree, keyword.value):
                is_key = node in getattr(tree.parent.get(node), "keys", ())
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and not is_key:
                    yield node.lineno, node.value
