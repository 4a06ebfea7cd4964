"""`--aoi`: labelled ground that is stated."""

import json

import numpy as np
import pytest
import shapely
from geodata import (
    ROADS,
    TILE_PX,
    captions_of,
    draw_mask,
    draw_scene,
    on_map,
    share_on_roads,
    write_geojson,
    write_raster,
)

from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.roads.captions import NO_ROADS


def write_area(path, area, in_pixels=False):
    path.parent.mkdir(exist_ok=True)
    area = area if in_pixels else shapely.transform(area, lambda points: on_map([points])[0])
    path.write_text(json.dumps(area.__geo_interface__))
    return path


def shown_px(tiles):
    return sum(tiles.image(index).any(axis=2).sum() for index in range(len(tiles)))


@pytest.fixture
def build(tmp_path):
    defaults = {
        "images": write_raster(tmp_path / "scene.tif", draw_scene()),
        "roads": write_geojson(tmp_path / "roads.geojson"),
        "out": tmp_path / "out",
        "tile_size": TILE_PX,
        "split": "test",
    }
    return lambda **options: open_dataset(build_dataset(**defaults | options).out)


def test_the_area_is_labelled_beyond_the_roads_and_nothing_else_is(build, tmp_path):
    roads = write_geojson(tmp_path / "one.geojson", on_map()[:1])
    dataset = build(roads=roads, aoi=write_area(tmp_path / "a.json", shapely.box(0, 0, 128, 192)))
    captions = captions_of(dataset.name)
    assert set(captions) == {f"scene_{x}_{y}" for x in (0, 64) for y in (0, 64, 128)}
    assert captions["scene_64_128"] == NO_ROADS and not dataset.labels.complete


@pytest.mark.parametrize("labels", ["roads", "masks"])
def test_ground_outside_the_area_is_black_and_has_no_roads(build, tmp_path, labels):
    area = shapely.Polygon([(0, 0), (256, 0), (0, 256)])
    mask = {"roads": None, "masks": write_raster(tmp_path / "mask.tif", draw_mask())}
    options = mask if labels == "masks" else {}
    tiles = build(aoi=write_area(tmp_path / "a.json", area), **options).split("test")
    assert shown_px(tiles) == pytest.approx(area.area, rel=0.01)
    assert share_on_roads(tiles) > 0.97


def test_an_area_smaller_than_a_tile_trains_whole_in_every_orientation(build, tmp_path):
    dataset = build(aoi=write_area(tmp_path / "a.json", shapely.box(70, 35, 110, 70)), split=None)
    tiles = dataset.split("train")
    assert dataset.splits == ["train"] and shown_px(tiles) == 8 * 40 * 35
    assert all(len(sample.roads) == 3 for sample in tiles.samples)


def test_images_with_no_georeferencing_take_areas_in_their_own_pixels(build, tmp_path):
    for name in "abc":
        write_raster(tmp_path / f"images/{name}.tif", draw_scene(), None, None)
        write_geojson(tmp_path / f"labels/{name}.geojson", ROADS)
    write_area(tmp_path / "areas/a.geojson", shapely.box(0, 0, 64, 64), in_pixels=True)
    write_area(tmp_path / "areas/b.geojson", shapely.box(192, 50, 256, 114), in_pixels=True)
    inputs = {"images": tmp_path / "images", "roads": tmp_path / "labels"}
    assert build(aoi=tmp_path / "areas", **inputs).split("test").ids == ["a_0_0", "b_192_50"]
    assert len(build(aoi="0,0,256,64", **inputs).split("test")) == 3 * 4


@pytest.mark.parametrize(
    ("box", "message"),
    [((900, 0, 999, 99), "covers no part of scene"), ((9, 9, 12, 12), "aoi= is too small")],
)
def test_an_area_that_gives_no_tile_is_named(build, tmp_path, box, message):
    with pytest.raises(UserError, match=message):
        build(aoi=write_area(tmp_path / "a.json", shapely.box(*box)))


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_gives_sound_tiles_or_a_clear_error(build, tmp_path, seed):
    """Points come from a small lattice on the tiles' borders, so lines repeat, touch and vanish."""
    rng = np.random.default_rng(seed)
    lattice = rng.choice([-64, 0, 0.4, 32, 63, 64, 64.5, 128, 256], (2, rng.integers(1, 6)))
    lines = [
        np.column_stack([rng.choice(axis, count) for axis in lattice])
        for count in rng.integers(1, 6, rng.integers(1, 9))
    ]
    lines += [lines[0], lines[0][::-1]]
    properties = [{"kind": [None, "a", "b"][kind]} for kind in rng.integers(3, size=len(lines))]
    in_pixels, options = rng.random() < 0.5, {"split": [None, "test"][seed % 2]}
    if in_pixels:
        options["images"] = write_raster(tmp_path / "plain.tif", draw_scene(), None, None)
    if seed % 3 == 0:
        area = shapely.MultiPoint(np.concatenate(lines)).convex_hull
        options["aoi"] = write_area(tmp_path / "area.json", area, in_pixels)
    path = tmp_path / "a.geojson"
    roads = write_geojson(path, lines if in_pixels else on_map(lines), (), properties)
    try:
        dataset = build(roads=roads, attributes="kind", crops=1, complete=seed % 5 < 2, **options)
    except UserError:
        return
    for name in dataset.splits:
        for road in (road for sample in dataset.split(name).samples for road in sample.roads):
            assert road.line.min() >= 0 and road.line.max() < TILE_PX and np.ptp(road.line, 0).any()
