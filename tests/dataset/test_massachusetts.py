"""The dataset named `massachusetts`, from a server on the loopback with the publisher's layout."""

import io
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from geodata import ROADS, draw_mask, draw_scene, share_on_roads, write_raster
from PIL import Image

from navgpt_lite.cli import main
from navgpt_lite.dataset import massachusetts
from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError

NAMES = {
    "train": ["10078660_15", "10078675_15", "10078690_15"],
    "valid": ["10228690_15"],
    "test": ["10378780_15"],
}
SIDE_PX = 3 * 224
STREETS = [road * 1.7 for road in ROADS]  # they reach four of the nine tiles


@pytest.fixture
def publisher(server, tmp_path, monkeypatch):
    mask, server.files = io.BytesIO(), {}
    Image.fromarray(draw_mask(STREETS, SIDE_PX)).save(mask, "TIFF")
    for split, names in NAMES.items():
        links = [f'<a href="{server.root}/elsewhere/{n}.tiff">{n}.tiff</a><br>' for n in names]
        server.files[f"/{split}/sat/index.html"] = "\n".join(links).encode()
        for name in names:
            place = Affine(1, 0, int(name[:4]) * 100, 0, -1, int(name[4:8]) * 100)
            image = write_raster(
                tmp_path / "a.tif", draw_scene(STREETS, SIDE_PX), place, "EPSG:26986"
            )
            server.files[f"/{split}/sat/{name}.tiff"] = image.read_bytes()
            server.files[f"/{split}/map/{name}.tif"] = mask.getvalue()
    server.status = lambda path: (200, {}, server.files[path]) if path in server.files else 404
    monkeypatch.setenv(massachusetts.URL_VARIABLE, server.root)
    monkeypatch.setattr(massachusetts, "DEFAULT_TRAINING_SCENES", 1)
    monkeypatch.setattr("navgpt_lite.dataset.scenes.ENOUGH_TILES", 1)
    monkeypatch.chdir(tmp_path)
    return server


def scenes_of(dataset, split):
    return {name[:11] for name in dataset.split(split).ids}


def test_it_says_size_and_terms_first_keeps_the_official_splits_and_is_cached(publisher, caplog):
    caplog.set_level("INFO", "navgpt_lite")
    said, reply = [], publisher.status
    publisher.status = lambda path: said.append(caplog.text) or reply(path)
    dataset = open_dataset("massachusetts")
    assert all(words in said[0] for words in ("576.0 MB", "no licence", "massachusetts-all"))
    assert "lists only 1 of 49 scenes" in caplog.text
    assert (dataset.tile.size_px, dataset.tile.resolution_m) == (224, 1)
    assert len(scenes_of(dataset, "train") & set(NAMES["train"])) == 1
    assert scenes_of(dataset, "validation") == set(NAMES["valid"])
    assert scenes_of(dataset, "test") == set(NAMES["test"])
    for tiles in map(dataset.split, dataset.splits):
        assert np.mean([not one.roads for one in tiles.samples]) == pytest.approx(0.4, abs=0.05)
        assert share_on_roads(tiles) > 0.95
    assert not any("_t" in name for name in dataset.split("test").ids)
    publisher.requests.clear()
    assert open_dataset("massachusetts") == dataset and not publisher.requests


def test_only_what_is_needed_is_fetched_and_a_larger_part_reuses_it(publisher):
    assert open_dataset("massachusetts", ["test"]).splits == ["test"]
    assert all(path.startswith("/test/") for path in publisher.requests)
    two = scenes_of(open_dataset("massachusetts-2", ["train"]), "train")
    everything = scenes_of(open_dataset("massachusetts-all", ["train"]), "train")
    assert len(two) == 2 and everything == set(NAMES["train"])
    assert {count for path, count in publisher.requests.items() if ".tif" in path} == {1}
    with pytest.raises(UserError, match="no split 'valid'"):
        open_dataset("massachusetts", ["valid"])


@pytest.mark.parametrize(("damage", "cause"), [(0, "HTTP 404"), (-999, "not a whole image")])
def test_a_failed_download_keeps_nothing_broken_and_resumes(publisher, damage, cause):
    path = "/test/map/10378780_15.tif"
    whole = publisher.files.pop(path)
    publisher.files |= {path: whole[:damage]} if damage else {}
    with pytest.raises(UserError, match=f"{cause}.*same command resumes"):
        open_dataset("massachusetts", ["test"])
    publisher.files[path] = whole
    assert len(open_dataset("massachusetts", ["test"]).split("test"))
    assert publisher.requests["/test/sat/10378780_15.tiff"] == 1


def test_a_page_that_is_not_the_index_is_an_error(publisher):
    publisher.files["/test/sat/index.html"] = b"<p>Sign in to use this network</p>"
    with pytest.raises(UserError, match="lists no images"):
        open_dataset("massachusetts", ["test"])


def test_the_users_own_dataset_of_that_name_comes_first(publisher):
    mask = write_raster(Path("mask.tif"), draw_mask())
    build_dataset(write_raster(Path("b.tif"), draw_scene()), "massachusetts", masks=mask, split="x")
    assert open_dataset("massachusetts").splits == ["x"] and not publisher.requests


def test_a_wrong_model_is_reported_before_its_test_tiles_are_fetched(publisher, hub):
    assert main(["evaluate", "nobody/nothing", "--data", "massachusetts"]) == 1
    assert not publisher.requests


def test_a_recipe_with_no_data_trains_on_it_and_evaluates(publisher, stocked_hub, capsys):
    assert main(["train", "presence", "train.max_steps=1", "model.four_bit=false"]) == 0
    assert "evaluate runs/presence --data massachusetts" in capsys.readouterr().out
    assert main(["evaluate", "runs/presence", "--data", "massachusetts"]) == 0
    assert "Table 1" in capsys.readouterr().out


@pytest.mark.parametrize("data", ["massachusetts", "synthetic", "[synthetic,massachusetts-2]"])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_wrong_base_is_reported_before_any_data_is_made(
    publisher, stocked_hub, monkeypatch, capsys, data, flags
):
    monkeypatch.setattr("navgpt_lite.dataset.synthetic.synthetic_dataset", pytest.fail)
    assert main(["train", "coords", f"data.path={data}", "model.lm=nobody/nothing", *flags]) == 1
    assert "nobody/nothing" in capsys.readouterr().err
    assert not publisher.requests and not Path("runs").exists()


def test_a_dry_run_fetches_nothing(publisher, stocked_hub, capsys):
    assert main(["train", "coords", "--dry-run"]) == 1
    assert "does not fetch massachusetts" in capsys.readouterr().err and not publisher.requests
