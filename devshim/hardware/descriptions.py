"""A machine as a folder: what `report --save` writes and `--root` reads. docs/report.md gives the format."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from devshim.errors import UsageError
from devshim.hardware.machine import GPU_VARIABLES, Machine

FORMAT = 1
_MANIFEST = "devshim.json"
_PACKAGES = "site-packages"
_SERIAL = re.compile(r"^(unique_id|hive_id) ([1-9]\d*)", re.MULTILINE)


def open_machine(root: str | None, site_packages: str | None, matrix_file: str | None) -> Machine:
    for flag, folder in (("--root", root), ("--site-packages", site_packages)):
        if folder is not None and not os.path.isdir(folder):
            raise UsageError(f"{flag} is {folder!r}, which is not a folder; check its path")
    if root is None or not os.path.exists(os.path.join(root, _MANIFEST)):
        return Machine(root, site_packages, matrix_file)
    manifest = _read_manifest(Path(root, _MANIFEST))
    machine = Machine(root, site_packages or os.path.join(root, _PACKAGES), matrix_file)
    machine.environment = manifest.get("environment", machine.environment)
    machine.answers = manifest.get("answers", {})
    if site_packages is not None:
        # Whether an operation worked holds only for the torch that ran it.
        machine.answers = {name: answer for name, answer in machine.answers.items() if not name.startswith("probe")}
    return machine


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        if version == FORMAT:
            _check(manifest)
            return dict(manifest)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error}); save the machine again") from error
    raise UsageError(f"{path} has format {version!r}, and this devshim reads {FORMAT}; upgrade devshim")


def _check(manifest: dict[str, Any]) -> None:
    adapters = manifest.get("answers", {}).get("adapters") or []
    texts = [*manifest.get("environment", {}).values(), *(adapter["name"] for adapter in adapters)]
    numbers = [adapter[key] for adapter in adapters for key in ("vendor", "device")]
    if not all(isinstance(text, str) for text in texts) or not all(isinstance(number, int) for number in numbers):
        raise TypeError("variables and names must be text, and ids must be numbers")


def check_destination(folder: str) -> None:
    if os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise UsageError(f"--save is {folder!r}, which is not empty; name a new folder")


def save(machine: Machine, folder: str, report: dict[str, Any]) -> None:
    """Write each file that detection has read, without serial numbers."""
    from devshim.hardware.privacy import scrubbed

    serials: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        number = serials.setdefault(f"{int(match[2]):016x}", f"{len(serials) + 1:016x}")
        return f"{match[1]} {int(number, 16)}"

    def renamed(match: re.Match[str]) -> str:
        return "GPU-" + next((new for old, new in serials.items() if old.startswith(match[1].lower())), "ffff")

    files = {name: text and _SERIAL.sub(stand_in, text) for name, text in machine.files.seen.items()}
    files |= {_PACKAGES: None} | {f"{_PACKAGES}/{name}": text for name, text in machine.packages.files.seen.items()}
    # Lists of devices keep their meaning. Only other variables can hold a path.
    environment = {
        name: re.sub(r"GPU-([\w-]+)", renamed, value) if name.endswith("_DEVICES") else scrubbed(value)
        for name, value in machine.environment.items()
        if name.startswith(GPU_VARIABLES)
    }
    manifest = {"format": FORMAT, "environment": environment, "answers": scrubbed(machine.answers)}
    files |= {_MANIFEST: json.dumps(manifest, indent=1), "report.json": json.dumps(scrubbed(report), indent=1)}
    try:
        for name, text in files.items():
            path = Path(folder, name)
            (path if text is None else path.parent).mkdir(parents=True, exist_ok=True)
            if text is not None:
                path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot save to {folder!r}: {error.strerror}; name another folder") from error
