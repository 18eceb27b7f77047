"""What a backend declares. Nothing here or in a declaration imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from devshim.options import Options

if TYPE_CHECKING:
    from devshim.target import Target


class Detection(NamedTuple):
    """What a backend found on this machine."""

    usable: bool
    # If usable, the device's name. If not, the reason.
    summary: str
    # If not usable, what to do about it.
    advice: str = ""
    # CUDA programs already work here, so nothing is rewritten or patched.
    native: bool = False
    # Variables to set before torch is imported. None removes one.
    environment: Mapping[str, str | None] = {}
    # JSON data for `Backend.load`, which may run in another process.
    details: Mapping[str, Any] = {}


class Backend(ABC):
    """A family of devices. A backend's module has an instance named BACKEND."""

    name: str
    # The usable backend with the lowest rank is chosen.
    rank: int

    @abstractmethod
    def detect(self, options: Options) -> Detection:
        """Say whether this backend would really work here."""

    @abstractmethod
    def load(self, details: Mapping[str, Any]) -> Target:
        """Import the implementation. Called once torch is imported."""
