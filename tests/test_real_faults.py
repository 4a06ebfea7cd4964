"""Files that other programs wrote build the same tiles, and give the same maps, as clean twins."""

import pytest
from geodata import captions_of

from navgpt_lite import build_dataset
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.mapping.region import KnownMap, MapOptions
from navgpt_lite.roads.conflation import KnownLines, conflate
from navgpt_lite.roads.geometry import length
from navgpt_lite.roads.types import Road, TileSpec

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


# A known map, the same roads in another form, and the layers of that.
KNOWN_TWINS = [
    ("overture/x_tunnel.osm", "overture/overture_tunnel.parquet", None),
    ("overture/overture_mw.parquet", "tiger/tiger.shp", None),
    ("osmnx-partial-tunnel/passage.osm", "osmnx-partial-tunnel/osmnx.graphml", None),
    ("ways-without-nodes/plain.osm", "overpass-json/overpass.json", None),
    ("ways-without-nodes/plain.osm", "kmz-folders/folders.kmz", ["Paved", "Gravel"]),
]


@pytest.mark.parametrize(("clean", "other", "layer"), KNOWN_TWINS)
def test_a_known_map_in_another_form_is_completed_as_its_twin(shared, clean, other, layer):
    root = shared / "data/faults/open"
    with open_scene(root / "tiger/s.tif", TileSpec()) as scene:
        plain = KnownMap(MapOptions([root / "ways-without-nodes/plain.osm"]), [scene]).on(scene)
    drawn = [Road(road.line[:, ::-1]) for road in plain]  # they cross the map everywhere

    def completed(path, layer=None):
        known = KnownMap(MapOptions([root / path], layer), [scene]).on(scene)
        roads, junctions = conflate(drawn, KnownLines(known, 8), overpasses=False)
        return len(roads), len(junctions), round(sum(length(road.line) for road in roads), -1)

    assert completed(other, layer) == completed(clean)
