"""All the rules that hold on one backend, from the core, the patches and the backend itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from packaging.utils import canonicalize_name

from devshim.cli.install import table
from devshim.cli.install.policy import Policy
from devshim.cli.scan import cuda_only, nvidia_in_torch
from devshim.core import plugins
from devshim.core.backend import Backend
from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule
from devshim.hardware.machine import Machine
from devshim.hooks.portable import Package
from devshim.rewrite.torch_names import PROXIED
from devshim.runtime.cuda import names as cuda_names

ANSWERS = Rule(WORKS, "refers to devshim's device")
_PRIVATE = Rule(CHANGES, "is private to torch and is left as it is, so it may fail", "do without it if it does")


class Rulebook:
    def __init__(self, backend: Backend, machine: Machine, details: Mapping[str, Any]) -> None:
        self.backend = backend
        patches = plugins.load_patches(plugins.find_modules("patches"))
        self._names: dict[str, Rule] = {}
        self._requirements: dict[str, Rule] = {}
        self._strings: dict[str, Rule] = {}
        self.keywords: dict[str, list[tuple[str, Rule]]] = defaultdict(list)
        # A later rule replaces an earlier one.
        for rule in (
            *cuda_only.RULES,
            *table.RULES,
            *_torch_rules(backend.emulates_cuda),
            *(rule for patch in patches for rule in patch.rules),
            *backend.rules(machine, details),
        ):
            if rule.when is None or rule.when(backend):
                self._add(rule._replace(when=None))  # The rules are pickled for other processes.
        # For each module that has a part that works, the rule of one such part.
        self._partly = {
            module: rule for name, rule in self._names.items() if rule.grade != BLOCKS for module in _owners(name)[1:]
        }
        # These are withheld from code that has another way, even if they are supplied to other code.
        self.portable = {
            name for patch in patches for name, each in patch.supplies.items() if isinstance(each, Package)
        }
        self.has_triton = bool(machine.packages.versions("triton(-windows)?"))
        self.packages = Policy(self._requirements, machine, backend.pinned_torch(machine))

    def _add(self, rule: Rule) -> None:
        for keyword in rule.keywords.split():
            name, _, value = keyword.partition("=")
            self.keywords[name].insert(0, (value, rule))
        if not rule.keywords:
            self._names.update(dict.fromkeys(rule.names.split(), rule))
        self._requirements.update(dict.fromkeys(map(canonicalize_name, rule.requirements.split()), rule))
        self._strings.update(dict.fromkeys(rule.strings.split(), rule))

    def for_name(self, name: str) -> Rule | None:
        if name.startswith("torch._C._cuda") and self.backend.emulates_cuda:
            return _PRIVATE
        if name.startswith("torch.cuda."):
            module, _, rest = name.removeprefix("torch.cuda.").partition(".")
            if module in cuda_names.MODULES and not rest:
                return ANSWERS
            if module in cuda_names.REPEATING_MODULES and f"torch.cuda.{rest.partition('.')[0]}" in self._names:
                name = f"torch.cuda.{rest}"
        owner = next((owner for owner in _owners(name) if owner in self._names), None)
        if owner is None:
            return None
        rule = self._names[owner]
        if rule.grade == BLOCKS and name in self._partly:
            return ANSWERS if name.startswith("torch.") else self._partly[name]
        return _PRIVATE if rule.grade == BLOCKS and owner == "torch.cuda" and "._" in name else rule

    def for_string(self, text: str) -> Rule | None:
        """Also for a value in a list of devices, as in "cpu:gloo,cuda:nccl"."""
        listed = text.partition("cuda:")[2].partition(",")[0] if " " not in text else ""
        return self._strings.get(text) or self._strings.get(listed)

    def for_method(self, name: str) -> Rule | None:
        return self._names.get(f".{name}")

    def for_keyword(self, function: str, keyword: str, value: str | None) -> Rule | None:
        for wanted, rule in self.keywords.get(keyword, ()):
            matches = value == wanted if wanted else value not in ("False", "None")
            if matches and (not rule.names or not set(rule.names.split()).isdisjoint(_owners(function))):
                return rule
        return None


def _owners(name: str) -> list[str]:
    """a.b.c, a.b and a."""
    found = [name]
    while name := name.rpartition(".")[0]:
        found.append(name)
    return found


def _torch_rules(emulated: bool) -> list[Rule]:
    viewed = " ".join(f"{module}.{name}" for module, names in PROXIED.items() for name in names)
    common = [
        ANSWERS._replace(names=f"{viewed} torch.cuda.amp torch.amp.GradScaler torch.autocast torch.amp.autocast"),
        *nvidia_in_torch.EVERYWHERE,
    ]
    if not emulated:
        return common
    errors = "OutOfMemoryError CudaError AcceleratorError DeferredCudaCallError".split()
    types = [f"{kind}Tensor" for kind in cuda_names.ELEMENT_TYPES]
    fix = "remove the call"
    return [
        *common,
        *nvidia_in_torch.EMULATED,
        Rule(BLOCKS, cuda_names.NEEDS_DRIVER, fix, names="torch.cuda"),
        *(Rule(BLOCKS, reason, fix, names=_in_cuda([name])) for name, reason in cuda_names.REFUSED.items()),
        Rule(WORKS, "has nothing to do here", names=_in_cuda([*cuda_names.NO_EFFECT, *cuda_names.EMPTY_CONTEXTS])),
        Rule(CHANGES, "gives the figures of the whole process", names=_in_cuda(cuda_names.MEMORY)),
        Rule(
            CHANGES, "a replay runs the recorded operators again, and is no faster", names=_in_cuda(cuda_names.GRAPHS)
        ),
        ANSWERS._replace(
            names=_in_cuda(
                [*cuda_names.DEVICES, *cuda_names.RANDOM, *cuda_names.STREAMS, *cuda_names.UNCHANGED, *errors, *types]
            )
        ),
    ]


def _in_cuda(names: Iterable[str]) -> str:
    return " ".join(f"torch.cuda.{name}" for name in names)
