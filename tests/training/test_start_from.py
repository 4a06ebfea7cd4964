"""LoRA on the encoder, and going on from a trained model."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from painted import lines
from training_runs import ROADS, SIZE_PX, command, paint, saved_weights, write_tiles

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.adapters.merging import merge_model
from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, open_dataset, write_dataset
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.geometry import degrees
from navgpt_lite.roads.types import LabelSpec, Prediction, Road, Sample, TileSpec, lines_of
from navgpt_lite.training.plan import starting_model
from navgpt_lite.training.run import add_pseudo_labels

pytestmark = pytest.mark.usefixtures("float32")
IMAGE = paint(ROADS[0], "green")


def classed(folder, value, size_px=SIZE_PX):
    sample = Sample([Road(np.array(ROADS[0][0], float), attributes={"highway": value})])
    rows = [("train", make_row("a", IMAGE, sample, ""))]
    write_dataset(folder, TileSpec(size_px), rows, LabelSpec({"highway": (value, "road")}))
    return folder


def features(model):
    return model.encoder([IMAGE], ["patches"])["patches"]


@pytest.mark.parametrize("encoder", ["dinov2", "resnet"])
def test_encoder_lora_is_trained_saved_and_merged(tiny, tmp_path, encoder):
    data, output = write_tiles(tmp_path / "tiles"), tmp_path / "run"
    keys = [f"model.encoder={getattr(tiny, encoder)}", "model.encoder_lora_rank=2"]
    assert main(command(tiny, data, output, *keys, "train.learning_rate=0.02")) == 0
    tuned = load_model(output)
    frozen = tuned.encoder.load()
    pairs = zip(
        frozen.state_dict().items(), tuned.encoder.network.state_dict().values(), strict=True
    )
    changed = [name for (name, before), after in pairs if not torch.equal(before, after)]
    assert len(changed) > 5 and not any("running" in name or "norm" in name for name in changed)

    resumed = starting_model(ModelRecipe(start_from=str(output)), open_dataset(data))(True)
    merged = load_model(merge_model(output, tmp_path / "merged"))
    for other in (resumed, merged):
        torch.testing.assert_close(features(other), features(tuned), atol=1e-3, rtol=1e-3)


def test_a_run_goes_on_from_a_model_with_its_bases_and_keeps_what_it_knew(tiny, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    keys = ["model.encoder_lora_rank=0", "train.max_steps=2"]
    assert main(command(tiny, classed(tmp_path / "a", "track"), first, *keys)) == 0
    keys = [f"model.start_from={first}", "model.encoder_lora_rank=2", "train.learning_rate=1e-9"]
    keys += [f"output={second}", "train.max_steps=1"]
    assert main(["train", "coords", f"data.path={classed(tmp_path / 'b', 'primary')}", *keys]) == 0

    before, after = saved_weights(first), saved_weights(second)
    for name, weight in before.items():
        torch.testing.assert_close(after[name][: len(weight)], weight)
    assert len(after) > len(before)
    assert load_model(second).labels.attributes == {"highway": ("track", "road", "primary")}
    assert json.loads((second / "navgpt_lite.json").read_text())["model"]["start_from"] == "first"

    other = [f"data.path={classed(tmp_path / 'c', 'track', 64)}", f"output={tmp_path / 'third'}"]
    assert main(["train", "cpu", keys[0], *other]) == 1
    assert "--tile-size 56" in capsys.readouterr().err


def test_a_sure_road_that_the_labels_lack_is_kept_and_joined_to_them(tmp_path):
    tiles = open_dataset(write_tiles(tmp_path / "tiles")).split("train")
    link, doubtful, again = lines([(30, 13), (30, 39)], [(10, 15), (10, 42)], [(0, 15), (55, 10)])
    drawn = Prediction([Road(link, 0.9), Road(doubtful, 0.4), Road(again, 0.9)])
    model = Mock(tile=TileSpec(224), labels=LabelSpec(), draw=lambda images, prompts: [drawn])
    add_pseudo_labels(model, tiles, [2])
    taught = degrees(lines_of(tiles.samples[2].roads))
    assert sorted(taught.values()) == [1, 1, 1, 1, 3, 3]


def test_the_starting_model_is_scored_on_the_same_true_labels(tiny, tmp_path, capsys, monkeypatch):
    data, first = write_tiles(tmp_path / "tiles"), tmp_path / "first"
    assert main(command(tiny, data, first, "train.max_steps=1")) == 0
    monkeypatch.setattr("navgpt_lite.training.run.add_pseudo_labels", added := Mock())
    keys = f"model.start_from={first}", "train.max_steps=1", "train.learning_rate=1e-12"
    capsys.readouterr()
    assert main(command(tiny, data, tmp_path / "second", *keys)) == 0
    after, before = (line for line in capsys.readouterr().out.splitlines() if " tiles: " in line)
    assert before.startswith("The starting model") and before.split(":")[1] == after.split(":")[1]
    assert [call.args[1].ids[0] for call in added.call_args_list] == ["train0"]


def test_the_new_model_takes_the_datasets_resolution(tiny, tmp_path):
    rows = [("train", make_row("a", IMAGE, Sample([]), ""))]
    for name, resolution_m in (("first", 1.0), ("second", 0.74)):
        write_dataset(data := tmp_path / f"{name}-tiles", TileSpec(SIZE_PX, resolution_m), rows)
        keys = [f"model.start_from={tmp_path / 'first'}"] * (name == "second")
        assert main(command(tiny, data, tmp_path / name, "train.max_steps=1", *keys)) == 0
        assert load_model(tmp_path / name).tile.resolution_m == resolution_m


def test_what_the_model_draws_on_validation_tiles_is_printed_and_recorded(tiny, tmp_path, capsys):
    argv = command(tiny, write_tiles(tmp_path / "tiles"), tmp_path / "run", "train.max_steps=1")
    assert main([*argv, "train.batch_size=4", "train.learning_rate=1e-9"]) == 0
    record = json.loads((tmp_path / "run" / "navgpt_lite.json").read_text())
    f1, printed = record["training"]["validation_scores"]["f1"], capsys.readouterr().out
    assert f1 < 0.3 and f"F1 {f1:.2f}" in printed and "not ready to map" in printed


def test_cached_paint_is_not_combined_with_labels_that_come_later(tiny, tmp_path, capsys):
    data, first = write_tiles(tmp_path / "tiles"), tmp_path / "first"
    assert main(command(tiny, data, first, "train.max_steps=1")) == 0
    keys = f"model.start_from={first}", "train.paint_roads=true", "--dry-run"
    argv = command(tiny, data, tmp_path / "second", *keys)
    assert main(argv) == 1
    assert "Set train.pseudo_labels=false" in capsys.readouterr().err
    for fix in "train.pseudo_labels=false", "model.encoder_lora_rank=2":
        assert main([*argv, fix]) == 0
