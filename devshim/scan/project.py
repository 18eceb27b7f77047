"""Scans a file or a folder."""

from __future__ import annotations

import importlib.util
import os
from typing import NamedTuple

from devshim.rules import BLOCKS, CHANGES, WORKS
from devshim.scan import files, notebooks, requirements, shell, source
from devshim.scan.findings import Finding, Place, Skipped, UnreadableError
from devshim.scan.grading import Grading
from devshim.scan.rulebook import Rulebook

UNKNOWN = "unknown"


class Scan(NamedTuple):
    files: int
    findings: list[Finding]
    skipped: list[Skipped]

    @property
    def verdict(self) -> str:
        grades = {finding.grade for finding in self.findings}
        return next((grade for grade in (BLOCKS, CHANGES) if grade in grades), WORKS if self.files else UNKNOWN)


def scan_path(path: str, book: Rulebook) -> Scan:
    modules: list[source.Module] = []
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    cuda_files, count = [], 0
    for file in files.find(path):
        if isinstance(file, Skipped):
            skipped.append(file)
            continue
        try:
            if file.kind == files.CUDA:
                cuda_files.append(Place(file.name, 0, 1))
            else:
                _read(file, book, modules, findings, skipped)
            count += 1
        except UnreadableError as error:
            skipped.append(Skipped(Place(file.name, 0, error.line), str(error)))
        except OSError as error:
            skipped.append(Skipped(Place(file.name), str(error.strerror)))
        except RecursionError:
            skipped.append(Skipped(Place(file.name), "it nests too deeply"))
    folder = os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))
    findings += Grading(modules, folder, book).findings(cuda_files)
    return Scan(count, sorted(set(findings)), sorted(skipped))


def _read(
    file: files.File, book: Rulebook, modules: list[source.Module], findings: list[Finding], skipped: list[Skipped]
) -> None:
    data = file.read()
    if file.kind == files.PYTHON:
        root = source.parse(_python_text(data))
        modules.append(source.read(file.name, root, lambda line: Place(file.name, 0, line), book))
    elif file.kind == files.NOTEBOOK:
        module, bad_cells = notebooks.read(file.name, files.decode(data), book)
        modules.append(module)
        skipped += bad_cells
    elif file.kind == files.SHELL:
        for line, command in shell.commands(files.decode(data)):
            findings += shell.grade(Place(file.name, 0, line), command, book)
    else:
        findings += requirements.read(file, files.decode(data), book)


def _python_text(data: bytes) -> str:
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, ValueError, LookupError):
        return files.decode(data)  # It does not declare its encoding, but its code can still be read.
