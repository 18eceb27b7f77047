"""Reads one Python source: what the rewriter would do to it, which names it uses, and from where."""

from __future__ import annotations

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from devshim.cli.scan import extensions, requirements, shell
from devshim.cli.scan.conditions import Conditions
from devshim.cli.scan.findings import Finding, Place, UnreadableError, graded
from devshim.cli.scan.gates import Context, Definition, Gates
from devshim.cli.scan.rulebook import ANSWERS, Rulebook
from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule
from devshim.rewrite import transformer
from devshim.rewrite.device_checks import check_at
from devshim.rewrite.handlers import CATCH_ALLS, IMPORT_ERRORS, is_guarded
from devshim.rewrite.kernel_references import is_kernel_decorator
from devshim.rewrite.transformer import Change
from devshim.rewrite.tree import Tree, last_name, text_of

_CUDA_STRING = re.compile(r"cuda(:.*)?|torch\.cuda\.\w+Tensor")
_NVIDIA_LIBRARY = re.compile(r"(.*[\\/])?(lib)?(cuda|cudart|cublas|cudnn|nvcuda|nvrtc|nccl|nvml|nvidia-ml)[\w.]*")
_LOADS_LIBRARY = Rule(BLOCKS, "is a library of NVIDIA's", "remove the call, or catch its OSError")
# Of one name in one file, as of a method that many subclasses override.
_MAX_DEFINITIONS = 32
_CHECK = Rule(WORKS, "answered as on NVIDIA")
_NEVER_KERNELS = frozenset({"numpy", *sys.stdlib_module_names})
_CALL_NO_METHODS = frozenset({"object", "ABC", "Module"})
_NEVER_REGISTER = frozenset({"torch", "triton", "numba", *sys.stdlib_module_names})


class Use(NamedTuple):
    """A mention of something that is defined elsewhere."""

    place: Place
    context: Context
    # A full imported name, or the path of a definition in this file.
    target: str | tuple[str, ...]
    is_import: bool = False
    # Its import, or its build, may fail without stopping the program.
    is_optional: bool = False
    # It is handed on or stored, and not called here.
    is_only_named: bool = False


class Need(NamedTuple):
    """Something that fails if it is reached."""

    finding: Finding
    context: Context
    is_optional: bool = False
    # It is a kernel that is written in Python, as Triton's are, and not an extension that must be built.
    is_jit: bool = False


@dataclass
class Module:
    file: str
    is_script: bool = False
    findings: list[Finding] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    definitions: dict[tuple[str, ...], Context] = field(default_factory=dict)
    # Those that a decorator may have put in a table, from which they are called by a name in some setting.
    registered: set[tuple[str, ...]] = field(default_factory=set)
    # It looks up its own definitions by a computed name.
    reads_globals: bool = False
    # For `from a import old as new`, the old name under the new.
    renamed: dict[str, str] = field(default_factory=dict)
    # Triton's functions, and variables that hold an extension. Only their use fails.
    kernels: dict[tuple[str, ...], Need] = field(default_factory=dict)
    # What its CUDAExtensions are imported as.
    extensions: list[tuple[str, Need]] = field(default_factory=list)
    # Its options that are off unless given: "--use-fast" under "use_fast", "--engine trt" under "engine=trt".
    flags: dict[str, str] = field(default_factory=dict)
    # Parameters and fields whose default is False, and the names that anything may set otherwise.
    off_by_default: set[str] = field(default_factory=set)
    turned_on: set[str] = field(default_factory=set)
    # The attributes that it reads of objects, any of which may be a method.
    attributes: list[tuple[str, Context]] = field(default_factory=list)
    # Its classes with a base whose code may call their methods, as a framework's Trainer does.
    subclasses: set[tuple[str, ...]] = field(default_factory=set)
    # The names of the CUDA sources that it mentions.
    cuda_sources: list[tuple[str, Place, Context]] = field(default_factory=list)


def parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of invalid escapes, which are no concern here.
            return ast.parse(source)
    except SyntaxError as error:
        raise UnreadableError(
            f"Python {sys.version.split()[0]} cannot parse it: {error.msg}", error.lineno or 0
        ) from error
    except (ValueError, MemoryError) as error:
        raise UnreadableError(f"Python cannot parse it: {str(error) or 'it nests too deeply'}") from error


def read(
    file: str, root: ast.Module, place_of: Callable[[int], Place], book: Rulebook, is_imported: bool = False
) -> Module:
    reader = _Reader(file, Tree(root), place_of, book)
    reader.read(root, is_imported)
    return reader.module


class _Reader:
    def __init__(self, file: str, tree: Tree, place_of: Callable[[int], Place], book: Rulebook) -> None:
        self.module, self.tree, self._place_of, self._book = Module(file), tree, place_of, book
        self._has_star = False
        # The variables that hold an extension, by the nodes that bind them.
        self._held: dict[ast.AST, tuple[str, ...]] = {}
        # For each variable, the bindings that lead somewhere: imports, definitions and extensions.
        self._notable: dict[object, list[ast.AST]] = {}
        self._decorators: set[ast.AST] = set()

    def read(self, root: ast.Module, is_imported: bool) -> None:
        tree = self.tree
        nodes = list(transformer.rewritable_nodes(tree))
        conditions = Conditions(tree, self._book, nodes)
        self._gates = Gates(conditions, root.body, is_imported)
        names: list[ast.Name | ast.Attribute] = []
        asked: list[ast.expr] = []
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                if not isinstance(tree.parent[node], ast.Attribute):
                    names.append(node)
                if isinstance(node, ast.Attribute):
                    self._attribute(node)
                if isinstance(node, ast.Attribute) and node.attr in ("cuda", "is_cuda", "is_cpu"):
                    asked.append(node)
            elif isinstance(node, ast.Constant):
                if isinstance(node.value, str):
                    self._string(node, node.value)
            elif isinstance(node, ast.Call):
                asked.append(node)
                self._call(node)
            elif isinstance(node, ast.Compare):
                asked.append(node)
                self.module.is_script |= last_name(node.left) == "__name__"
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, Definition):
                self._definition(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._setting(last_name(target), node.value, isinstance(tree.parent[node], ast.ClassDef))
        for node in names:
            self._name(node)
        for changed, change, _ in transformer.dry_run(tree, asked):
            self._remark(changed, change)
        for node, kernel in conditions.avoided.items():
            text = f"takes the plain side, as the other leads to {kernel}"
            self._note(node, transformer.shortened(node), Rule(CHANGES, text))
        for node in asked:
            if (
                check_at(tree, node)
                and node not in conditions.avoided
                and not tree.imported_name(getattr(node, "func", node))
            ):
                self._note(node, transformer.shortened(node), _CHECK)

    def _note(self, node: ast.expr | ast.stmt | ast.keyword, subject: str, rule: Rule) -> None:
        finding = graded(self._place_of(node.lineno), subject, rule)
        if rule.grade == BLOCKS:
            owner, gates = self._gates.at(node)
            self.module.needs.append(
                Need(finding, Context(owner, tuple(each for each in gates if not each.for_kernels)))
            )
        else:
            self.module.findings.append(finding)

    def _use(self, node: ast.expr | ast.stmt, target: str | tuple[str, ...], **kind: bool) -> None:
        kind["is_only_named"] = isinstance(node, ast.Name | ast.Attribute) and not _is_called(self.tree, node)
        self.module.uses.append(Use(self._place_of(node.lineno), self._gates.at(node), target, **kind))

    def _attribute(self, node: ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Load) and not self.tree.imported_name(node):
            self.module.attributes.append((node.attr, self._gates.at(node)))

    def _setting(self, name: str, value: ast.expr, is_default: bool) -> None:
        if isinstance(value, ast.Call) and last_name(value.func) in ("field", "Field"):
            value = next((keyword.value for keyword in value.keywords if keyword.arg == "default"), value)
        if isinstance(value, ast.Constant) and value.value is False:
            self.module.off_by_default.update([name] if is_default else [])
        elif last_name(value) != name:  # As in `use_fast=args.use_fast`, which only hands it on.
            self.module.turned_on.add(name)

    def _remark(self, node: ast.expr | ast.stmt, change: Change) -> None:
        if change is Change.MOVE and isinstance(node, ast.Call):
            if last_name(node.func) == "cuda":
                self._note(node, ".cuda()", ANSWERS)
        elif change is Change.UNPINNED:
            self._note(node, "pin_memory", Rule(WORKS, "pins memory only where the device can use that"))

    def _string(self, node: ast.Constant, text: str) -> None:
        if rule := self._book.for_string(text):
            self._note(node, f'"{text}"', rule)
        elif "cuda" in text and _CUDA_STRING.fullmatch(text) and " " not in text:
            if not check_at(self.tree, self.tree.parent[node]):
                self._note(node, f'"{text}"', ANSWERS)
        elif text.endswith(extensions.SUFFIXES):
            name = re.split(r"[\\/]", text)[-1]
            self.module.cuda_sources.append((name, self._place_of(node.lineno), self._gates.at(node)))
        elif found := shell.started_by(self.tree, node, text):
            self._note(node, *found)

    def _call(self, node: ast.Call) -> None:
        tree, book = self.tree, self._book
        function, method = tree.imported_name(node.func) or "", last_name(node.func)
        for keyword in node.keywords:
            self._setting(keyword.arg or "", keyword.value, is_default=False)
            if keyword.arg in book.keywords:
                value = str(keyword.value.value) if isinstance(keyword.value, ast.Constant) else None
                if rule := book.for_keyword(function, keyword.arg, value):
                    self._note(keyword, transformer.shortened(keyword), rule)
        if index := _device_index(node, function):
            self._note(index, transformer.shortened(index if isinstance(index, ast.keyword) else node), ANSWERS)
        self.module.reads_globals |= method in ("globals", "eval") and isinstance(node.func, ast.Name)
        if method in ("add_argument", "option"):
            flags = {flag.lstrip("-").replace("-", "_"): flag for flag in filter(None, map(text_of, node.args))}
            if any(text_of(keyword.value) == "store_true" for keyword in node.keywords):
                self.module.flags |= flags
            else:
                self.module.turned_on.update(flags)
                for choice in _other_choices(node):
                    self.module.flags |= {f"{name}={choice}": f"{flag} {choice}" for name, flag in flags.items()}
        if not function and isinstance(node.func, ast.Attribute):
            if rule := book.for_method(method):
                self._note(node, f".{method}()", rule)
            elif method == "pin_memory":
                self._remark(node, Change.UNPINNED)
        elif function.startswith("ctypes.") and node.args:
            if _NVIDIA_LIBRARY.fullmatch(library := text_of(node.args[0]) or ""):
                self._note(node, library, _LOADS_LIBRARY)
        elif function.startswith(extensions.MODULE):
            self._extension(node, function)
        elif function in ("setuptools.setup", "distutils.core.setup"):
            for line, text in requirements.of_setup(tree, node):
                self.module.findings += requirements.grade(self._place_of(line), text, book)
        elif (function == "importlib.import_module" or method == "__import__") and node.args:
            self._use(node, text_of(node.args[0]) or "", is_import=True)

    def _extension(self, node: ast.Call, function: str) -> None:
        rule = self._book.for_name(function)
        if rule is None or not extensions.builds_cuda(self.tree, node):
            return
        name, context = extensions.name_of(node), self._gates.at(node)
        subject = f"{function.rpartition('.')[2]}({name!r})" if name else function.removeprefix("torch.utils.")
        need = Need(graded(self._place_of(node.lineno), subject, rule), context)
        holder = self.tree.parent[node]
        if function.endswith("CUDAExtension"):
            self.module.extensions.append((name, need))
        elif isinstance(holder, ast.Assign) and isinstance(target := holder.targets[0], ast.Name | ast.Attribute):
            path = self._held[target] = (last_name(target),)
            guarded = is_guarded(self.tree, node, IMPORT_ERRORS | CATCH_ALLS | {"RuntimeError"})
            self.module.kernels[path] = need._replace(is_optional=guarded)
        else:
            self._note(node, subject, rule)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self._has_star |= alias.name == "*"
            name = self.tree.alias_target(alias).removesuffix(".*") if isinstance(node, ast.ImportFrom) else alias.name
            self._use(node, name, is_import=True)
            if alias.asname and isinstance(node, ast.ImportFrom):
                self.module.renamed[alias.asname] = alias.name

    def _definition(self, node: Definition) -> None:
        context = self._gates.at(node)
        path = (*context.owner, node.name)
        self.module.definitions[path] = context
        if isinstance(node, ast.ClassDef):
            if not _CALL_NO_METHODS.issuperset(map(last_name, node.bases)):
                self.module.subclasses.add(path)
        else:
            named = node.args
            positional = zip(reversed([*named.posonlyargs, *named.args]), reversed(named.defaults), strict=False)
            for parameter, default in (*positional, *zip(named.kwonlyargs, named.kw_defaults, strict=True)):
                if default is not None:
                    self._setting(parameter.arg, default, is_default=True)
        for decorator in node.decorator_list:
            function = decorator.func if isinstance(decorator, ast.Call) else decorator
            name = self.tree.imported_name(function) or ""
            if name.partition(".")[0] not in _NEVER_REGISTER and not hasattr(builtins, last_name(function)):
                self.module.registered.add(path)
            if is_kernel_decorator(self.tree, decorator) and (rule := self._book.for_name(name)):
                self._decorators.add(function)
                subject = f"the {name.partition('.')[0].capitalize()} kernel {node.name}"
                self.module.kernels[path] = Need(
                    graded(self._place_of(node.lineno), subject, rule), context, is_jit=True
                )

    def _name(self, node: ast.Name | ast.Attribute) -> None:
        """`node` is a whole dotted name."""
        tree = self.tree
        first: ast.expr = node
        attributes: list[ast.Attribute] = []
        while isinstance(first, ast.Attribute):
            attributes.insert(0, first)
            first = first.value
        if not isinstance(first, ast.Name) or not isinstance(first.ctx, ast.Load) or node in self._decorators:
            return
        named = attributes[0] if first.id in ("self", "cls") and attributes else first
        bindings = tree.bindings(named)
        variable = tree.variable(named)
        if variable not in self._notable:
            notable = [each for each in bindings if isinstance(each, ast.alias | Definition) or each in self._held]
            self._notable[variable] = notable[-_MAX_DEFINITIONS:]
        aliases = [binding for binding in self._notable[variable] if isinstance(binding, ast.alias)]
        name = tree.imported_name(node) if aliases or not bindings or attributes else None
        if name is None and aliases and aliases[-1] is bindings[-1]:
            # Of several imports, the last is the fallback.
            name = ".".join([tree.alias_target(aliases[-1]), *(each.attr for each in attributes)])
        elif not bindings and name is None and self._has_star and not hasattr(builtins, first.id):
            name = f".{first.id}"
        if name is not None:
            self._imported(node, name, aliases)
        for binding in self._notable[variable]:
            if isinstance(binding, Definition):
                path = (*self._gates.at(binding).owner, binding.name)
            elif (path := self._held.get(binding, ())) == () or _is_only_tested(tree, node):
                continue
            self._use(node, path)

    def _imported(self, node: ast.expr, name: str, aliases: list[ast.alias]) -> None:
        package = name.partition(".")[0]
        if package == "torch":
            rule = None if name.startswith(extensions.MODULE) else self._book.for_name(name)
            # As in the set of operators whose results a checkpoint policy saves.
            is_listed = name.startswith("torch.ops.") and isinstance(
                self.tree.parent[node], ast.List | ast.Set | ast.Tuple | ast.Dict
            )
            if rule and not (rule.grade == BLOCKS and (_is_only_tested(self.tree, node) or is_listed)):
                self._note(node, name, rule)
        elif package not in _NEVER_KERNELS and not _is_only_tested(self.tree, node):
            is_portable = package in self._book.portable
            optional = bool(aliases) and is_guarded(self.tree, aliases[-1], IMPORT_ERRORS | CATCH_ALLS, is_portable)
            self._use(node, name, is_optional=optional)


def _other_choices(option: ast.Call) -> list[str]:
    """The values that an option of the command line allows, besides its default."""
    given = {keyword.arg: keyword.value for keyword in option.keywords}
    default = text_of(given["default"]) if "default" in given else None
    choices = map(text_of, getattr(given.get("choices"), "elts", ()))
    return [choice for choice in choices if default and choice and choice != default]


def _is_called(tree: Tree, node: ast.AST) -> bool:
    return getattr(tree.parent[node], "func", None) is node


def _device_index(call: ast.Call, function: str) -> ast.expr | ast.keyword | None:
    """A GPU that is named by its number alone, as in `.to(0)` and `device=0`."""
    takes_device = function == "torch.device" or (not function and last_name(call.func) == "to")
    devices: list[ast.expr | ast.keyword] = [keyword for keyword in call.keywords if keyword.arg == "device"]
    for given in devices or call.args[:takes_device]:
        value = given.value if isinstance(given, ast.keyword) else given
        if isinstance(value, ast.Constant) and type(value.value) is int:
            return given
    return None


def _is_only_tested(tree: Tree, node: ast.AST) -> bool:
    """As in `if cupy is None`, `isinstance(model, FSDP)` and `except pynvml.NVMLError`."""
    parent = tree.parent[node]
    if isinstance(parent, ast.Tuple):
        node, parent = parent, tree.parent[parent]
    if isinstance(parent, ast.Call):
        return node is not parent.func and tree.is_builtin(parent.func, "isinstance", "issubclass", "hasattr")
    return isinstance(parent, ast.Compare | ast.ExceptHandler) or getattr(parent, "test", None) is node
