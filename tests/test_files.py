import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing


def test_a_folder_survives_an_interruption_in_the_middle_of_its_swap(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "out").mkdir()
    (tmp_path / "out/tiles").write_text("old")
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as draft:
        draft.mkdir()
    assert (tmp_path / "out/tiles").read_text() == "old"


@pytest.mark.parametrize("moment", ["", "Path.replace = "], ids=["writing", "swapping"])
def test_the_next_write_clears_up_after_a_killed_one_and_loses_nothing(tmp_path, moment):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tiles").write_text("old")
    (tmp_path / ".partial-mine").mkdir()
    code = f"""if True:
        import os
        from navgpt_lite.files import Path, replacing
        with replacing(Path({str(tmp_path / "out")!r})) as draft:
            draft.mkdir()
            {moment}{"lambda *_: " * bool(moment)}os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    assert len(list(tmp_path.glob(".partial-*"))) == 2
    with replacing(tmp_path / "other") as draft:
        draft.touch()
    assert sorted(os.listdir(tmp_path)) == [".partial-mine", "other", "out"]
    assert (tmp_path / "out/tiles").read_text() == "old"


def test_a_write_in_progress_is_left_alone(tmp_path):
    with replacing(tmp_path / "slow") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "quick") as quick:
            quick.touch()
    assert (tmp_path / "slow").read_text() == "slow"


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_a_full_disk_names_the_file(tmp_path, kind):
    with (
        pytest.raises(UserError, match=r"could not write .*roads\.gpkg: No space left"),
        replacing(tmp_path / "roads.gpkg"),
    ):
        raise kind(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not os.listdir(tmp_path)
