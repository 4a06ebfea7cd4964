"""Mapping services, tile folders and a GeoTIFF on a server."""

from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from geodata import ORIGIN, UTM, draw_scene, on_map, write_raster
from imagery_server import KEY, WIDE_ROADS
from painted import Tracer, score_roads
from predicting import lines_in, predictor

from navgpt_lite import Conversation
from navgpt_lite.imagery.crs import apply, reproject
from navgpt_lite.roads.geometry import clip

BOX = 250, 100, 550, 350
AOI = ",".join(map(str, on_map([np.array([BOX[::3], BOX[2:0:-1]])])[0].ravel()))


@pytest.fixture
def predict(monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    return predictor(monkeypatch, capfd, lambda _: Tracer(max_strides=4))


def f1_within_the_area(path):
    drawn = [apply(~ORIGIN, reproject(line, "EPSG:4326", UTM)) for line in lines_in(path)]
    return score_roads(clip(WIDE_ROADS, BOX), drawn).f1


def leaks(printed):
    files = [path for path in Path().rglob("*") if path.is_file()]
    return KEY in printed or any(KEY in str(p) or KEY.encode() in p.read_bytes() for p in files)


@pytest.mark.parametrize("kind", ["xyz", "wms"])
def test_a_service_is_mapped_within_an_area_and_its_key_stays_out(predict, server, kind):
    url = server.xyz if kind == "xyz" else f"{server.root}/wms?layers=ortho&key={KEY}"
    assert "Say where: --aoi" in predict(url, "--out", "roads.geojson")[2]
    status, *printed = predict(url, "--aoi", AOI, "--out", "roads.geojson")
    assert status == 0 and f1_within_the_area("roads.geojson") > 0.95
    assert not leaks("".join(printed))


def test_chat_goes_to_a_place_on_a_service(server):
    chat = Conversation(Tracer(max_strides=4), server.xyz)
    chat.goto(*on_map([WIDE_ROADS[3][:1]])[0][0], lonlat=True)
    assert chat.ask("count junctions").startswith("Found 1 junction")


def test_a_small_area_of_a_large_cog_fetches_little_of_it(predict, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    plain = write_raster(folder / "plain.tif", draw_scene(WIDE_ROADS, side=4096))
    rasterio.shutil.copy(plain, folder / "cog.tif", driver="COG", blocksize=256, compress="NONE")
    server.file = (folder / "cog.tif").read_bytes()
    url = f"{server.root}/big.tif?token={KEY}"
    status, *printed = predict(url, "--aoi", AOI, "--out", "roads.geojson")
    assert status == 0 and f1_within_the_area("roads.geojson") > 0.95
    assert server.sent < 0.05 * len(server.file) and not leaks("".join(printed))
