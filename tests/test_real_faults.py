"""Files that other programs wrote build the same tiles as their clean twins."""

import pytest
from geodata import captions_of

from navgpt_lite import build_dataset

SMALL, WHOLE = {"tile_size": 64}, {"complete": True}
# A folder, the options of both builds, and then each one's image and labels.
TWINS = [
    ("mask-classes", {}, "scene.tif m.png", "scene.tif m100.png 100"),
    ("mask-classes", {}, "scene.tif m.png", "scene.tif mc.png #ffff00"),
    ("late-alpha", SMALL | {"bands": (3, 2, 1)}, "odm0.tif r.geojson", "odm.tif r.geojson"),
    ("exif", SMALL, "p.png ex_mask.png", "ex.jpg ex_mask.png"),
    ("dropped-roads", WHOLE, "scene.tif r.geojson", "scene.tif twofolders.zip"),
    ("dropped-roads", WHOLE, "scene.tif r.geojson", "scene.tif two"),
    ("dropped-roads", WHOLE, "scene.tif r.geojson", "scene.tif mixed.geojson"),
    ("osm", SMALL, "s.tif plain.osm", "s.tif edited.osm"),
    ("osm", SMALL, "s.tif sorted.osm", "s.tif negative.osm"),
    ("degenerate-lines", SMALL, "s.tif r.geojson", "s.tif zero.geojson"),
    ("antimeridian", SMALL, "am.tif am.gpkg", "am.tif am2.geojson"),
    ("shapefile-encoding", SMALL, "s.tif r.geojson", "s.tif gbk.shp"),
    ("road-formats", WHOLE, "scene.tif r.geojson", "scene.tif r.osm.bz2"),
    ("road-formats", WHOLE, "scene.tif r.geojson", "scene.tif r.gdb"),
    ("road-formats", WHOLE, "scene.tif r.geojson", "scene.tif r.parquet"),
    ("mask-palette", SMALL, "p.png voc.png", "p.png robo.png"),
    ("mask-nodata-background", SMALL, "s.tif m.tif", "s.tif mnd.tif"),
    ("tile-folders", SMALL, "p.png voc.png", "sl/images sl/labels"),
]


@pytest.mark.parametrize(("folder", "options", "clean", "faulty"), TWINS)
def test_a_faulty_file_builds_as_its_twin(shared, tmp_path, folder, options, clean, faulty):
    def built(image, labels, *values):
        root = shared / "data/faults" / folder
        kind = "masks" if labels.endswith((".png", ".tif", "labels")) else "roads"
        given = {kind: root / labels, "road_values": values, "split": "test", **options}
        return sorted(
            captions_of(build_dataset(root / image, tmp_path / "out", **given).out).values()
        )

    assert built(*faulty.split()) == built(*clean.split())
