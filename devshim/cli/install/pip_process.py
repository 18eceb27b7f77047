"""Runs pip in this process, and edits each requirement on its way into pip's resolver.

pip has no option that overrides a dependency's pin, so this wraps a few of its internal functions. pip still reads
the files and options, resolves, downloads and installs.
"""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from devshim.cli.install import builds, left_out, lists, table, torch_family
from devshim.cli.install.plan import Plan
from devshim.cli.install.policy import Change, best_match, name_in_address
from devshim.core.logging import log
from devshim.core.patcher import Patcher
from devshim.core.rules import LEAVE_OUT
from devshim.errors import UsageError


def main(plan_file: str, *arguments: str) -> int:
    import pip
    from pip._internal.cli import cmdoptions
    from pip._internal.cli.main import main as run_pip

    with open(plan_file, "rb") as file:
        plan: Plan = pickle.load(file)
    # Ubuntu 22.04 has a pip from before that option.
    only_resolves = "--dry-run" in arguments and Version(pip.__version__) < Version("22.2")
    arguments = tuple(each for each in arguments if each != "--dry-run" or not only_resolves)
    editor, patcher, reports = _Editor(plan, only_resolves), Patcher(), f"{plan_file}.builds"
    try:
        editor.attach(patcher)
        builds.adapt(plan, reports, patcher)
    except (ImportError, AttributeError) as error:
        log(f"error: devshim cannot steer pip {pip.__version__} ({error}); upgrade devshim, or pip if it is old")
        return 2
    # pip's `python` setting would start another pip, in which nothing is edited.
    status = run_pip(["--python=", "install", *arguments] if hasattr(cmdoptions, "python") else ["install", *arguments])
    events = builds.read_reports(reports)
    log(*builds.remarks(plan, events, has_failed=status != 0))
    left_out.record(events)
    if editor.unmet and status == 0:
        log(*(f"error: {problem}" for problem in editor.unmet))
        return 1
    return status


class _Edit(NamedTuple):
    # What pip gets, or None if the requirement is left out.
    replacement: str | None
    remark: str
    # Why the install is incomplete without it.
    problem: str = ""


class _Editor:
    def __init__(self, plan: Plan, only_resolves: bool) -> None:
        self._plan, self._policy, self._only_resolves = plan, plan.policy, only_resolves
        self._finder: Any = None
        self._reinstalls = self._adds_dependencies = False
        # The release whose dependencies pip is reading.
        self._owner: Any = None
        # The resolver tries releases that it then drops, so these are reported once it has chosen.
        self._for_dependencies: list[tuple[Any, _Edit]] = []
        self._reported: set[str] = set()
        self.unmet: list[str] = []

    def attach(self, patcher: Patcher) -> None:
        from pip._internal.commands import install
        from pip._internal.req import req_file
        from pip._internal.resolution.resolvelib import factory, provider, resolver

        read_file, get_requirements = req_file.get_file_content, install.InstallCommand.get_requirements
        resolve, check_conflicts = resolver.Resolver.resolve, vars(install)["check_install_conflicts"]
        get_dependencies = provider.PipProvider.get_dependencies
        # Before pip 23.3 it gives one requirement or None.
        gives_several = hasattr(factory.Factory, "make_requirements_from_spec")
        maker = "make_requirements_from_spec" if gives_several else "make_requirement_from_spec"
        make_dependency = getattr(factory.Factory, maker)

        @patcher.replace(req_file, "get_file_content")
        def get_file_content(url: str, *args: Any, **kwargs: Any) -> Any:
            with _as_pips_error():
                return (url, lists.read(url)) if os.path.isfile(url) else read_file(url, *args, **kwargs)

        @patcher.replace(install.InstallCommand, "get_requirements")
        def given_requirements(command: Any, args: Any, options: Any, finder: Any, *rest: Any, **named: Any) -> Any:
            with _as_pips_error():
                if "legacy-resolver" in options.deprecated_features_enabled:
                    raise UsageError("pip's legacy resolver could replace torch; leave out --use-deprecated")
                given = get_requirements(command, args, options, finder, *rest, **named)
                self._finder = finder
                self._drop_cuda_indexes()
                self._reinstalls = options.upgrade or options.force_reinstall or options.ignore_installed
                # With hashes, the file lists every dependency itself.
                has_hashes = options.require_hashes or any(each.has_hash_options for each in given)
                self._adds_dependencies = not (options.ignore_dependencies or has_hashes)
                edited = [new for each in given if (new := self._edit_given(each)) is not None]
                return self._for_hash_checking(given, edited) if options.require_hashes else edited

        @patcher.replace(provider.PipProvider, "get_dependencies")
        def dependencies(provider: Any, candidate: Any) -> Any:
            # A candidate with extras stands for its base.
            self._owner = getattr(candidate, "base", candidate)
            return list(get_dependencies(provider, candidate))

        @patcher.replace(factory.Factory, maker)
        def dependency(factory: Any, specifier: str, *args: Any, **kwargs: Any) -> Any:
            with _as_pips_error():
                edited = self._edit_dependency(specifier, self._owner)
            if edited is None:
                return () if gives_several else None
            return make_dependency(factory, edited, *args, **kwargs)

        @patcher.replace(resolver.Resolver, "resolve")
        def resolve_and_report(*args: Any, **kwargs: Any) -> Any:
            result = resolve(*args, **kwargs)
            chosen = {each.link for each in result.all_requirements}
            for owner, edit in self._for_dependencies:
                if owner.is_installed or owner.get_install_requirement().link in chosen:
                    self._report(edit)
            if self._only_resolves:
                result.requirements.clear()
            return result

        @patcher.replace(install, "check_install_conflicts")
        def unexplained_conflicts(*args: Any, **kwargs: Any) -> Any:
            packages, tables = check_conflicts(*args, **kwargs)
            return packages, tuple(map(self._without_our_changes, tables))

    def _drop_cuda_indexes(self) -> None:
        from pip._internal.commands import create_command
        from pip._internal.utils.misc import redact_auth_from_url

        def is_for_cuda(url: str) -> bool:
            return url.startswith(("http:", "https:")) and bool(table.CUDA_BUILD.search(url))

        scope = self._finder.search_scope
        if scope.index_urls and is_for_cuda(scope.index_urls[0]):
            # It took the place of the user's own index, which is needed again.
            usual, _ = create_command("install").parse_args([])
            main_index = usual.index_url if not is_for_cuda(usual.index_url) else _default_index()
            scope.index_urls[1:1] = [
                url for url in (main_index, *usual.extra_index_urls) if url not in scope.index_urls
            ]
        for urls in (scope.index_urls, scope.find_links):
            for url in filter(is_for_cuda, urls):
                self._report(_Edit(None, f"{redact_auth_from_url(url)} is not searched: it has builds for CUDA"))
            urls[:] = [url for url in urls if not is_for_cuda(url)]

    def _edit_given(self, given: Any) -> Any:
        """For what the command line and its files name."""
        from pip._internal.req.constructors import install_req_from_line

        requirement = self._named(given) if given.match_markers() else None
        change = None if requirement is None else self._policy.change(requirement)
        if requirement is None or change is None:
            return given
        if given.constraint:
            # It installs nothing, and would only forbid what takes its package's place.
            return None if change.reason else given
        if self._reinstalls and not change.reason and not change.alternatives:
            change = change._replace(reason="is installed, and is kept as it is")
        edit = self._edit(requirement, change)
        self._report(edit)
        if edit.replacement is None:
            return None
        if not change.reason:
            return given
        return install_req_from_line(edit.replacement, given.comes_from, user_supplied=True)

    def _for_hash_checking(self, given: list[Any], edited: list[Any]) -> list[Any]:
        """A replacement has no hash. Whether to install it unchecked is for the user to decide."""
        original = set(map(id, given))
        new = [str(each.req) for each in edited if id(each) not in original]
        if absent := [each for each in new if not self._policy.is_installed(Requirement(each))]:
            command = " ".join(["devshim install", *(f'"{each}"' for each in absent)])
            raise UsageError(f"hashes are required, and devshim's replacements have none; first run `{command}`")
        return [each for each in edited if id(each) in original]

    def _named(self, given: Any) -> Requirement | None:
        """A folder or a repository has no name until it is built, and to build it may need CUDA."""
        if given.req is not None:
            requirement = _parse(str(given.req))
            if requirement is not None and given.link is not None:
                requirement.url = given.link.url
            return requirement
        name = name_in_address(given.link.url)
        is_known = self._policy.has_rule(name) or (name in torch_family.OLDEST and not given.link.is_existing_dir())
        return Requirement(f"{name} @ {given.link.url}") if is_known else None

    def _edit_dependency(self, specifier: str, owner: Any) -> str | None:
        requirement = _parse(specifier)
        change = None if requirement is None else self._policy.change(requirement)
        if requirement is None or change is None:
            return specifier
        is_for_new_torch = self._policy.torch is None and owner.name in torch_family.OLDEST
        if is_for_new_torch and canonicalize_name(requirement.name) not in torch_family.OLDEST:
            return specifier  # A build for CUDA does not import without NVIDIA's libraries, GPU or no GPU.
        edit = self._edit(requirement, change, f" (from {owner.name})")
        self._for_dependencies.append((owner, edit))
        return specifier if edit.replacement and not change.reason else edit.replacement

    def _edit(self, requirement: Requirement, change: Change, origin: str = "") -> _Edit:
        name = canonicalize_name(requirement.name)
        if name in torch_family.OLDEST and self._plan.torch_command:
            raise UsageError(
                f"torch is not installed, and pip would take a build that cannot use this machine's GPU; "
                f"first run `{self._plan.torch_command}`, or set DEVSHIM_BACKEND=cpu"
            )
        subject = f"{requirement.name}{requirement.specifier}{origin}"
        if not change.alternatives:
            advice = "" if change.fix == LEAVE_OUT else f"; {change.fix}"
            kept = table.BROUGHT_ALONG.get(name) if self._adds_dependencies else None
            kept = (
                kept if kept and not self._policy.is_installed(Requirement(kept)) and self._versions(kept, "") else None
            )
            advice += f"; its dependency {kept} is installed" if kept else ""
            return _Edit(kept, change.reason and f"{subject} is left out: it {change.reason}{advice}")
        found = (best_match(change, each, self._versions(each, change.extra_index)) for each in change.alternatives)
        replacement = next(filter(None, found), None)
        if replacement is None and change.labels:
            problem = f"no {name} was found that is built for torch {self._policy.torch}"
            return _Edit(None, f"{subject} is left out: {problem}", f"{problem}; get it from where that torch came")
        # For anything else that is not found, pip has its own error.
        replacement = replacement or change.alternatives[-1]
        return _Edit(replacement, change.reason and f"{subject} becomes {replacement}: it {change.reason}")

    def _versions(self, requirement: str, index: str) -> list[str]:
        """pip remembers what it has found for a name, so the index need not stay, to be asked about every other."""
        name, scope = canonicalize_name(Requirement(requirement).name), self._finder.search_scope
        before = list(scope.find_links)
        if index and scope.index_urls:
            scope.find_links.append(f"{index.rstrip('/')}/{name}/")
        try:
            return [str(candidate.version) for candidate in self._finder.find_all_candidates(name)]
        finally:
            scope.find_links[:] = before

    def _report(self, edit: _Edit) -> None:
        if edit.remark and edit.remark not in self._reported:
            self._reported.add(edit.remark)
            log(edit.remark)
        if edit.problem and edit.problem not in self.unmet:
            self.unmet.append(edit.problem)

    def _without_our_changes(self, conflicts: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Each entry ends with the requirement that is not met. pip would call it an error that it had overlooked."""

        def is_ours(entry: Any) -> bool:
            requirement = _parse(str(entry[-1]))
            return requirement is not None and self._policy.change(requirement) is not None

        rest = {name: [entry for entry in entries if not is_ours(entry)] for name, entries in conflicts.items()}
        return {name: entries for name, entries in rest.items() if entries}


def _parse(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        # An older pip accepts forms such as `torch>=1.8.*`. The name is what matters.
        with contextlib.suppress(InvalidRequirement):
            return Requirement(text.replace(".*", ""))
        return None


def _default_index() -> str:
    from pip._internal.models.index import PyPI

    return PyPI.simple_url


@contextlib.contextmanager
def _as_pips_error() -> Iterator[None]:
    """pip prints its own errors as one line, and any other with a traceback."""
    from pip._internal.exceptions import InstallationError

    try:
        yield
    except (UsageError, PermissionError) as error:
        raise InstallationError(str(error)) from error
