"""Attributes and overpasses, from a road file to a dataset."""

import numpy as np
import pytest
import shapely
from affine import Affine
from geodata import (
    ORIGIN,
    ROADS,
    TILE_PX,
    draw_mask,
    draw_scene,
    on_map,
    write_geojson,
    write_osm,
    write_raster,
)
from pyarrow import parquet

from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import apply
from navgpt_lite.roads.types import LabelSpec

KINDS = ["main", "main", "street", "track", None]


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr("navgpt_lite.dataset.builder.MIN_CLASSED_ROADS", 1)  # the scene has five
    scene = write_raster(tmp_path / "scene.tif", draw_scene())

    def run(**options):
        options = {"tile_size": TILE_PX, "split": "train", "crops": 2} | options
        return open_dataset(build_dataset(scene, tmp_path / "out", **options).out)

    return run


def test_every_stretch_keeps_its_class_through_crops_and_turns(build, tmp_path):
    properties = [{"kind": kind, "name": "unasked"} for kind in KINDS]
    roads = write_geojson(tmp_path / "a.geojson", properties=properties)
    dataset = build(roads=roads, attributes="kind", complete=True)
    assert dataset.labels == LabelSpec({"kind": ("main", "street", "track")}, complete=True)
    transforms = parquet.read_table(dataset.files["train"])["transform"].to_pylist()
    tree, seen = shapely.STRtree([shapely.LineString(road) for road in ROADS]), set()
    for sample, transform in zip(dataset.split("train").samples, transforms, strict=True):
        for road in sample.roads:
            line = shapely.LineString(apply(~ORIGIN @ Affine(*transform), road.line))
            if line.length > 4:
                kind = KINDS[tree.nearest(line.interpolate(0.5, normalized=True))]
                assert road.attributes == ({"kind": kind} if kind else {})
                seen.add(kind)
    assert seen == set(KINDS)


def test_a_road_is_split_where_its_class_changes(build, tmp_path):
    halves = on_map(np.array([[(0, 30.2), (40.2, 30.2)], [(40.2, 30.2), (256, 30.2)]]))
    roads = write_geojson(tmp_path / "a.geojson", halves, (), [{"lanes": 1}, {"lanes": 2}])
    tile = build(roads=roads, attributes=["lanes"], split="test").split("test").samples[0]
    assert [road.attributes for road in tile.roads] == [{"lanes": 1}, {"lanes": 2}]
    assert (tile.roads[0].line[-1] == tile.roads[1].line[0]).all()
    assert tile.roads[1].line[0].tolist() == pytest.approx([40, 30], abs=1)


def test_openstreetmap_gives_class_surface_and_overpasses_unasked(build, tmp_path):
    tags = [{"highway": "primary", "surface": "asphalt"}, {"highway": "service", "surface": "dirt"}]
    ways = [(road, tags[index % 2]) for index, road in enumerate(on_map())]
    classes = {"highway": ("primary", "service"), "paved": ("paved", "unpaved")}
    assert build(roads=write_osm(tmp_path / "a.osm", ways)).labels == LabelSpec(classes, True)
    assert build(masks=write_raster(tmp_path / "mask.tif", draw_mask())).labels == LabelSpec()


def test_files_that_disagree_on_a_type_agree_on_the_values(build, tmp_path):
    for name, lanes in {"a": 2, "b": "2", "c": 2.0}.items():
        write_geojson(tmp_path / f"roads/{name}.geojson", properties=[{"lanes": lanes}] * 5)
    write_geojson(tmp_path / "roads/empty.geojson", [])
    assert build(roads=tmp_path / "roads", attributes="lanes").labels.attributes == {
        "lanes": ("2",)
    }


@pytest.mark.parametrize(
    ("column", "message"),
    [("name", "'name' has 20 distinct values"), ("kind", "name")],
)
def test_a_column_that_holds_no_classes_is_refused(build, tmp_path, column, message):
    properties = [{"name": f"Street {n}", "blank": None} for n in range(20)]
    roads = write_geojson(tmp_path / "a.geojson", on_map() * 4, (), properties)
    with pytest.raises(UserError, match=message):
        build(roads=roads, attributes=column)


@pytest.mark.parametrize("count", [0, 9])
def test_a_column_with_too_few_values_is_left_out(build, tmp_path, monkeypatch, caplog, count):
    monkeypatch.setattr("navgpt_lite.dataset.builder.MIN_CLASSED_ROADS", 10)
    properties = [{"kind": "track" if n < count else None} for n in range(20)]
    roads = write_geojson(tmp_path / "a.geojson", on_map() * 4, (), properties)
    assert build(roads=roads, attributes="kind").labels.attributes == {}
    assert "Left out 'kind', which has a value on only" in caplog.text
