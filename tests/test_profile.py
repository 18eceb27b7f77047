import re

PROGRAM = """
from devshim import fallbacks

fallbacks.report_at_exit()
for name in ["roll", "roll", "eig", "qr", "svd"]:
    with fallbacks.on_cpu(name, "no kernel"): pass
"""


def test_fallbacks_are_summed_up_in_one_line(project):
    said = project.script(PROGRAM).stderr
    assert said == "devshim: 5 operator calls ran on the CPU (roll, eig, qr and 1 more); --profile lists them\n"


def test_profile_lists_them(project):
    said = project.script(PROGRAM, "--profile").stderr
    assert re.search(r"devshim:   2 +roll +no kernel +\S*main.py:5 +[\d.]+\n", said)
    assert said.count("no kernel") == 4


def test_strict_stops_at_the_first(project):
    result = project.script(PROGRAM, "--strict", check=False)
    assert result.returncode == 1
    assert "main.py:5: roll would run on the CPU (no kernel); leave out --strict" in result.stderr
