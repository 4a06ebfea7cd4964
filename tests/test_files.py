from pathlib import Path

import pytest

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
