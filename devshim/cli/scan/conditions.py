"""Works out which way a branch goes under devshim, from the rewriter's own decisions."""

from __future__ import annotations

import ast
import re

from devshim.cli.scan import cuda_only
from devshim.cli.scan.rulebook import Rulebook
from devshim.core.rules import BLOCKS
from devshim.rewrite import plain_paths
from devshim.rewrite.device_checks import check_at
from devshim.rewrite.guards import only_defers_failure
from devshim.rewrite.handlers import CATCH_ALLS, IMPORT_ERRORS, is_guarded
from devshim.rewrite.tree import Tree, last_name, text_of

_SWITCH = re.compile(
    r"(^|_)(has|have|available|installed|found|backend|impl|implementation|engine|fast|custom)($|_)"
    r"|cupy|tensorrt|trt|dali|apex|xformers|deepspeed|fsdp|vllm|tcnn|nvml|numba|mamba|nvidia|find_spec"
)
_KERNEL_IMPORT = re.compile(r"(^|[._])(cuda|triton|kernels?|fused|ext|_C|cupy)($|[._])|CUDA|Cuda")
_OTHER_DEVICES = frozenset("npu xpu hpu mlu musa tpu xla neuron".split())
_ABOUT_DEVICE = re.compile(r"cuda|gpu")


# Their attributes are the user's choices.
_SETTINGS = re.compile(r"(^|_)(args?|opts?|options|cfg|conf|config|flags|hparams|hps|settings)$", re.IGNORECASE)


class Conditions:
    def __init__(self, tree: Tree, book: Rulebook, nodes: list[ast.AST]) -> None:
        self.tree, self.book = tree, book
        self._choices = plain_paths.find(tree, nodes) if book.backend.emulates_cuda else {}
        # The checks that are sent to the plain side, and the kernel that each avoids.
        self.avoided = {
            node: kernel
            for node, choice in self._choices.items()
            if (kernel := plain_paths.resolve(choice, self._kernels))
        }
        self._stored_values: dict[object, bool | None] = {}
        self._absent: dict[object, bool] = {}

    def _kernels(self, name: tuple[str, str]) -> list[str]:
        """Nothing is imported here, so a kernel from another file is known by the rules, or by its name."""
        spelled, imported = name
        package = imported.partition(".")[0]
        if package == "torch":
            is_kernel = imported.startswith("torch.ops.") and not imported.startswith("torch.ops.aten.")
        elif package in self.book.portable:
            is_kernel = False
        else:
            is_kernel = bool(_KERNEL_IMPORT.search(imported))
        rule = self.book.for_name(imported) if package else None
        return [spelled] if is_kernel or (rule is not None and rule.grade == BLOCKS) else []

    def avoids(self, test: ast.expr) -> bool:
        return any(node in self.avoided for node in ast.walk(test))

    def may_avoid(self, test: ast.expr) -> bool:
        """Whether the test goes the plain way if its CUDA side turns out to reach a kernel in another file."""
        choices = [self._choices[node] for node in ast.walk(test) if node in self._choices]
        packages = {imported.partition(".")[0] for choice in choices for _, imported in choice.on_cuda.names}
        return bool(packages - {"torch", *self.book.portable})

    def plain_value(self, node: ast.expr) -> bool | str | None:
        return self._choices[node].plain_value if node in self.avoided else None

    def value(self, test: ast.expr, depth: int = 0) -> bool | None:
        """What a test gives, or None if only a run can tell."""
        if test in self.avoided:
            return bool(self.plain_value(test))
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return _negated(self.value(test.operand, depth))
        if isinstance(test, ast.BoolOp):
            values, decisive = {self.value(part, depth) for part in test.values}, isinstance(test.op, ast.Or)
            return decisive if decisive in values else None if None in values else not decisive
        if isinstance(test, ast.Constant):
            return bool(test.value)
        if check := check_at(self.tree, test):
            # What a program computes with is on its GPU.
            return check.on_cuda
        if isinstance(test, ast.Compare) and ast.unparse(test.comparators[0]) == "None":
            absent = self._is_absent(test.left)
            return isinstance(test.ops[0], ast.Is | ast.Eq) if absent else None
        if last_name(test) == "TYPE_CHECKING":
            return False
        if isinstance(test, ast.Call):
            return self._result(test)
        return self._stored(test, depth) if isinstance(test, ast.Name | ast.Attribute) and depth < 3 else None

    def is_switch(self, test: ast.expr, has_other_way: bool) -> bool:
        """Whether the test looks like a choice that the user makes."""
        for node in ast.walk(test):
            name = (last_name(node) or text_of(node) or "").lower()
            names_package = not cuda_only.OPTION_WORDS.isdisjoint(name.split("_"))
            if plain_paths.suggests_kernel(name) or (
                (names_package or _SWITCH.search(name)) and not self._is_torch(node)
            ):
                return True
            is_setting = isinstance(node, ast.Attribute) and bool(_SETTINGS.search(last_name(node.value)))
            if has_other_way and (is_setting or _ABOUT_DEVICE.search(name)) and not self._is_torch(node):
                return True
        return False

    def is_served(self, attempt: ast.Try) -> bool:
        """Whether a `try` gets a portable package, since the file has no way to do without it."""
        imports = [step for step in attempt.body if isinstance(step, ast.Import | ast.ImportFrom)]
        packages = {self.tree.alias_target(alias).partition(".")[0] for step in imports for alias in step.names}
        return not packages.isdisjoint(self.book.portable) and only_defers_failure(self.tree, attempt)

    def _is_torch(self, node: ast.AST) -> bool:
        return (self.tree.imported_name(node) or "").startswith("torch.")

    def _result(self, call: ast.Call) -> bool | None:
        """Of a predicate such as `def on_gpu(x): return x.is_cuda`."""
        for function in self.tree.definitions(call.func)[:1]:
            last = function.body[-1]
            if isinstance(last, ast.Return) and last.value and (check := check_at(self.tree, last.value)):
                return check.on_cuda
        if self.tree.imported_name(call.func) == "numba.cuda.is_available":
            return self.book.backend.emulates_cuda
        return False if self._looks_for_absent(call) else None

    def _looks_for_absent(self, call: ast.Call) -> bool:
        """As `is_torch_npu_available()`, `is_vllm_available()` and `find_spec("cupy")` do."""
        function = last_name(call.func)
        if function not in ("find_spec", "hasattr") and not function.endswith(("_available", "_installed")):
            return False
        spelled = [self.tree.imported_name(call.func) or function, *filter(None, map(text_of, call.args))]
        words = {word for text in spelled for word in (text, *re.split(r"[._]", text))} - {"cuda"}
        return not words.isdisjoint(_OTHER_DEVICES) or any(map(self._is_left_out, words - self.book.portable))

    def _is_left_out(self, package: str) -> bool:
        rule = self.book.for_name(package) if package else None
        needs_cuda = rule is not None and rule.grade == BLOCKS and package not in cuda_only.IMPORTABLE
        return needs_cuda and self.book.packages.has_rule(package)

    def _stored(self, flag: ast.Name | ast.Attribute, depth: int) -> bool | None:
        if (variable := self.tree.variable(flag)) not in self._stored_values:
            self._stored_values[variable] = self._value_of_bindings(flag, depth)
        return self._stored_values[variable]

    def _value_of_bindings(self, flag: ast.Name | ast.Attribute, depth: int) -> bool | None:
        if self._is_absent(flag):
            return False
        bindings = self.tree.bindings(flag)
        values = [self.tree.assigned_value(binding) for binding in bindings if not self._follows_failure(binding)]
        if len(values) < len(bindings) and len(values) == 1 and isinstance(values[0], ast.Constant):
            return bool(values[0].value)  # HAS_CUPY, which the failed import leaves False.
        if len(values) != 1 or values[0] is None or isinstance(values[0], ast.Constant):
            return None
        return self.value(values[0], depth + 1)

    def _is_absent(self, node: ast.expr) -> bool:
        if (variable := self.tree.variable(node)) not in self._absent:
            aliases = (binding for binding in self.tree.bindings(node) if isinstance(binding, ast.alias))
            self._absent[variable] = any(map(self._fails, aliases))
        return self._absent[variable]

    def _follows_failure(self, binding: ast.AST) -> bool:
        attempt = self.tree.enclosing(binding, ast.Try)
        if attempt is None or self.tree.parent[self.tree.parent[binding]] is not attempt:
            return False
        imports = (step for step in attempt.body if isinstance(step, ast.Import | ast.ImportFrom))
        return any(self._fails(alias) for step in imports for alias in step.names)

    def _fails(self, alias: ast.alias) -> bool:
        """Whether this import is caught, and is of a package that will be absent."""
        statement = self.tree.parent[alias]
        package = (getattr(statement, "module", None) or alias.name).partition(".")[0]
        if package in self.book.portable:
            return is_guarded(self.tree, alias, IMPORT_ERRORS | CATCH_ALLS, weigh_guards=True)
        if package == "triton":
            absent = self.book.backend.emulates_cuda and not self.book.has_triton
        else:
            rule = self.book.for_name(package)
            absent = rule is not None and rule.grade == BLOCKS and package not in cuda_only.IMPORTABLE
        return absent and is_guarded(self.tree, alias, IMPORT_ERRORS | CATCH_ALLS)


def _negated(value: bool | None) -> bool | None:
    return None if value is None else not value
