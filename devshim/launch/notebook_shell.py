"""An IPython shell that treats cells as a notebook's kernel does, and writes to the terminal."""

# IPython is only partly annotated.
# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import atexit
import os
import shutil
import subprocess
import sys
import warnings
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class _Results(DisplayHook):
    def write_output_prompt(self) -> None:
        """The terminal shows no cells for an `Out[3]:` to refer to."""

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        _print(format_dict)


class _Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _print(data)

    def clear_output(self, wait: bool = False) -> None:
        """What was printed stays, as in a log."""


def _print(forms: dict[str, Any]) -> None:
    if text := forms.get("text/markdown", forms.get("text/plain")):
        print(text)


class _Shell(InteractiveShell):
    # `%run` and `%%capture` show an error, and then let their cell succeed.
    shown_error: BaseException | None = None

    def init_virtualenv(self) -> None:
        """IPython would put the packages of whichever environment is activated before this interpreter's own."""

    def enable_gui(self, gui: str | None = None) -> None:
        """There are no windows, and so no event loop for them."""

    def enable_matplotlib(self, gui: str | None = None) -> Any:
        # `%matplotlib notebook` and `widget` need a browser.
        return super().enable_matplotlib("inline")

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, cmd: str) -> None:
        """`!command`, on the terminal itself. IPython's own would swallow a Ctrl-C and go on to the next line."""
        command = self.var_expand(cmd, depth=1)
        sys.stdout.flush()
        bash = shutil.which("bash") if os.name == "posix" else None
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable=bash)

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.shown_error = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if not isinstance(self.shown_error, SystemExit):
            super().showtraceback(exc_tuple, *args, **kwargs)

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        self.shown_error = evalue
        print(self.InteractiveTB.stb2text(stb), file=sys.__stderr__)


def make_shell() -> InteractiveShell:
    config = Config()
    config.HistoryManager.hist_file = ":memory:"
    config.InteractiveShell.colors = "neutral" if sys.stderr.isatty() and "NO_COLOR" not in os.environ else "nocolor"
    # IPython warns of the way to leave its prompt.
    warnings.filterwarnings("ignore", "To exit: use")
    shell = _Shell.instance(config=config, displayhook_class=_Results, display_pub_class=_Displays)
    # IPython would empty the namespace at exit, and Dynamo then print an error for each name that it had put there.
    atexit.unregister(shell.atexit_operations)
    return shell
