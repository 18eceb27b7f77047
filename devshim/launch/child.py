"""Runs while a Python process starts under a session, before its program does."""

from devshim import activation, session
from devshim.launch import main_script
from devshim.state import state


def start() -> None:
    # Both devshim.pth and sitecustomize call this.
    if state.session is None and (inherited := session.inherited()) is not None:
        activation.activate(inherited)
        if not inherited.native:
            main_script.intercept()
