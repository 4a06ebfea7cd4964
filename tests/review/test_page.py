"""The page, in a real browser."""

import http.client
import re
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from predicting import features, ground_lines_in, in_lonlat, write_features, write_geotiff
from reviewing import MAIN, PIXELS, serving

from navgpt_lite.roads.geometry import length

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
HAS_COLOUR = """rgb => [...document.querySelectorAll("canvas")].some(canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    for (let at = 0; at < data.length; at += 4)
        if (rgb.every((value, n) => Math.abs(data[at + n] - value) < 3)) return true;
})"""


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


def click(tab, *place):
    tab.mouse.move(*tab.evaluate(ON_SCREEN, place), steps=3)
    tab.mouse.click(*tab.evaluate(ON_SCREEN, place), delay=60)
    tab.wait_for_timeout(100)


def draw(tab, *places):
    tab.evaluate(SHOW_ALL)
    tab.locator(".leaflet-draw-draw-polyline").click()
    for place in places:
        click(tab, *place)
    tab.get_by_text("Finish", exact=True).click()


def expect_classes(*classes):
    wait_for(
        lambda _: [f["properties"].get("highway") for f in features("new.geojson")] == [*classes]
    )


def has_colour(tab, *rgb):
    """Wait until one of the map's canvases holds this colour."""
    tab.wait_for_function(HAS_COLOUR, arg=rgb, polling=200)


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
        expect(tab.locator("#counts")).to_contain_text("1 accepted, 1 rejected, 1 to decide")
        press(tab, "Shift+A", 2, 1)
        server.terminate()
        said = server.stdout.read()
        assert "new.geojson has the 2 accepted roads" in said and "0 islands" in said
        assert "navgpt-lite build" in said and server.wait() == 0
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

        draw(tab, (300, 330), (300, 260), (300, 193))
        wait_for(
            lambda lines: len(lines) == 2 and all(has_vertex((300, 190), 2)([x]) for x in lines)
        )


def test_a_drawn_road_may_close_a_loop_and_is_classed_in_all_its_pieces(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        draw(tab, (50, 60), (150, 60), (150, 120), (50, 120), (50, 60))
        expect(tab.locator("#counts")).to_contain_text("3 accepted")
        tab.get_by_role("button", name="service").click()
        expect_classes(*["service"] * 3)
    assert sum(map(length, ground_lines_in("new.geojson"))) == pytest.approx(320, abs=5)


def test_every_class_is_on_offer_has_a_key_and_can_be_set_in_bulk_or_cleared(open_tab):
    with serving("Narrow", *REVIEW[1:]) as (_, address):
        tab = open_tab(address)
        expect(tab.get_by_role("button", name="motorway")).to_be_visible()
        press(tab, "Shift+A", 3, 0)
        tab.get_by_role("button", name="motorway").click()
        expect(tab.get_by_text("No road is selected. Click one")).to_be_visible()
        tab.evaluate(SHOW_ALL)
        tab.keyboard.press("v")
        tab.keyboard.press("1")
        expect_classes(*["motorway"] * 3)
        has_colour(tab, 0xD5, 0, 0)
        click(tab, 100, 90)
        expect(tab.locator("#about")).to_contain_text(re.compile("confidence .* highway=motorway"))
        tab.keyboard.press("0")
        expect_classes(None, "motorway", "motorway")


def test_a_class_never_goes_to_a_road_that_was_not_meant(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        press(tab, "a", 1, 0)
        tab.get_by_role("button", name="track").click()
        expect(tab.get_by_text("U goes back to the one just accepted")).to_be_visible()
        press(tab, "u", 0, 0)
        tab.keyboard.press("9")
        press(tab, "a", 1, 0)
        expect_classes("track")

        tab.evaluate(SHOW_ALL)
        click(tab, 100, 90)
        expect(tab.locator("#about")).to_contain_text("highway=track")
        tab.evaluate(SHOW_ALL.replace("[-190, 190], 0.5", "[-350, 350], 4"))
        tab.keyboard.press("8")
        expect(tab.get_by_text("was off screen")).to_be_visible()
        expect(tab.locator("#about")).to_contain_text("highway=track")
        tab.keyboard.press("8")
        expect_classes("service")

        press(tab, "a", 1, 0)  # that road has its class, so the next one is meant
        tab.keyboard.press("7")
        press(tab, "a", 2, 0)
        expect_classes("service", "unclassified")


def test_the_slider_and_undo_outlast_a_reload_and_a_restart(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        tab.get_by_role("slider").click(position={"x": 262, "y": 14})
        expect(tab.locator("#counts")).to_contain_text("3 to decide")
        threshold = expect(tab.get_by_text(re.compile(r"Confidence of 0\.9\d or more: 0")))
        threshold.to_be_visible()
        press(tab, "Shift+R", 0, 3)
        tab.reload()
        threshold.to_be_visible()
        expect(tab.locator("#advice")).to_contain_text("Ctrl-C")
        press(tab, "u", 0, 0)
        expect(tab.locator("#advice")).to_contain_text("Lower it to see the other 3")
        press(tab, "Shift+R", 0, 3)
    with serving(*REVIEW) as (_, address):
        press(open_tab(address), "u", 0, 0)


def test_two_tabs_do_not_undo_each_other_and_a_refusal_does_nothing(open_tab):
    with serving(*REVIEW) as (_, address):
        first, second = open_tab(address), open_tab(address)
        press(first, "a", 1, 0)
        expect(second.locator("#about")).to_contain_text("since changed")
        second.keyboard.press("r")
        expect(second.get_by_text("is left as it is")).to_be_visible()
        expect(second.locator("#about")).to_contain_text("since changed")

        press(first, "r", 1, 1)
        second.evaluate(SHOW_ALL)
        click(second, 80, 280)
        press(second, "a", 2, 0)
        for _ in range(2):
            first.keyboard.press("u")
            expect(first.get_by_text("Undo there first")).to_be_visible()
        press(second, "u", 1, 1)
        press(first, "u", 1, 0)
        wait_for(lambda lines: len(lines) == 1 and has_vertex((100, 190))(lines))


def test_a_flag_stays_on_an_accepted_road_until_it_is_dismissed(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        press(tab, "Shift+A", 3, 0)
        tab.evaluate(SHOW_ALL)
        has_colour(tab, 0xFF, 0x3D, 0xF2)
        expect(tab.locator("#counts")).to_contain_text("1 flag")
        tab.keyboard.press("f")
        expect(tab.locator("#about")).to_contain_text("accepted, an island")
        tab.keyboard.press("x")
        expect(tab.locator("#counts")).to_contain_text("0 flags")
        press(tab, "o", 2, 0)


def test_counts_and_keys_cover_every_page(open_tab):
    write_geotiff("far.tif", PIXELS, left=9000)
    with serving("Forgetful", "far.tif", *REVIEW[1:]) as (_, address):
        tab = open_tab(address)
        expect(tab.locator("#counts")).to_contain_text("10 to decide")
        expect(tab.get_by_text("far.tif")).to_be_visible()
        for _ in range(7):
            tab.keyboard.press("n")
        expect(tab.get_by_text(IMAGE)).to_be_visible()
        expect(tab.locator(".leaflet-tile-loaded[src*='imagery/1/']").first).to_be_visible()
        press(tab, "Shift+A", 3, 0)
        expect(tab.get_by_text("far.tif")).to_be_visible()
        press(tab, "u", 0, 0)
        tab.wait_for_url(lambda url: url.endswith("district=1"))
        tab.reload()
        expect(tab.get_by_text(IMAGE)).to_be_visible()


def test_learning_shows_progress_beside_a_usable_page_and_ctrl_c_stops_it(open_tab):
    with serving("Pupil", *REVIEW[1:]) as (server, address):
        tab = open_tab(address)
        expect(tab.locator("#status")).to_contain_text("too few roads here to tell")
        press(tab, "a", 1, 0)
        press(tab, "r", 1, 1)
        tab.keyboard.press("l")
        expect(tab.locator("#status")).to_contain_text("Learning: 50%")
        server.terminate()
        assert server.wait(20) == 0
    with serving("Pupil", *REVIEW[1:]) as (_, address):
        tab = open_tab(address)
        tab.keyboard.press("l")
        expect(tab.locator("#status")).to_contain_text("Learning: 50%")
        press(tab, "a", 2, 1)
        Path("go").touch()
        expect(tab.locator("#status")).to_contain_text("saved as the MODEL learned")
        expect(tab.locator("#counts")).to_contain_text("2 accepted, 1 rejected, 1 to decide")
        tab.keyboard.press("n")
        press(tab, "a", 3, 1)
        wait_for(has_vertex((300, 112)))


def test_a_write_that_fails_shows_on_the_page_until_it_succeeds(open_tab):
    with serving(*REVIEW) as (_, address):
        tab = open_tab(address)
        Path("new.geojson").write_text("mine")
        press(tab, "a", 1, 0)
        expect(tab.get_by_text("Your decisions are saved, but")).to_be_in_viewport()
        Path("new.geojson").rename("mine.txt")
        expect(tab.get_by_text("Your decisions are saved, but")).to_be_hidden()
        wait_for(lambda lines: len(lines) == 1)
        Path("broken").touch()
        press(tab, "a", 2, 0)
        expect(tab.get_by_text("the driver broke")).to_be_in_viewport()


def test_the_server_answers_only_its_own_page_and_links_to_it(browser):
    with serving(*REVIEW) as (_, address):
        _, host, root, *_ = urlsplit(address)

        def status(path, **headers):
            connection = http.client.HTTPConnection(host, timeout=20)
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

        assert status(root) == status(root, Host="localhost:1") == 200
        for path in "", "imagery/0/0/0/0", "_nicegui_ws/socket.io/?EIO=4&transport=polling":
            assert status(f"/{path}") == status(f"/wrong-%FF/{path}") == 403
            assert status(root + path) == 200
            assert status(root + path, Host="maps.example") == 403
            assert status(root + path, Origin="http://maps.example") == 403
            assert status(root + path, **{"Sec-Fetch-Site": "cross-site"}) == 403
        for path in "known.geojson", "new.geojson.review/decisions.sqlite", "imagery/0/9/0/0":
            assert status(root + path) == 404

        with browser.new_page() as tab:
            tab.set_content(f"<a href='{address}'>Review</a>")
            tab.get_by_role("link").click()
            expect(tab.locator("#counts")).to_contain_text("to decide", timeout=20_000)
