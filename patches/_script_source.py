"""Answers a function's device questions in the syntax tree from which TorchScript compiles it."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from devshim.rewrite.answers import NO, YES
from devshim.rewrite.decisions import decide_question
from devshim.rewrite.loader import module_names
from devshim.rewrite.questions import Form, question_at
from devshim.rewrite.tree import Tree, last_name
from devshim.runtime import placement
from devshim.state import state


def answer_questions(root: ast.Module, function: Any) -> None:
    if "cuda" not in ast.dump(root) or not placement.cuda_visible():
        return
    # The function's own source does not say what `cuda` or `th` stand for. Its globals do.
    tree = Tree(root, module_names(getattr(inspect.unwrap(function), "__globals__", {})))
    known = {
        "torch.cuda.is_available": True,
        "torch.cuda.device_count": state.target.count(),
        "torch.cuda.current_device": state.current_index,
        "torch.cuda.synchronize": None,
        "torch.cuda.empty_cache": None,
    }
    constants: dict[ast.AST, Any] = {}
    for node in tree.nodes:
        question = question_at(tree, node)
        answer = decide_question(tree, question).answer if question else None
        if isinstance(node, ast.Call) and (name := tree.imported_name(node.func)) in known:
            constants[node] = False if answer == NO else known[name]
        elif question and answer == YES:
            literal = question.comparison.literal if question.comparison else None
            if (question.form is Form.FLAG and last_name(node) == "is_cuda") or literal == "cuda":
                constants[node] = question.positive
    for node, value in constants.items():
        tree.replace(node, ast.copy_location(ast.Constant(value), node))
