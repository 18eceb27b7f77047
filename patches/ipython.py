"""IPython and Jupyter, whose cells are compiled without being imported."""

from __future__ import annotations

import ast
from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch


def _adapt(interactiveshell: ModuleType, patcher: Patcher) -> None:
    from devshim.rewrite import loader
    from devshim.runtime import compiled_code

    shell_class = interactiveshell.InteractiveShell
    native = shell_class.transform_ast

    # On the class, since under `devshim run jupyter lab` the shell does not exist yet.
    @patcher.replace(shell_class, "transform_ast")
    def transform_ast(self: Any, node: ast.AST) -> ast.AST:
        compiled_code.stop_watching(self.user_ns)
        tree: ast.AST = native(self, node)
        loader.rewrite_tree(tree, f"In [{self.execution_count}]", self.user_ns)
        return tree


PATCH = Patch(after_import={"IPython.core.interactiveshell": _adapt})
