"""Services and GeoTIFFs on a loopback server, as people name them and as servers behave."""

import io
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
import rasterio.shutil
import shapely
from geodata import UTM, draw_mask, draw_scene, on_map, write_raster
from imagery_server import KEY, WIDE_ROADS, WORLD_M
from PIL import Image

from navgpt_lite.errors import UserError
from navgpt_lite.imagery import web
from navgpt_lite.imagery.pairing import find_images, image_name
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.roads.types import TileSpec

METRE = TileSpec(64, 1.0)
AOI = shapely.box(*on_map([np.array([(100, 400), (750, 120)])])[0].ravel())
ROADS = shapely.MultiLineString(on_map(WIDE_ROADS)) & AOI.buffer(-1e-4)
WMS = f"/wms?key={KEY}&LAYERS=ortho"
PLACEHOLDER = io.BytesIO()
Image.fromarray(draw_mask()).save(PLACEHOLDER, "PNG")


def read(url, aoi=AOI):
    with open_scene(url, METRE, aoi=aoi) as scene:
        return scene, *scene.read(0, 0, scene.width, scene.height)


def share_on_roads(scene, pixels, valid):
    points = shapely.get_coordinates(ROADS.segmentize(1e-4))
    x, y = scene.from_map(points, "EPSG:4326").astype(int).T
    return np.mean((pixels[y, x, 0] > 150) & valid[y, x])


def is_east(path):
    zoom, column = map(int, path.split("/")[1:3])
    middle_m = on_map([np.array([(600, 0)])], "EPSG:3857")[0][0, 0]
    return column >= int((middle_m / WORLD_M + 0.5) * 2**zoom)


@pytest.mark.parametrize(
    "form",
    [
        "tms[1,20]:ROOT/{switch:a,b}/{zoom}/{x}/{y}",
        "ROOT/tms/{z}/{x}/{ty}{@2x}",
        "type=xyz&url=ROOT/%7Bz%7D/%7Bx%7D/%7By%7D&zmax=19&zmin=0",
        "ROOT/quad/{u}",
        "ROOT/quad/{quadkey}",
        "ROOT/{Style}/GoogleMapsCompatible/{TileMatrix}/{TileCol}/{TileRow}",
        "ROOT/wmts?layer=ortho&tilematrixset=EPSG:3857&tilematrix=EPSG:3857:5&tilerow=1&tilecol=2",
        "crs=EPSG:3857&layers=ortho&tileMatrixSet=web&url=ROOT/wmts?REQUEST%3DGetCapabilities",
        "wms:ROOT" + WMS + "&CRS={proj}&WIDTH={width}&HEIGHT={height}&BBOX={bbox}",
        "ROOT" + WMS + "&srs=EPSG:3857&width=256&height=256&bbox={bbox-epsg-3857}",
        "crs=EPSG:32633&dpiMode=7&layers=ortho&styles&url=ROOT" + quote(f"/wms?key={KEY}"),
        "ROOT" + WMS + "&CRS=EPSG:3045",  # UTM, with northing first
        "ROOT" + WMS + "&CRS=EPSG:4326",
        "ROOT" + WMS + "&CRS=CRS:84",
        "ROOT" + WMS + "&VERSION=1.1.1&SRS=EPSG:4326&BBOX={w},{s},{e},{n}",
        "ROOT/ImageServer/exportImage?f=image&bbox={bbox}&bboxSR={wkid}&size={width},{height}",
        "ROOT/rest/services/Ortho/MapServer",
    ],
)
def test_a_pasted_url_shows_the_roads_where_they_are(server, form):
    (url,) = find_images(form.replace("ROOT", server.root))
    assert share_on_roads(*read(url)) > 0.97 and image_name(url) == "127.0.0.1"


def test_a_wms_is_asked_in_the_crs_that_it_names(server):
    server.status = lambda path: 200 if "32633" in path else 500
    scene, *_ = read(f"{server.root}{WMS}&CRS={UTM}")
    assert scene.crs == UTM and scene.transform.a == pytest.approx(1)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("/{z}/{x}/{y}?key={apikey}", "Fill in anything else"),
        ("/WMTSCapabilities.xml", "WMTS with LAYER="),
        ("/wmts/EPSG:2056/{TileMatrix}/{TileCol}/{TileRow}", "EPSG:2056, and only tiles in Web"),
        ("/wmts?crs=EPSG:2056&layers=ortho&tileMatrixSet=swiss", "EPSG:2056, and only"),
        (WMS + "&CRS=EPSG:1", "names no CRS"),
    ],
)
def test_a_url_that_cannot_place_its_pictures_is_refused_unasked(server, form, message):
    with pytest.raises(UserError, match=message):
        read(server.root + form)
    assert not server.requests


@pytest.mark.parametrize(
    "answer", [404, 400, (200, {}, PLACEHOLDER.getvalue())], ids=["404", "400", "placeholder"]
)
def test_a_zoom_without_imagery_gives_way_to_the_next(server, caplog, answer):
    server.status = lambda path: answer if path.startswith("/17/") else 200
    scene, pixels, valid = read(server.xyz)
    assert share_on_roads(scene, pixels, valid) > 0.97 and "zoom 16 is tried" in caplog.text
    assert scene.source_m == pytest.approx(1.6, abs=0.05)


def test_a_placeholder_is_known_in_an_area_of_one_tile(server):
    server.status = lambda p: (200, {}, PLACEHOLDER.getvalue()) if p.startswith("/17/") else 200
    assert read(server.xyz, AOI.centroid.buffer(1e-5))[0].source.zoom == 16


def test_imagery_over_three_times_too_coarse_is_not_used(server):
    server.status = lambda path: 200 if path.startswith("/15/") else 404
    with pytest.raises(UserError, match="no imagery here"):
        read(server.xyz)


def test_a_gap_in_one_zoom_is_filled_from_the_next(server, caplog):
    server.status = lambda path: 404 if path.startswith("/17/") and is_east(path) else 200
    assert share_on_roads(*read(server.xyz)) > 0.97
    assert caplog.text.count("zoom 16 is tried") == 1


@pytest.mark.parametrize("status", [400, 403])
def test_a_refusal_beyond_the_coverage_is_a_gap(server, caplog, status):
    server.status = lambda path: status if is_east(path) else 200
    assert 0.3 < share_on_roads(*read(server.xyz)) < 0.9 and "left out" in caplog.text


def test_a_key_that_expires_midway_is_an_error_and_not_a_gap(server):
    with open_scene(server.xyz, METRE, aoi=AOI) as scene:
        server.status = lambda path: 403
        with pytest.raises(UserError, match="HTTP 403"):
            scene.read(0, 0, scene.width, scene.height)


@pytest.mark.parametrize("fault", [501, 520, "cut"])
def test_any_server_error_and_a_cut_reply_are_retried(server, fault):
    server.status = lambda path: fault if server.requests[path] < 3 and fault != "cut" else 200
    server.is_cut = lambda path: server.requests[path] < 3 and fault == "cut"
    assert share_on_roads(*read(server.xyz)) > 0.97


@pytest.fixture
def cog(server, tmp_path):
    """The server answers no HEAD request."""
    plain = write_raster(tmp_path / "plain.tif", draw_scene(side=512))
    rasterio.shutil.copy(plain, tmp_path / "cog.tif", driver="COG", blocksize=256)
    server.file = (tmp_path / "cog.tif").read_bytes()
    return f"{server.root}/a.tif?token={KEY}"


def test_a_cog_waits_as_told_and_asks_again_for_a_cut_reply(server, cog, monkeypatch):
    monkeypatch.setattr(web.time, "sleep", (pauses := []).append)
    busy = 429, {"Retry-After": "7"}, b""
    server.status = lambda path: busy if server.requests[path] % 3 == 1 else 200
    server.is_cut = lambda path: server.requests[path] % 3 == 2
    assert np.array_equal(read(cog, None)[1], draw_scene(side=512))
    assert pauses.count(7) == server.requests.total() / 3 > 2


def test_a_busy_server_is_not_a_damaged_cog(server, cog):
    scene = open_scene(cog, METRE)
    server.status = lambda path: 503
    with pytest.raises(UserError, match=r"HTTP 503.* is busy") as error:
        scene.read(0, 0, 512, 512)
    assert KEY not in str(error.value)
    server.status = lambda path: 200
    with ThreadPoolExecutor(3) as pool:  # as the review page reads
        reads = pool.map(lambda _: scene.read(0, 0, 512, 512)[0], range(6))
        assert all(np.array_equal(pixels, draw_scene(side=512)) for pixels in reads)


@pytest.mark.parametrize(
    ("part", "message"), [(slice(-9000), "truncated"), (slice(9, None), "not an")]
)
def test_a_damaged_cog_is_named(server, cog, part, message):
    server.file = server.file[part]
    with pytest.raises(UserError, match=rf"a\.tif at 127.0.0.1 .*{message}"):
        read(cog, None)
