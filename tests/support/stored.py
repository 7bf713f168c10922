"""What released versions stored."""

import shutil
from pathlib import Path

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
FORMAT_2 = Path(__file__).parents[1] / "fixtures/format-2"
FORMAT_2_ROOT = "/tmp/project"  # The absolute paths in the fixture start with this.


def copy_format_2_project(root, tiny):
    """The project as if release 0.4.0 had run in `root`, with the weights of the fixture `tiny`."""
    shutil.copytree(FORMAT_2, root)
    shutil.copy(tiny["backbone"], root)
    for path in [*root.glob("runs/*/run.json"), *root.glob("runs/*/unfinished/settings.json")]:
        path.write_text(path.read_text().replace(FORMAT_2_ROOT, root.as_posix()))
    return root
