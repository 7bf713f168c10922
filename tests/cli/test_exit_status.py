"""Status 2 for a mistake in the command, 1 for one in the data, and 130 for Ctrl-C."""

import subprocess
import sys

import pytest
from support import run_cli


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("train PHOTOS --epochs many", 2),
        ("train PHOTOS --forget-rate 7", 2),
        ("train PHOTOS --quality great", 2),
        ("train PHOTOS --method magic", 2),
        ("train PHOTOS --recipe soup", 2),
        ("train PHOTOS --noise loud", 2),
        ("train", 2),
        ("audit PHOTOS --group-pattern (", 2),
        ("compare PHOTOS --vary seed", 2),
        ("evaluate RUN PHOTOS --split all", 2),
        ("predict RUN PHOTOS --device abacus", 2),
        ("relabel RUN --out new --threshold 3", 2),
        ("train absent", 1),
    ],
)
def test_a_mistake_has_its_status(arguments, status, photos, finished_run):
    words = [{"PHOTOS": photos, "RUN": finished_run}.get(w, w) for w in arguments.split()]
    assert run_cli(*words, ok=False).returncode == status


INTERRUPTED_IMPORT = """
import signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[2]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:  # as compiled modules report it
                raise ImportError(name) from error
sys.meta_path.insert(0, Finder())
from coteach.cli import main
main()
"""


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_an_import_prints_no_traceback(module):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, "inspect", module]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        130,
        "Interrupted. Repeat the command to resume.\n",
    )
