import errno
import os
import subprocess
import sys

import pytest

from extractors.runtime.files import replacing

KILLED_WRITER = """
import os, pathlib
from extractors.runtime.files import replacing
with replacing(pathlib.Path(os.environ["FILE"])) as partial:
    partial.write_text("half")
    os._exit(9)
"""


def write(path):
    with replacing(path) as partial:
        partial.write_text("new")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "model"
    path.touch()
    path.chmod(mode)

    with replacing(path) as partial:
        partial.write_text("new")
        assert partial.stat().st_mode & 0o077 == 0

    assert path.stat().st_mode & 0o777 == mode and path.read_text() == "new"


def test_a_new_file_has_the_usual_permissions(tmp_path):
    write(tmp_path / "ours")
    (tmp_path / "usual").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_failed_write_names_its_file(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space.*birds\.crckit"),
        replacing(tmp_path / "birds.crckit"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())


def test_the_next_write_clears_up_after_a_killed_one_but_not_a_living_one(tmp_path):
    environment = os.environ | {"FILE": str(tmp_path / "model")}
    subprocess.run([sys.executable, "-c", KILLED_WRITER], env=environment, check=False)
    (left,) = tmp_path.iterdir()

    with replacing(tmp_path / "slow") as living:
        write(tmp_path / "model")
        assert living.exists() and not left.exists()
