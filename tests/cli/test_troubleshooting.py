"""The messages that docs/troubleshooting.md quotes are the ones that devshim prints."""

import ast
import re

from conftest import ROOT


def quoted_messages():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"(?m)^\| devshim says \|.*\n((?:\|.*\n)+)", page)).splitlines()
    return [message for row in rows for message in re.findall(r"`([^`]+)`", row.split("|")[1])]


def texts_in_source():
    """Each string, with … for each part that an f-string fills in."""
    yield from (path.read_text() for path in (ROOT / "devshim/custom_kernels/cuda/runtime").iterdir())
    for folder in ("devshim", "backends", "patches"):
        for path in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.JoinedStr):
                    yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                    yield node.value


def test_each_quoted_message_is_in_the_source():
    source, messages = "\n".join(texts_in_source()), quoted_messages()
    assert len(messages) > 50
    # A message may be put together from several strings.
    assert [message for message in messages if any(part not in source for part in message.split("…"))] == []
