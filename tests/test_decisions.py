"""The rule for device questions: source in, decision out."""

import ast
import textwrap

import pytest

from devshim.rewrite.answers import NO, REAL, YES
from devshim.rewrite.decisions import decide_question
from devshim.rewrite.questions import question_at
from devshim.rewrite.tree import Tree

PRELUDE = """
import sys, torch, triton, deform_cuda
from torch.utils.cpp_extension import load
from helpers import fast, slow, make_mask, print_cuda_info
ext = load("ext", ["a.cu"])
@triton.jit
def add(x): pass
def launch(x): add[(1,)](x)
class Op(torch.autograd.Function):
    def forward(ctx, x): return ext.op(x)
"""


def answers(body):
    tree = Tree(ast.parse(PRELUDE + "def f(self, x, y, device):\n" + textwrap.indent(body, "    ")))
    questions = filter(None, (question_at(tree, node) for node in tree.nodes))
    return [decide_question(tree, question).answer for question in sorted(questions, key=lambda q: q.node.lineno)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # A check passes.
        ("assert x.is_cuda", YES),
        ("assert not x.is_cuda", REAL),
        ("assert x.is_cuda == False", REAL),
        ("assert y is None or x.is_cuda", YES),
        ("assert x.device.type != 'cpu'", YES),
        ("assert x.device.type == 'cpu'", REAL),
        ("assert x.get_device() != -1", YES),
        ("assert x.get_device() < 0", REAL),
        ("if not x.is_cuda: raise ValueError", YES),
        ("if x.is_cuda: raise ValueError", REAL),
        ("if x.device.type != 'cuda':\n print('no')\n sys.exit(1)", YES),
        ("if not x.is_cuda:\n print('needs a GPU')\n return\nfast(x)", YES),
        ("if x.is_cuda: return ext.op(x)\nraise NotImplementedError", YES),
        # Placement follows.
        ("if x.is_cuda: y = y.cuda()", YES),
        ("if x.is_cuda: y = y.to(x.device)", YES),
        ("if x.is_cuda: x = x.cpu()", YES),
        ("y = make_mask().cuda() if x.is_cuda else make_mask()", YES),
        ("y = 'cuda' if x.is_cuda else 'cpu'", YES),
        ("y = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor", YES),
        ("if x.device.type == 'cuda': torch.cuda.synchronize()", YES),
        ("if x.device != device: x = x.to(device)", YES),
        # A kernel is avoided, and a held device gives way where there is another path.
        ("y = ext.op(x) if x.is_cuda else x", NO),
        ("y = Op.apply(x.cuda()) if x.is_cuda else x", NO),
        ("if x.is_cuda: launch(x)\nelse: slow(x)", NO),
        ("if not x.is_cuda: return slow(x)\nreturn deform_cuda.forward(x)", NO),
        ("if x.is_cuda: y = torch.ops.mine.op(x)\nelif x.is_xpu: y = x\nelse: y = slow(x)", NO),
        ("if x.is_cuda: y = torch.ops.mine.op(x)\nelif x.is_xpu: y = x\nelse: raise ValueError", REAL),
        ("if device.type == 'cuda': y = ext.op(x)\nelif device.type == 'mps': y = x\nelse: raise ValueError", REAL),
        ("y = ext.op(x) if device.type == 'cuda' else x", NO),
        ("y = ext.op(x) if torch.cuda.is_available() else x", NO),
        ("if x.is_cuda: ext.in_place(x)", REAL),
        ("y = x.is_cuda and ext.ready()", REAL),
        ("fast(x, use_triton=x.is_cuda)", REAL),
        # Any other choice gets the truth.
        ("y = fast(x) if x.is_cuda else slow(x)", REAL),
        ("y = fast(x, y.to(x.dtype)) if x.is_cuda else slow(x)", REAL),
        ("y = (fast if x.is_cuda else slow)(x)", REAL),
        ("if x.is_cuda: x = x.half()", REAL),
        ("if torch.cuda.is_available(): print_cuda_info()\nelse: slow(x)", REAL),
        # Flags, parameters and predicates are followed to their uses.
        ("flag = x.is_cuda\nif flag: y = y.cuda()", YES),
        ("flag = not x.is_cuda\nassert not flag", YES),
        ("flag = x.is_cuda\nassert not flag", REAL),
        ("flag = x.is_cuda or y\nreturn fast(x) if flag else slow(x)", REAL),
        ("self.gpu = x.is_cuda or y\nother = self.gpu\nreturn ext.op(x) if other else x", NO),
        ("flag = False\nif x.is_cuda: flag = True\nassert flag", YES),
        ("def g(gpu): return ext.op(x) if gpu else x\ng(x.is_cuda)", NO),
        ("def gpu(t): return t.is_cuda\nreturn fast(x) if gpu(x) else slow(x)", REAL),
        ("gpu = lambda t: t.is_cuda\nassert gpu(x)", YES),
        # What chooses nothing is answered as on CUDA, unless it asks for the CPU.
        ("print(x.is_cuda)", YES),
        ("print(x.device.type == 'cpu')", REAL),
        ("torch.optim.Adam(y, fused=x.is_cuda)", YES),
    ],
)
def test_decision(body, expected):
    assert answers(body) == [expected]


@pytest.mark.parametrize("separator", ["elif", "if"])
def test_a_denied_device_is_the_cpu_in_the_rest_of_the_chain(separator):
    body = f"if device.type == 'cuda': return ext.op(x)\n{separator} "
    body += "device.type == 'cpu': return slow(x)\nraise ValueError"
    assert answers(body) == [NO, NO]


def test_a_function_that_asks_for_itself_is_no_kernel():
    body = "def g(x): return ext.op(x) if x.is_cuda else x\nif torch.cuda.is_available(): g(x)\nelse: slow(x)"
    assert answers(body) == [NO, REAL]


@pytest.mark.parametrize("body", ["y == 'cuda'", "device == y", "x.device is None", "x.device == 3", "x.type(y) == y"])
def test_what_is_no_question(body):
    assert answers(body) == []
