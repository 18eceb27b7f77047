"""The AST transformer. It is pure: a tree goes in, and the same tree comes out changed.

A change wraps an expression in a call to `devshim.runtime`, which gives back the expression's own
value unless that belongs to torch. So no type need be known here, each operand is still evaluated
once and in order, and every node keeps its position. Code that does not name CUDA is left as it is,
but for its calls of torch's factories, which still run where devshim does not.
"""

from __future__ import annotations

import ast
import enum
import functools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from devshim.rewrite import plain_paths, torch_names
from devshim.rewrite.edits import RUNTIME, Edits, statement
from devshim.rewrite.kernel_references import is_kernel_decorator
from devshim.rewrite.tree import Tree, last_name, text_of

# A tensor on the device is no instance of these.
_HOST_TYPE = re.compile(r"torch\.(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor")
_NAMES_GPU = re.compile(r"cuda|gpu|rank", re.IGNORECASE)
_UNTOUCHED_FIELDS: dict[type, str] = {
    ast.arg: "annotation",
    ast.AnnAssign: "annotation",
    ast.FunctionDef: "returns",
    ast.AsyncFunctionDef: "returns",
    ast.match_case: "pattern",
}


class Change(enum.Enum):
    """What happens to a node. `scan` goes by the member, and `--verbose` shows its value."""

    MOVE = "a tensor or module goes to devshim's device"
    FACTORY = "rewritten so that CUDA means devshim's device"
    UNPINNED = "rewritten not to pin memory"
    PROXIED = "rewritten to devshim's stand-in"
    SUPPLIED = "gets a stand-in if it is absent and the program has no fallback"
    PLAIN_SIDE = "is {!r}, for the plain side, if the CUDA side {}"


# With the values for the blanks in the change's text.
Remark = tuple[ast.expr | ast.stmt, Change, tuple[object, ...]]


class Result(NamedTuple):
    changed: bool
    # The code reads RUNTIME from its globals.
    uses_runtime: bool
    remarks: tuple[tuple[int, str], ...]


def transform(
    root: ast.AST,
    supplied: Container[str] = (),
    header: bool = True,
    modules: Mapping[str, str] | None = None,
    has_builtins: bool = True,
) -> Result:
    """`supplied` are the packages that patches supply. Without `header`, the caller supplies RUNTIME."""
    rewriter = _Rewriter(Tree(root, modules), supplied, has_builtins)
    nodes = list(rewritable_nodes(rewriter.tree))
    rewriter.read_branches(nodes)
    rewriter.read(nodes)
    remarks = dict.fromkeys(
        (node.lineno, f"`{shortened(node)}`: {change.value.format(*values)}")
        for node, change, values in rewriter.remarks
    )
    rewriter.edits.apply(header)
    return Result(
        bool(rewriter.edits), rewriter.edits.uses_runtime, tuple(sorted(remarks, key=lambda remark: remark[0]))
    )


def dry_run(tree: Tree, nodes: Iterable[ast.AST]) -> list[Remark]:
    """What `transform` would do to these nodes. The tree stays as it is."""
    rewriter = _Rewriter(tree, ())
    rewriter.read(nodes)
    return rewriter.remarks


def shortened(node: ast.AST) -> str:
    source = ast.unparse(node)
    return source if len(source) <= 60 else "..." + source[-57:]


def rewritable_nodes(tree: Tree) -> Iterator[ast.AST]:
    """Annotations may be kept as text, patterns take no calls, and kernels are not Python."""
    tops: list[ast.AST | None] = []
    for node in tree.nodes:
        if field := _UNTOUCHED_FIELDS.get(type(node)):
            tops.append(getattr(node, field))
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            tops += node.body if any(is_kernel_decorator(tree, each) for each in node.decorator_list) else ()
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Name):
            tops += tree.definitions(node.args[0])[:1] if is_kernel_decorator(tree, node.func) else ()
    frozen = {node for top in dict.fromkeys(tops) if top for node in ast.walk(top)}
    return (node for node in tree.nodes if node not in frozen)


class _Rewriter:
    def __init__(self, tree: Tree, supplied: Container[str], has_builtins: bool = True) -> None:
        self.tree, self.supplied, self._has_builtins = tree, supplied, has_builtins
        self.edits = Edits(tree)
        self.remarks: list[Remark] = []

    def read_branches(self, nodes: Iterable[ast.AST]) -> None:
        for node, choice in plain_paths.find(self.tree, nodes).items():
            self.edits.wrap(node, "plain_side", choice)
            leads_to = f"leads to {choice.on_cuda.kernels[0]}" if choice.on_cuda.kernels else "has a kernel"
            self._remark(node, Change.PLAIN_SIDE, choice.plain_value, leads_to)

    def read(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.Attribute):
                self._attribute(node)
            elif isinstance(node, ast.Call):
                self._call(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, ast.Subscript):
                self._subscript(node)

    def _subscript(self, node: ast.Subscript) -> None:
        reads_module = isinstance(node.ctx, ast.Load) and _names_cuda_module(node.slice)
        if reads_module and self.tree.imported_name(node.value) == "sys.modules":
            self.edits.wrap(node, "proxy")

    def _attribute(self, node: ast.Attribute) -> None:
        parent, name = self.tree.parent[node], self.tree.imported_name(node) or ""
        if node.attr == "cuda" and isinstance(parent, ast.Call) and parent.func is node:
            # Tensor.cuda itself is patched, which leaves the program's own cuda() methods alone.
            self._remark(parent, Change.MOVE)
        elif torch_names.is_cuda_module(name.rpartition(".")[0]):
            self._remark(node, Change.PROXIED)  # Its owner is a proxy already.
        elif isinstance(node.ctx, ast.Load) and (torch_names.is_proxied(name) or self._may_be_torch_cuda(node)):
            # Code that knows of ROCm tells it from CUDA by this very name.
            knows_rocm = name == "torch.version.cuda" and self._reads_hip
            self.edits.wrap(node.value, "proxy_unless_rocm" if knows_rocm else "proxy")
            if torch_names.is_proxied(name) and not isinstance(parent, ast.Attribute):
                self._remark(node, Change.PROXIED)

    def _may_be_torch_cuda(self, node: ast.Attribute) -> bool:
        """As `module.cuda.is_available` may, and the flag `args.cuda` does not."""
        is_owner = isinstance(self.tree.parent[node], ast.Attribute)
        return node.attr == "cuda" and (is_owner or "torch" in ast.unparse(node.value))

    @functools.cached_property
    def _hands_factories_on(self) -> bool:
        """As in `make = torch.ones`, after which any call may be a factory's."""
        names = (node for node in self.tree.nodes if last_name(node) in torch_names.CREATORS)
        return any(
            isinstance(self.tree.parent[node], ast.Assign | ast.Dict | ast.arguments | ast.IfExp | ast.List | ast.Tuple)
            and last_name(node).islower()
            and torch_names.is_factory(self.tree.imported_name(node) or "")
            for node in names
        )

    @functools.cached_property
    def _reads_hip(self) -> bool:
        return any("hip" in (last_name(node), text_of(node)) for node in self.tree.nodes)

    def _call(self, node: ast.Call) -> None:
        tree, function = self.tree, node.func
        name = tree.imported_name(function) or ""
        first = node.args[0] if node.args and not isinstance(node.args[0], ast.Starred) else None
        if name == "functools.partial" and first:
            if torch_names.is_factory(tree.imported_name(first) or "") and _keyword(node, "device"):
                self._factory(node, first)
        elif torch_names.is_factory(name):
            if self._needs_wrapper(node, name):
                self._factory(node, function)
        elif tree.is_builtin(function, "isinstance") and len(node.args) == 2 and self._has_getattr:
            for kind in getattr(node.args[1], "elts", node.args[1:]):
                if isinstance(kind, ast.Attribute) and _HOST_TYPE.fullmatch(tree.imported_name(kind) or ""):
                    self.edits.redirect(kind.value, torch_names.HOST_TYPES)
        elif tree.is_builtin(function, "hasattr") and text_of(node.args[-1] if node.args else node) == "accelerator":
            pass  # The proxy supplies it on an old torch, where a program that asks has a way of its own.
        elif tree.is_builtin(function, "getattr", "hasattr") and first and len(node.args) > 1:
            if text_of(node.args[1]) == "cuda" or (tree.imported_name(first) or "").partition(".")[0] == "torch":
                self.edits.wrap(first, "proxy")
        elif name == "importlib.import_module" and first and _names_cuda_module(first):
            self.edits.wrap(node, "proxy")
        elif tree.is_builtin(function, "exec", "eval") and node.args and not node.keywords:
            self.edits.rebuild(node, lambda _: self._with_rewritten_source(node))
        elif tree.is_builtin(function, "compile"):
            self.edits.wrap(function, "compiler")
        elif last_name(function) == "to":
            if first and (text_of(first) or "").startswith("cuda"):
                self._remark(node, Change.MOVE)
        elif not name and (device := _keyword(node, "device")) and self._may_be_factory(function, device):
            self.edits.wrap(function, "callee")

    def _needs_wrapper(self, call: ast.Call, name: str) -> bool:
        module, _, short = name.rpartition(".")
        if name == "torch.device":
            return len(call.args) == 1 and (text_of(call.args[0]) or "cpu").startswith("cpu")
        if module == "torch" and short in torch_names.FROM_DATA:
            return False
        if name == "torch.Generator" or _keyword(call, "pin_memory"):
            return bool(call.args or call.keywords)
        is_inline = isinstance(call.func, ast.Attribute) and self._has_builtins
        if module == "torch" and short in torch_names.CREATORS and is_inline:
            return True
        device, dtype = _keyword(call, "device"), _keyword(call, "dtype")
        takes_any = any(keyword.arg is None for keyword in call.keywords) and (not short.islower() or is_inline)
        is_16_bit = dtype is not None and self.tree.imported_name(dtype) in torch_names.SIXTEEN_BIT
        return takes_any or is_16_bit or (device is not None and text_of(device) not in ("cpu", "meta"))

    def _factory(self, call: ast.Call, function: ast.expr) -> None:
        owner = function.value if isinstance(function, ast.Attribute) else None
        if owner and self.tree.imported_name(owner) in torch_names.FACTORY_MODULES and self._has_getattr:
            self.edits.redirect(owner, torch_names.FACTORIES)
        else:
            self.edits.wrap(function, "callee")
        if (device := _keyword(call, "device")) and text_of(device) not in ("cpu", "meta"):
            self._remark(call, Change.FACTORY)
        if _keyword(call, "pin_memory"):
            self._remark(call, Change.UNPINNED)

    @functools.cached_property
    def _has_getattr(self) -> bool:
        names = (node for node in self.tree.nodes if isinstance(node, ast.Name | ast.arg | ast.alias | ast.FunctionDef))
        return self._has_builtins and not any(
            self.tree.variable(node)[1] == "getattr" and self.tree.bindings(node) for node in names
        )

    def _may_be_factory(self, function: ast.expr, device: ast.expr) -> bool:
        """Only a bare index needs this. A factory that is given CUDA by name is served in the dispatcher."""
        tree = self.tree
        if text_of(device) is not None or tree.definitions(function) or tree.is_builtin(function, "dict"):
            return False
        if last_name(function) == "__init__":
            owner = tree.enclosing(function, ast.ClassDef)
            bases = [tree.imported_name(base) or "" for base in owner.bases] if owner else []
            return any(base.startswith("torch.nn.") and not base.endswith(".Module") for base in bases)
        if isinstance(function, ast.Attribute) and last_name(function.value) != "self":
            return False
        return self._hands_factories_on or (
            isinstance(function, ast.Name) and bool(_NAMES_GPU.search(ast.unparse(device)))
        )

    def _with_rewritten_source(self, node: ast.Call) -> ast.Call:
        # The real exec is still called from the program's frame, whose variables it uses.
        function = ast.copy_location(ast.Name(last_name(node.func), ast.Load()), node.func)
        node.args = [_starred(self.edits.call(node, "executable", function, *node.args))]
        return node

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        module = (node.module or "") if isinstance(node, ast.ImportFrom) and not node.level else ""
        statements: list[ast.stmt] = [node]
        for alias in node.names:
            bound = alias.asname or alias.name
            if isinstance(node, ast.Import):
                if alias.asname and torch_names.is_cuda_module(alias.name):
                    statements.append(statement(f"{bound} = {RUNTIME}.proxy({bound})", node))
            elif alias.name == "*":
                if torch_names.is_cuda_module(module):
                    statements.append(statement(f"{RUNTIME}.import_all({module!r})", node))
            elif torch_names.is_proxied(f"{module}.{alias.name}"):
                statements.append(statement(f"{bound} = {RUNTIME}.proxy_of({module!r}).{alias.name}", node))
        if len(statements) > 1:
            self._remark(node, Change.PROXIED)
        modules = [module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        for package in sorted({name.partition(".")[0] for name in modules}):
            if package in self.supplied:
                block = statement(f"with {RUNTIME}.supplying({package!r}): pass", node)
                vars(block)["body"], statements = statements, [block]
                self._remark(node, Change.SUPPLIED)
        if statements != [node]:
            self.edits.replace_statement(node, statements)

    def _remark(self, node: ast.expr | ast.stmt, change: Change, *values: object) -> None:
        self.remarks.append((node, change, values))


def _starred(call: ast.Call) -> ast.expr:
    return ast.copy_location(ast.Starred(call, ast.Load()), call)


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _names_cuda_module(node: ast.AST) -> bool:
    return torch_names.is_cuda_module(text_of(node) or "")
