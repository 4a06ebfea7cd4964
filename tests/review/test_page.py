"""The page, in a real browser."""

import http.client
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from predicting import features, ground_lines_in, in_lonlat, write_features, write_geotiff
from reviewing import MAIN, PIXELS, serving

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "msedge")
IMAGE = "<img src=x onerror=alert(1)>.tif"
REVIEW = "Forgetful", IMAGE, "--known", "known.geojson", "--out", "new.geojson"
SHOW_ALL = """void getElement(document.querySelector(".nicegui-leaflet")).map
    .setView([-190, 190], 0.5, {animate: false})"""
ON_SCREEN = """([x, y]) => {
    const box = document.querySelector(".nicegui-leaflet"), map = getElement(box).map;
    const at = map.latLngToContainerPoint([-y, x]), corner = box.getBoundingClientRect();
    return [corner.x + at.x, corner.y + at.y];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("the review page's tests need Chromium or Chrome on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def open_tab(browser):
    """Returns a function that opens a page. None may fail, or ask another host for anything."""
    context, faults = browser.new_context(viewport={"width": 1366, "height": 768}), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("dialog", faults.append)
    context.on(
        "request", lambda r: urlsplit(r.url).hostname in ("127.0.0.1", None) or faults.append(r)
    )
    expect.set_options(timeout=20_000)

    def opened(address):
        tab = context.new_page()
        tab.goto(address)
        expect(tab.locator("#counts")).to_contain_text("to decide")
        return tab

    yield opened
    context.close()
    assert not faults


@pytest.fixture(autouse=True)
def _town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_geotiff(IMAGE, PIXELS)
    write_features("known.geojson", [in_lonlat(MAIN)], [{"name": "<script>alert(1)</script>"}])


def press(tab, key, accepted, rejected):
    tab.keyboard.press(key)
    expect(tab.locator("#counts")).to_contain_text(f"{accepted} accepted, {rejected} rejected")


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not (Path("new.geojson").exists() and condition(ground_lines_in("new.geojson"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_vertex(place, within=3):
    return lambda lines: any(np.hypot(*(line - place).T).min() < within for line in lines)


def test_keys_decide_and_undo_and_a_killed_server_loses_nothing(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        expect(tab.get_by_text(IMAGE)).to_be_visible()
        expect(tab.locator(".leaflet-tile-loaded").first).to_be_visible()
        press(tab, "r", 0, 1)
        press(tab, "u", 0, 0)
        tab.get_by_role("button", name="track").click()
        press(tab, "a", 1, 0)
        expect(tab.locator("#about")).to_contain_text("an island")
        press(tab, "r", 1, 1)
    with serving(*REVIEW) as (server, address):
        tab = open_tab(address)
        expect(tab.locator("#counts")).to_have_text("1 accepted, 1 rejected, 1 to decide")
        press(tab, "Shift+A", 2, 1)
        server.terminate()
        assert "navgpt-lite build" in server.stdout.read() and server.wait() == 0
    assert [one["properties"].get("highway") for one in features("new.geojson")] == ["track", None]
    north, south = ground_lines_in("new.geojson")
    assert has_vertex((100, 190))([north]) and has_vertex((200, 190))([south])


def test_the_mouse_traces_a_missed_road_moves_a_vertex_and_draws_a_line(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        tab.evaluate(SHOW_ALL)
        tab.mouse.dblclick(*tab.evaluate(ON_SCREEN, (300, 150)))
        wait_for(has_vertex((300.5, 190), within=1))

        tab.mouse.move(*tab.evaluate(ON_SCREEN, (300.5, 112)))
        tab.mouse.down()
        tab.mouse.move(*tab.evaluate(ON_SCREEN, (330, 100)), steps=5)
        tab.mouse.up()
        wait_for(has_vertex((330, 100)))

        tab.locator(".leaflet-draw-draw-polyline").click()
        for place in (300, 330), (300, 260), (300, 195):
            tab.mouse.move(*tab.evaluate(ON_SCREEN, place), steps=3)
            tab.mouse.click(*tab.evaluate(ON_SCREEN, place), delay=60)
            tab.wait_for_timeout(100)
        tab.get_by_text("Finish", exact=True).click()
        wait_for(
            lambda lines: len(lines) == 2 and all(has_vertex((300, 190), 2)([x]) for x in lines)
        )


def test_two_tabs_do_not_undo_each_other(open_tab):
    with serving(*REVIEW) as (_, address):
        first, second = open_tab(address), open_tab(address)
        press(first, "a", 1, 0)
        expect(second.locator("#about")).to_contain_text("another tab")
        second.keyboard.press("r")
        expect(second.get_by_text("is left as it is")).to_be_visible()
        press(second, "r", 1, 1)
        press(first, "u", 0, 1)
        press(first, "a", 1, 1)
        press(second, "u", 1, 0)
        wait_for(lambda lines: len(lines) == 1 and has_vertex((100, 190))(lines))


def test_the_server_answers_only_its_own_page():
    with serving(*REVIEW) as (_, address):

        def status(path="/", **headers):
            connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=20)
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

        assert status() == status("/imagery/0/0/0/0") == status(Host="localhost:1") == 200
        socket = "/_nicegui_ws/socket.io/?EIO=4&transport=polling"
        for path in "/", "/imagery/0/0/0/0", socket:
            assert status(path, Host="maps.example") == 403
            assert status(path, Origin="http://maps.example") == 403
            assert status(path, **{"Sec-Fetch-Site": "cross-site"}) == 403
        for path in "/known.geojson", "/new.geojson.review/decisions.sqlite", "/imagery/0/9/0/0":
            assert status(path) == 404
