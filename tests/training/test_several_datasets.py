"""`data.path=[A,B]`."""

import signal
from collections import Counter

import pytest
import torch
from training_runs import SIZE_PX, command, paint, saved_weights, write_tiles

from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, open_dataset, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.recipe import TrainRecipe, load_recipe
from navgpt_lite.roads.types import LabelSpec, Sample, TileSpec
from navgpt_lite.training.loop import Monitor
from navgpt_lite.training.plan import Mixture


def empty_tiles(folder, count, resolution_m=None, **labels):
    row = make_row(folder.name, paint([], "green"), Sample([]), "")
    rows = [(split, row) for split in ("train", "validation") for _ in range(count)]
    write_dataset(folder, TileSpec(SIZE_PX, resolution_m), rows, LabelSpec(**labels))
    return open_dataset(folder)


@pytest.mark.parametrize("favour_roads", [False, True])
def test_each_dataset_has_an_equal_share_of_training_and_of_validation(tmp_path, favour_roads):
    large, small = empty_tiles(tmp_path / "large", 200), empty_tiles(tmp_path / "small", 20)
    for datasets, share in ([large, small], 1 / 2), ([small, large, small], 2 / 3):
        data = Mixture(datasets)
        schedule = data.schedule(TrainRecipe(max_steps=110, favour_roads=favour_roads), seed=0)
        drawn = [data.train.ids[tile] for step in range(110) for tile in schedule.batch(step)]
        assert drawn.count("small") / len(drawn) == pytest.approx(share, abs=0.01)
        validated = Counter(data.validation.ids[tile] for tile in schedule.validated())
        assert validated == {"large": 16, "small": 16}


def test_the_model_learns_every_datasets_attributes_at_the_scale_that_is_stated(tmp_path):
    first = empty_tiles(tmp_path / "a", 1, attributes={"highway": ("track",)}, complete=True)
    second = empty_tiles(tmp_path / "b", 1, 0.5, attributes={"highway": ("primary", "track")})
    data = Mixture([first, second])
    assert data.labels == LabelSpec({"highway": ("track", "primary")}, complete=False)
    assert data.tile.resolution_m == 0.5
    with pytest.raises(UserError, match=r"b has tiles of 56 px at 0.5 m, but .*c has .* at 1 m"):
        Mixture([second, empty_tiles(tmp_path / "c", 1, 1.0)])


@pytest.mark.parametrize("value", ["[]", "null"])
def test_no_dataset_at_all_is_refused_in_one_line(value):
    with pytest.raises(UserError, match=r"\A[^\n]*data.path cannot be[^\n]*\Z"):
        load_recipe("cpu", [f"data.path={value}"])


def test_a_run_on_two_datasets_resumes_exactly_and_only_with_the_same_shares(
    tiny, tmp_path, monkeypatch, capsys
):
    a, b = write_tiles(tmp_path / "a"), write_tiles(tmp_path / "b", "brown", ["train"])
    assert main(command(tiny, f"[{a},{b}]", tmp_path / "whole")) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "trained", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert main(command(tiny, f"[{a},{b}]", tmp_path / "run")) == 130
    assert main(command(tiny, f"[{a},{b},{b}]", tmp_path / "run")) == 1
    assert "the datasets' shares" in capsys.readouterr().err
    assert main(command(tiny, f"[{a}, {b}]", tmp_path / "run")) == 0
    resumed, whole = saved_weights(tmp_path / "run"), saved_weights(tmp_path / "whole")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_dataset_without_training_tiles_is_named(tmp_path):
    held_out = open_dataset(write_tiles(tmp_path / "held_out", splits=["test"]))
    with pytest.raises(UserError, match="held_out has no training tiles"):
        Mixture([empty_tiles(tmp_path / "a", 1), held_out])
