"""Records a release: `.venv/bin/python tests/released/record.py CHECKOUT`.

It runs the code of CHECKOUT, and writes a folder beside this file that is named after the version.
The tests find every such folder. A recording is never made again, and never edited.
Run it when the release is made: it borrows this tree's `conftest.py` and `support`.
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main(checkout, scratch):
    version = runpy.run_path(checkout / "deploy/carpool_deploy/version.py")["__version__"]
    release = HERE / version
    if release.exists():
        sys.exit(f"{version} is already recorded")
    # With `model/` itself on the path, DJL would take its `model.py` for the package `model`.
    (scratch / "carpool").symlink_to(checkout / "model" / "carpool")
    packages = [str(scratch), str(checkout / "deploy")]
    sys.path[:1] = [*packages, str(HERE.parent)]
    os.environ["PYTHONPATH"] = os.pathsep.join(packages)

    # These come late, so that they find the checkout's Carpool.
    import conftest  # noqa: F401  # It sets the environment that the tests will have.
    from released import recording

    release.mkdir()
    try:
        recording.record(checkout, release)
    except BaseException:
        shutil.rmtree(release)
        raise


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
