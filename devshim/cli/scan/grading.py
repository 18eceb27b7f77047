"""Grades what only the whole project shows: whether each thing that needs CUDA is ever reached."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from devshim.cli.scan import cuda_only, extensions, requirements
from devshim.cli.scan.findings import Finding, Place, graded
from devshim.cli.scan.gates import AVOIDED, CERTAIN, CHOSEN, POSSIBLE, Gate
from devshim.cli.scan.reachability import Names, Reachability, Unit
from devshim.cli.scan.rulebook import Rulebook
from devshim.cli.scan.source import Module, Need, Use
from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule
from devshim.custom_kernels.cuda import toolchain

_UNUSED = Gate(AVOIDED, "nothing here calls it")
_SEVERITY = {WORKS: 0, CHANGES: 1, BLOCKS: 2}


class Grading:
    def __init__(
        self, modules: Sequence[Module], folder: str, book: Rulebook, script: str | None, builders: Sequence[Module]
    ) -> None:
        """`script` is the one file that is run, if there is one. Of `builders`, only their extensions count."""
        self._modules, self._folder, self._book = modules, folder, book
        self._builds_cuda = toolchain.serves(book.backend)
        self._names = Names(modules, os.path.basename(folder))
        self._kernels = {(module.file, path): need for module in modules for path, need in module.kernels.items()}
        self._extensions = {name: need for module in (*builders, *modules) for name, need in module.extensions if name}
        turned_on = {name for module in modules for name in module.turned_on}
        off = {name for module in modules for name in module.off_by_default} - turned_on
        self._flags = {name: f"`{name}`, which is off by default" for name in off}
        self._flags |= {name: flag for module in modules for name, flag in module.flags.items()}
        self._is_own = functools.cache(self._is_own_module)
        self._kernel_for = functools.cache(self._first_kernel)
        # Each need, with the kernel or extension that it is a use of.
        self._needs = [found for module in modules for found in self._needs_of(module)]
        failing = [(need.finding.place.file, need.context) for need, _ in self._needs if need.finding.grade == BLOCKS]
        self._reachability = Reachability(modules, self._names, failing, script, self._flags)

    def findings(self, cuda_files: Sequence[Place]) -> list[Finding]:
        found = [finding for module in self._modules for finding in module.findings]
        uses: dict[Need | None, list[Gate]] = defaultdict(list)
        for need, origin in self._needs:
            uses[origin].append(gate := self._gate(need))
            found.append(self._behind(need.finding, gate))
        builders = []
        for kernel in self._kernels.values():
            found.append(self._behind(kernel.finding, max(uses[kernel], default=_UNUSED)))
            if not kernel.is_jit:
                builders.append(found[-1])
        for _, build in (pair for module in self._modules for pair in module.extensions):
            builders.append(self._build(build, uses[build]))
            found.append(builders[-1])
        return found + list(self._sources(cuda_files, builders))

    def _gate(self, need: Need) -> Gate:
        gate = self._reachability.at(need.finding.place.file, need.context)
        if need.is_optional and gate.level == POSSIBLE:
            return Gate(AVOIDED, "the program treats it as optional; this line would fail if it were reached")
        return gate

    def _build(self, build: Need, uses: list[Gate]) -> Finding:
        """pip runs setup.py without devshim, so any test of CUDA around the extension leaves it out."""
        unseen = Gate(AVOIDED, "it is built only on a condition") if build.context.gates else Gate(CERTAIN)
        finding = self._behind(build.finding, max(uses, default=unseen))
        # Where the project installs as one package, its install would fail.
        if finding.grade != build.finding.grade and "/" not in finding.place.file and not build.context.gates:
            return finding._replace(fix=requirements.INSTALL)
        return finding

    def _needs_of(self, module: Module) -> Iterator[tuple[Need, Need | None]]:
        yield from ((need, None) for need in module.needs)
        for use in module.uses:
            origin = self._origin(module, use)
            if origin is not None:
                finding = origin.finding._replace(place=use.place)
                if isinstance(use.target, str) and not origin.is_jit:
                    finding = finding._replace(subject=use.target.lstrip("."))
                yield Need(finding, use.context, use.is_optional or origin.is_optional), origin
            elif isinstance(use.target, str) and (rule := self._rule(module, use, use.target)):
                yield Need(graded(use.place, use.target.lstrip("."), rule), use.context, use.is_optional), None

    def _origin(self, module: Module, use: Use) -> Need | None:
        if not isinstance(use.target, str):
            return self._kernels.get((module.file, use.target))
        if self._extensions:
            parts = use.target.lstrip(".").split(".")
            for name, build in self._extensions.items():
                wanted = name.split(".")
                # A relative import lacks the package's name.
                if parts[: len(wanted)] == wanted or (use.target.startswith(".") and wanted[-1] in parts):
                    return build
        keys = () if use.is_import or not self._kernels else self._names.keys(use)
        return next(filter(None, map(self._kernel_for, keys)), None)

    def _first_kernel(self, key: tuple[str, ...]) -> Need | None:
        units: list[Unit] = self._names.units[key]
        return self._kernels[units[0]] if all(unit in self._kernels for unit in units) else None

    def _rule(self, module: Module, use: Use, name: str) -> Rule | None:
        package = name.partition(".")[0]
        rule = self._book.for_name(name) if package else None
        if rule is None:
            # `from . import deform_cuda` is an extension unless the project has such a file or function.
            last = package or name.lstrip(".").partition(".")[0]
            is_defined = (last,) in self._names.units or ("", last) in self._names.units
            is_new = cuda_only.EXTENSION_NAME.fullmatch(last) and not is_defined and (package or use.is_import)
            by_name = cuda_only.BUILDABLE if self._builds_cuda else cuda_only.EXTENSION
            rule = by_name if is_new and not last.startswith(("is_", "use_", "has_", "to_")) else None
        if rule is None or (package and self._is_own(os.path.dirname(module.file), package, module.file)):
            return None
        if use.is_import and package in cuda_only.IMPORTABLE and (rule.grade == BLOCKS or package == "torch"):
            return None
        return rule

    def _is_own_module(self, folder: str, package: str, importer: str) -> bool:
        """Whether the project has a module of that name where Python would look first."""
        in_package = os.path.exists(os.path.join(self._folder, folder, "__init__.py"))
        return any(
            os.path.isfile(os.path.join(self._folder, base, file)) and str(PurePosixPath(base, file)) != importer
            for base in ("", "src", *([] if in_package else [folder]))
            for file in (f"{package}.py", f"{package}/__init__.py")
        )

    def _sources(self, cuda_files: Sequence[Place], builders: list[Finding]) -> Iterator[Finding]:
        """A source fares as the code that builds it: the file that names it, or else the nearest folder's."""
        rule = self._book.for_name(f"{extensions.MODULE}CUDAExtension") or cuda_only.EXTENSION
        by_file, by_name, by_folder = defaultdict(list), defaultdict(list), defaultdict(list)
        for builder in builders:
            by_file[builder.place.file].append(builder)
        for module in self._modules:
            for name, place, context in module.cuda_sources:
                own = self._behind(graded(place, name, rule), self._reachability.at(module.file, context))
                earlier = [each for each in by_file[module.file] if each.place <= place]
                by_name[name].append(max(earlier, default=next(iter(by_file[module.file]), own)))
                by_folder[PurePosixPath(module.file).parent].append(by_name[name][-1])
        for builder in builders:
            by_folder[PurePosixPath(builder.place.file).parent].append(builder)
        for place in cuda_files:
            path = PurePosixPath(place.file)
            near = by_name.get(path.name) or next(filter(None, map(by_folder.get, path.parents)), [])
            worst = max(near, key=lambda each: _SEVERITY[each.grade], default=graded(place, "", rule))
            yield worst._replace(place=place, subject="CUDA source")
            if self._builds_cuda:
                for line, name, limit in extensions.unsupported_in(Path(self._folder, path)):
                    yield graded(place._replace(line=line), name, limit)

    def _behind(self, finding: Finding, gate: Gate) -> Finding:
        """A blocker is none if devshim or the user can go round it."""
        is_supplied = finding.grade != BLOCKS and finding.subject.partition(".")[0] in self._book.portable
        if is_supplied and gate.level == AVOIDED:
            return finding._replace(text=f"is not needed, as {gate.reason}")
        if finding.grade != BLOCKS or gate.level > CHOSEN:
            return finding
        flag = next(filter(None, map(self._flags.get, gate.options)), None)
        if gate.level == AVOIDED or flag:
            reason = f"is reached only with {flag}" if flag else gate.reason
            return finding._replace(grade=CHANGES, text=f"{finding.text}, but {reason}", fix="")
        text = f"{finding.text}, but is reached only if `{gate.reason}` is {gate.side}"
        return finding._replace(
            grade=CHANGES, text=text, fix=f"set the program's options so that it is {not gate.side}"
        )
