"""Tiles, splits and the dataset folder."""

import itertools
import json
import re

import datasets
import numpy as np
import pytest
import shapely
from affine import Affine
from geodata import (
    ORIGIN,
    ROADS,
    TILE_PX,
    captions_of,
    draw_mask,
    draw_scene,
    share_on_roads,
    write_geojson,
    write_raster,
)
from painted import caption_of
from PIL import Image

from navgpt_lite.cli import main
from navgpt_lite.dataset import scenes
from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.scenes import dihedral, dihedral_pixels, tile_roads
from navgpt_lite.dataset.storage import MANIFEST, open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import apply
from navgpt_lite.imagery.scene import open_scene, overlaps
from navgpt_lite.roads.types import TileSpec, lines_of


@pytest.fixture
def build(tmp_path):
    """Build `out` from a scene and its roads, with any option changed."""
    defaults = {
        "images": write_raster(tmp_path / "scene.tif", draw_scene()),
        "roads": write_geojson(tmp_path / "roads.geojson"),
        "out": tmp_path / "out",
        "tile_size": TILE_PX,
        "crops": 3,
    }
    return lambda **options: build_dataset(**defaults | options)


def load(summary):
    return datasets.load_dataset(str(summary.out), cache_dir=str(summary.out.parent / "cache"))


def area_shares(summary):
    return {name: counts.area_share for name, counts in summary.splits.items()}


def footprints(split):
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * TILE_PX
    return shapely.union_all(
        [shapely.Polygon(apply(Affine(*t), corners)) for t in split["transform"]]
    )


def test_the_command_needs_no_other_flag_and_sums_up(tmp_path, capsys):
    roads = [road * 2 for road in ROADS]
    Image.fromarray(draw_scene(roads, 512)).save(tmp_path / "a.png")
    Image.fromarray(draw_mask(roads, 512)).save(tmp_path / "b.png")
    paths = ["--images", tmp_path / "a.png", "--masks", tmp_path / "b.png", "--out", tmp_path / "d"]
    assert main(["build", *map(str, paths)]) == 0
    dataset = open_dataset(tmp_path / "d")
    assert dataset.splits == ["train", "validation", "test"]
    assert (dataset.tile.size_px, dataset.tile.resolution_m) == (224, None)
    assert all(any(s.roads for s in dataset.split(name).samples) for name in dataset.splits)
    assert "validation" in capsys.readouterr().out
    assert (np.array(Image.open(tmp_path / "d/contact_sheet.png")) == (255, 157, 0)).all(2).any()


def test_labels_and_places_follow_the_pixels_through_crops_and_turns(build):
    summary = build(split="train")
    assert share_on_roads(open_dataset(summary.out).split("train")) > 0.97
    rows, scene = load(summary)["train"], draw_scene()
    assert len({name.partition("_t")[2] for name in rows["image_id"]}) == 8
    for row in rows:
        x, y = map(int, ~ORIGIN @ Affine(*row["transform"]) @ (3.5, 10.5))
        assert row["image"].getpixel((3, 10)) == tuple(scene[y, x])
        assert caption_of([np.array(road) for road in row["roads"]]) == row["caption"]


@pytest.mark.parametrize("symmetry", range(8))
def test_a_turn_moves_points_as_it_moves_pixels(symmetry):
    pixels = np.arange(25).reshape(5, 5)
    x, y = dihedral(symmetry, 5) @ (1.5, 0.5)
    assert dihedral_pixels(pixels, symmetry)[int(y), int(x)] == pixels[0, 1]


def test_slivers_are_dropped_and_bridges_are_not_junctions():
    sliver, across, down = np.array(
        [[(-1, 2), (2, -1)], [(0, 30), (64, 30)], [(20, 0), (20, 64)]], float
    )
    roads = tile_roads([sliver, across, down], 0, 0, 0, 64, [])
    assert [road.line.tolist() for road in roads] == [[[20, 0], [20, 63]], [[0, 30], [63, 30]]]


@pytest.mark.parametrize("seed", range(3))
def test_splits_share_no_ground_even_where_scenes_overlap(build, tmp_path, seed):
    shifted = write_raster(
        tmp_path / "b.tif", draw_scene()[20:, 30:], ORIGIN @ Affine.translation(30, 20)
    )
    splits = load(build(images=[tmp_path / "scene.tif", shifted], seed=seed))
    assert list(splits) == ["train", "validation", "test"]
    for a, b in itertools.combinations(map(footprints, splits.values()), 2):
        assert (a & b).area == 0


def test_only_training_tiles_are_cropped_and_turned(build):
    grid = {f"scene_{x}_{y}" for x in range(0, 256, 64) for y in range(0, 256, 64)}
    assert set(captions_of(build(split="test", complete=True).out)) == grid
    dataset = open_dataset(build().out)
    assert {*dataset.split("test").ids, *dataset.split("validation").ids} < grid


@pytest.mark.parametrize(("asked", "share"), [(None, 0.15), (0.4, 0.4), (0, 0)])
def test_the_empty_share_is_settable(build, asked, share):
    counts = build(split="train", tile_size=32, empty_share=asked, crops=2, complete=True).splits[
        "train"
    ]
    assert counts.empty / counts.tiles == pytest.approx(share, abs=0.01)
    assert counts.tiles == pytest.approx(2 * 64, rel=0.2)


def test_a_small_input_is_cropped_more_and_holds_out_whole_chips(build, tmp_path, monkeypatch):
    monkeypatch.setattr("navgpt_lite.dataset.scenes.ENOUGH_TILES", 400)
    for index in range(22):
        write_raster(tmp_path / f"chips/{index}.tif", draw_scene()[:110, :90], None, None)
        write_geojson(tmp_path / f"roads/{index}.geojson", ROADS)
    summary = build(images=tmp_path / "chips", roads=tmp_path / "roads", crops=None)
    assert [counts.images for counts in summary.splits.values()] == [18, 2, 2]
    assert summary.splits["train"].tiles == pytest.approx(400 * 18 / 22, abs=2)
    assert area_shares(summary) == pytest.approx(
        {"train": 9 / 11, "validation": 1 / 11, "test": 1 / 11}
    )


@pytest.mark.parametrize("split", ["test", "train"])
def test_tiles_cover_an_image_to_its_far_edges(build, tmp_path, split):
    chip = write_raster(tmp_path / "chip.tif", draw_scene()[:110, :150])
    summary = build(images=chip, split=split, complete=True)
    assert footprints(load(summary)[split]).area == 110 * 150
    assert area_shares(summary) == {split: 1} and "no tile" not in str(summary)


def test_the_summary_accounts_for_the_ground_that_no_tile_shows(build):
    summary = build(complete=True, empty_share=0, crops=0)
    shown = {name: footprints(split).area / 256**2 for name, split in load(summary).items()}
    assert area_shares(summary) == pytest.approx(shown) and sum(shown.values()) < 0.9
    assert re.search(f"in no tile +{1 - sum(shown.values()):.0%}", str(summary))


def test_most_spacenet_chips_train(shared, tmp_path):
    folder = shared / "data/spacenet"
    summary = build_dataset(folder / "rgb", tmp_path / "out", roads=folder / "roads", crops=4)
    assert summary.splits["train"].images >= 17


def test_nodata_gives_no_tiles_and_no_labels(build, tmp_path):
    pixels = draw_scene()
    pixels[:, 123:] = 255
    masks = write_raster(tmp_path / "mask.tif", draw_mask())
    summary = build(
        images=write_raster(tmp_path / "a.tif", pixels), roads=None, masks=masks, split="x"
    )
    tiles = open_dataset(summary.out).split("x")
    assert {name.split("_")[1] for name in tiles.ids} == {"0", "64"}
    edge = lines_of(tiles.samples[tiles.ids.index("a_64_0")].roads)
    assert max(road[:, 0].max() for road in edge) in (58, 59)


def test_blocks_and_workers_do_not_change_the_grid(build, monkeypatch):
    whole = captions_of(build(split="test").out)
    monkeypatch.setattr(scenes, "BLOCK_PX", TILE_PX)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    assert captions_of(build(split="test").out) == whole


def test_deep_imagery_is_read_at_prediction_as_it_was_built(build, tmp_path):
    path = write_raster(tmp_path / "deep.tif", draw_scene().astype(np.uint16) * 8)
    dataset = open_dataset(build(images=path, split="x", bands=(3, 2, 1), complete=True).out)
    dim_corner = draw_scene()[64:128, :64].astype(np.uint16) * 8  # no road, so another range
    tiles = dataset.split("x")
    with open_scene(dim_corner, dataset.tile) as scene:
        assert np.array_equal(
            scene.read(0, 0, 64, 64)[0], tiles.image(tiles.ids.index("deep_0_64"))
        )


def test_a_build_is_seeded_and_a_rebuild_is_never_stale(build):
    def built(seed):
        summary = build(seed=seed)
        tiles = open_dataset(summary.out).split("train")
        assert list(load(summary)["train"]["image_id"]) == tiles.ids
        return tiles.fingerprint

    assert built(0) == built(0) != built(1)


def test_a_failed_build_leaves_the_earlier_dataset_whole(build, tmp_path, monkeypatch):
    before = captions_of(build().out)

    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("navgpt_lite.dataset.storage.contact_sheet", fail)
    with pytest.raises(OSError, match="full"):
        build(seed=1)
    assert captions_of(tmp_path / "out") == before and not list(tmp_path.glob(".partial*"))


def test_files_of_the_user_are_never_replaced(build, tmp_path):
    with pytest.raises(UserError, match="which build did not write"):
        build(out=tmp_path)
    out = build().out
    for mine in "notes.txt", "data/train-more.parquet":
        (out / mine).write_text("mine")
        with pytest.raises(UserError, match=f"would delete .*{mine}"):
            build()
        (out / mine).unlink()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_size": 0}, "tile_size="),
        ({"tile_size": 512}, "too small"),
        ({"resolution_m": float("nan")}, "resolution_m="),
        ({"empty_share": 40}, "empty_share="),
        ({"split": "../x"}, "split="),
        ({"bands": (5, 3, 2)}, "cannot name band 5"),
        ({"crs": "utm"}, "names no CRS"),
    ],
)
def test_a_bad_option_is_named(build, options, message):
    with pytest.raises(UserError, match=message):
        build(**options)


def test_the_command_names_a_flag_where_the_api_names_a_keyword(capsys):
    assert (
        main(["build", "--images", "a", "--masks", "b", "--out", "c", "--empty-share", "40"]) == 1
    )
    assert "--empty-share is from" in capsys.readouterr().err


def test_a_dataset_names_a_missing_split_and_a_newer_or_damaged_manifest(build):
    out = build(split="test").out
    with pytest.raises(UserError, match="Its splits: test"):
        open_dataset(out).split("train")
    (out / MANIFEST).write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="format_version 3"):
        open_dataset(out)
    for text in (json.dumps({"format_version": 1, "tile": {"size_px": 10**9}}), "[" * 9999):
        (out / MANIFEST).write_text(text)
        with pytest.raises(UserError, match="is damaged"):
            open_dataset(out)


def test_a_dataset_on_the_hub_opens_by_its_id(build, hub):
    out = build().out
    hub.add("datasets/someone/roads", out)
    assert captions_of("someone/roads") == captions_of(out)
    assert open_dataset("someone/roads").tile == open_dataset(out).tile
    with pytest.raises(UserError, match="neither a folder nor a dataset"):
        open_dataset("someone/nothing")


def test_the_manifest_says_where_the_training_tiles_lie(build, tmp_path):
    east = write_raster(tmp_path / "east.tif", draw_scene(), ORIGIN @ Affine.translation(256, 0))
    own, other = (
        open_scene(path, TileSpec()).provenance for path in (tmp_path / "scene.tif", east)
    )
    trained = open_dataset(build(crops=0).out).provenance
    assert overlaps(trained, own) and not overlaps(trained, other)
    assert open_dataset(build(split="test").out).provenance == ()


def test_a_rebuild_keeps_an_edited_card(build):
    card = build(split="test").out / "README.md"
    card.write_text(edited := card.read_text() + "Licence: CC BY 4.0")
    with pytest.raises(UserError, match=r"README.* has been edited"):
        build()
    assert card.read_text() == edited


def test_options_for_training_tiles_are_said_to_do_nothing_in_another_split(build, caplog):
    build(split="train", crops=1)
    assert "choose training tiles" not in caplog.text
    build(split="test", crops=1)
    assert "choose training tiles, so test keeps every one" in caplog.text
