"""Adds devshim.pth to the top of site-packages, and matrix.yaml to the package. pyproject.toml cannot say either."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Unlike PYTHONPATH, a .pth file survives `python -I` and scripts that set PYTHONPATH themselves.
# It does nothing unless `devshim run` or `devshim.patch()` has set the variable.
START_UP = 'import os; "DEVSHIM_SESSION" in os.environ and __import__("devshim.launch.child").launch.child.start()\n'


class BuildWithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(top, "devshim.pth").write_text(START_UP, encoding="ascii")
        if not self.editable_mode:
            self.copy_file("matrix.yaml", str(Path(self.build_lib, "devshim")))


setup(cmdclass={"build_py": BuildWithStartUpFile})
