"""Building from an XYZ or WMS service, against a server on the loopback."""

import io
import re
import time
from email.utils import formatdate

import numpy as np
import pytest
from geodata import captions_of, draw_mask, on_map, share_on_roads, write_geojson
from imagery_server import KEY, WIDE_ROADS, WORLD_M
from PIL import Image

from navgpt_lite.cli import main
from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.imagery import web
from navgpt_lite.roads.captions import NO_ROADS


@pytest.fixture
def build(server, tmp_path):
    roads = write_geojson(tmp_path / "roads.geojson", on_map(WIDE_ROADS))

    def run(url=server.xyz, **options):
        return build_dataset(url, tmp_path / "out", roads=roads, **{"split": "train"} | options).out

    return run


@pytest.mark.parametrize("kind", ["xyz", "wms"])
@pytest.mark.parametrize("size", [100, 1280])
def test_tiles_of_any_size_show_their_roads(build, server, kind, size):
    url = server.xyz if kind == "xyz" else f"{server.root}/wms?layers=ortho&key={KEY}"
    dataset = open_dataset(build(url, tile_size=size, max_tiles=1280 // size))
    tiles = dataset.split("train")
    assert tiles.image(0).shape == (size, size, 3) and share_on_roads(tiles) > 0.97
    assert dataset.tile.resolution_m == pytest.approx(0.8, abs=0.01)


def test_a_share_of_empty_tiles_is_taken_and_ids_are_column_and_row(build, server):
    captions = captions_of(build(tile_size=256, empty_share=0.4, max_tiles=10))
    assert (len(captions), list(captions.values()).count(NO_ROADS)) == (10, 4)
    assert set(server.requests) == {f"/17/{n.replace('_', '/')}?key={KEY}" for n in captions}


def test_requests_are_counted_first_and_cached(build, server, caplog):
    caplog.set_level("INFO", "navgpt_lite")
    said = []
    server.status = lambda path: said.append(caplog.text) or 200
    first, count = captions_of(build()), server.requests.total()
    assert f"{count} requests to 127.0.0.1" in said[0]
    assert captions_of(build()) == first and server.requests.total() == count


def test_a_passing_failure_is_retried(build, server):
    server.status = lambda path: 503 if server.requests[path] < 3 else 200
    assert len(captions_of(build(tile_size=256, max_tiles=3))) == 3


@pytest.mark.parametrize("status", [500, 404, 204, 0])
def test_a_failed_request_gives_no_tile_until_it_succeeds(build, server, status):
    server.status = lambda path: status if path == next(iter(server.requests)) else 200
    partial = captions_of(build(tile_size=256, max_tiles=6))
    assert max(server.requests.values()) <= web.ATTEMPTS
    server.status = lambda path: 200
    whole = captions_of(build(tile_size=256, max_tiles=6))
    assert len(partial) == 5 and len(whole) == 6 and partial.items() < whole.items()


@pytest.mark.parametrize("side", [np.less, np.greater], ids=["west", "east"])
def test_a_gap_in_the_imagery_costs_only_its_own_tiles(build, server, side):
    middle = int((server.roads[0][:, 0].mean() / WORLD_M + 0.5) * 2**17)
    server.status = lambda path: 404 if side(int(path.split("/")[2]), middle) else 200
    dataset = open_dataset(build(tile_size=256, split=None))
    columns = {int(name.split("_")[0]) for name in captions_of(dataset.name)}
    assert len(columns) >= 2 and not side(list(columns), middle).any()
    assert len(dataset.splits) == 3


def test_an_area_bounds_the_requests_and_attributes_are_kept(build, server, tmp_path):
    write_geojson(tmp_path / "roads.geojson", on_map(WIDE_ROADS) * 5, (), [{"kind": "main"}] * 25)
    aoi = on_map([np.array([(300, 250), (400, 150)])])[0].ravel().tolist()
    tiles = open_dataset(build(tile_size=256, aoi=aoi, attributes="kind")).split("train")
    assert server.requests.total() <= 4 and share_on_roads(tiles) > 0.95
    assert {road.attributes["kind"] for one in tiles.samples for road in one.roads} == {"main"}


def test_the_key_reaches_no_file_and_no_message(build, server, tmp_path, capfd):
    command = ["build", "--roads", str(tmp_path / "roads.geojson"), "--out", str(tmp_path / "out")]
    server.status = lambda path: 403
    assert main([*command, "--images", server.xyz]) == 1
    assert main([*command, "--images", f"{server.root}/a.tif?key={KEY}"]) == 1
    server.status = lambda path: 200
    assert main([*command, "--images", server.xyz, "--max-tiles", "3"]) == 0
    printed = "".join(capfd.readouterr())
    assert "HTTP 403" in printed and KEY not in printed
    for path in tmp_path.rglob("*"):
        assert KEY not in path.name and (path.is_dir() or KEY.encode() not in path.read_bytes())


def test_a_service_needs_roads(server, tmp_path):
    with pytest.raises(UserError, match="needs roads="):
        build_dataset(server.xyz, tmp_path / "out", masks=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tiles": 10**9}, "max_tiles= is from 1 to 100,000"),
        ({"tile_size": 4096, "resolution_m": 0.1}, "requests, and the limit is 500"),
        ({"tile_size": 16, "resolution_m": 0.01}, "tiles long, and the limit is 10,000"),
        ({"url": "http://[127.0.0.1/{z}/{x}/{y}"}, "a service is one http"),
        ({"bands": (3, 2, 1)}, "bands= has no effect"),
    ],
)
def test_a_mistake_or_too_much_is_refused_before_any_request(
    build, server, monkeypatch, options, message
):
    monkeypatch.setattr("navgpt_lite.imagery.service.MAX_REQUESTS", 500)
    monkeypatch.setattr("navgpt_lite.dataset.scenes.MAX_TILES_ALONG", 10_000)
    with pytest.raises(UserError, match=message):
        build(**options)
    assert not server.requests


def test_a_no_imagery_picture_is_neither_taught_nor_cached(build, server):
    excuse, middle = io.BytesIO(), int((server.roads[0][:, 0].mean() / WORLD_M + 0.5) * 2**17)
    Image.fromarray(draw_mask()).save(excuse, "PNG")
    server.status = lambda p: (200, {}, excuse.getvalue()) if int(p.split("/")[2]) < middle else 200
    partial = captions_of(build(tile_size=256))
    assert min(int(name.split("_")[0]) for name in partial) == middle
    server.status = lambda path: 200
    assert len(captions_of(build(tile_size=256))) > len(partial)


def test_a_pause_that_the_server_asks_for_is_taken_and_told(build, server, monkeypatch, caplog):
    monkeypatch.setattr("urllib3.util.retry.time.sleep", (pauses := []).append)
    busy = 429, {"Retry-After": formatdate(time.time() + 60, usegmt=True)}, b""
    server.status = lambda path: busy if server.requests[path] == 1 else 200
    assert len(captions_of(build(tile_size=256, max_tiles=1))) == 1
    assert max(pauses) == pytest.approx(60, abs=20) and "as the server asks" in caplog.text


def test_a_services_complaint_is_passed_on(build, server):
    server.status = lambda _: (200, {}, f"<ServiceException>No layer for {KEY}</Se".encode())
    with pytest.raises(UserError, match=r"No layer for \.\.\."):
        build(f"{server.root}/wms?layers=ortho&key={KEY}", max_tiles=2)


def test_leaflets_placeholders_are_filled_and_a_renewed_key_keeps_the_cache(build, server):
    url = server.xyz.replace("{y}", "{y}{r}") + "&mirror={s}"
    first, count = captions_of(build(url, max_tiles=2)), server.requests.total()
    assert all(path.endswith("mirror=a") for path in server.requests)
    assert captions_of(build(url.replace(KEY, "renewed"), max_tiles=2)) == first
    assert server.requests.total() == count and re.fullmatch(r"navgpt_lite/[\d.]+", server.agent)


def test_a_zoom_without_imagery_gives_way_to_the_next(build, server, caplog):
    server.status = lambda path: 404 if path.startswith("/17/") else 200
    dataset = open_dataset(build(max_tiles=3))
    assert dataset.tile.resolution_m == pytest.approx(1.6, abs=0.01) and "zoom 16" in caplog.text


def test_a_wms_in_another_crs_gives_tiles_that_show_their_roads(build, server):
    dataset = open_dataset(build(f"{server.root}/wms?layers=ortho&key={KEY}&crs=EPSG:4326"))
    assert share_on_roads(dataset.split("train")) > 0.97 and dataset.tile.resolution_m == 1


def test_roads_join_from_one_file_to_another(server, tmp_path):
    main, side = np.array([[(0, 30), (400, 30)], [(170, 30), (170, 400)]], float)
    write_geojson(tmp_path / "roads/main.geojson", on_map([main]))
    write_geojson(tmp_path / "roads/side.geojson", on_map([side]))
    summary = build_dataset(server.xyz, tmp_path / "out", roads=tmp_path / "roads", split="train")
    assert any(text.startswith("Found 3 roads") for text in captions_of(summary.out).values())
