"""One browser tab: the map, the panel, the selected roads, and what each key does."""

import asyncio
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from nicegui import app, ui
from nicegui.events import KeyEventArguments

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.review.district import Change, District, Proposal, Verdict
from navgpt_lite.review.review import Review
from navgpt_lite.roads.geometry import from_shapely, length, to_shapely
from navgpt_lite.roads.overlay import ROAD_COLOUR, TRUTH_COLOUR
from navgpt_lite.roads.types import Line, Lines, Point, Value, lines_of
from navgpt_lite.terminal import counted

HIGHWAYS = "motorway trunk primary secondary tertiary residential unclassified service track"
CLASS_COLOURS = "#d50000 #c51162 #aa00ff #304ffe #0277bd #00897b #558b2f #a08000 #8d4e2a"
FIRST_THRESHOLD = 0.5
LAYER_ROADS = 200  # so that a decision sends the browser only these again
FOLLOW_EVERY_S = 0.3  # to show what other tabs do
HELP = (
    "Click a road to select it, and Shift+click to add another. Click a missed road to trace it, "
    "or draw it with the tool under the zoom buttons. Drag a square to move a vertex."
)
FLAG_NOTES = {"island": "an island", "gap": "stops short of a road"}

ZOOMS = range(-12, 7)  # at 0, a pixel of the scene is a pixel of the screen
CLICK_PX = 7  # on the screen
# Each pane covers the one before: a flag or the selection, then a class, then the verdict.
HALO = {"pane": "tilePane", "weight": 15, "opacity": 0.55}
CASING = {"pane": "overlayPane", "weight": 8}
LINE = {"pane": "shadowPane", "weight": 2, "interactive": False}
STYLES: dict[str, dict[str, Any]] = {
    "known": {"color": TRUTH_COLOUR},
    "to decide": {"color": ROAD_COLOUR},
    "below the slider": {"color": ROAD_COLOUR, "dashArray": "2 6"},
    "accepted": {"color": "#3dff8b"},
    "rejected": {"color": "#ff3b30", "dashArray": "2 6"},
    "island": {"color": "#ff3df2", **HALO},
    "gap": {"color": "#f4ff3d", **HALO},
    "selected": {"color": "#ffffff", **HALO, "weight": 23, "opacity": 0.3, "handles": True},
    "finished ground": {"color": "#ffffff", "weight": 1, "dashArray": "8 8"},
}
# Leaflet is loaded after this is evaluated, so the CRS is a getter.
OPTIONS = f"""{{get crs() {{ return L.CRS.Simple }}, minZoom: {ZOOMS[0]}, maxZoom: {ZOOMS[-1]},
    zoomSnap: 0.5, preferCanvas: true, attributionControl: false, doubleClickZoom: false}}"""
EVENTS = {
    "click": "e => emitEvent('place', e.latlng, e.originalEvent.shiftKey)",
    "moveend": "e => emitEvent('view', ...e.target.getBounds().toBBoxString().split(','))",
    "draw:created": "e => emitEvent('line', ...e.layer.getLatLngs())",
    # A lone selected road gets a small square on each vertex, which says where it is dropped.
    "layeradd": """({layer, target}) => layer.options.handles && layer.getLatLngs().length == 1 &&
        layer.getLatLngs()[0].forEach((place, vertex) => {
            const square = L.marker(place, {draggable: true, icon: L.divIcon({iconSize: [9, 9]})});
            square.on('dragend', () => emitEvent('vertex', vertex, square.getLatLng()));
            square.addTo(target), layer.on('remove', () => square.remove());
        })""",
}
# The line tool's own editor is hidden, and a click may fall on an earlier vertex, to close a loop.
CSS = """.leaflet-draw-section + .leaflet-draw-section { display: none }
    .leaflet-editing-icon:not(:last-child) { pointer-events: none !important }"""


class MapView:
    """The Leaflet map. Its plane is the scene's pixels, so it needs no georeferencing."""

    def __init__(self) -> None:
        self.scene: Scene | None = None
        self.is_drawing, self.box = False, shapely.Polygon()  # the part of the scene on screen
        self._shown: dict[tuple[str, int], tuple[Lines, Any]] = {}
        tools = dict.fromkeys(("polygon", "rectangle", "circle", "marker", "circlemarker"), False)
        draw_control = {"draw": tools | {"polyline": {"showLength": False}}}
        self.map = ui.leaflet(draw_control=draw_control, hide_drawn_items=True)
        self.map.props(remove="options").props[":options"] = OPTIONS
        self.map.classes("grow h-full").style("background: #181818").clear_layers()
        ui.add_css(CSS)
        for name, handler in EVENTS.items():
            self.map.on("init", partial(self.map.run_map_method, ":on", repr(name), handler))
        self.map.on("draw:drawstart", lambda: setattr(self, "is_drawing", True), [])
        self.map.on("draw:drawstop", lambda: setattr(self, "is_drawing", False), [])
        ui.on("view", lambda event: self._note_view(*map(float, event.args)))

    def open(self, scene: Scene, number: int) -> None:
        """Show a district's imagery, once the browser has made the map."""
        self.scene, self._shown = scene, {}
        whole = np.array([(0, 0), (scene.width, scene.height)])
        finest = scene.pixel_m / scene.source_m if scene.pixel_m and scene.source_m else 1
        native = min(ZOOMS[-1], math.ceil(math.log2(finest)) + 2)  # so that no seam shows
        options = {"bounds": _latlngs(whole), "minZoom": ZOOMS[0], "maxNativeZoom": native}
        for layer in list(self.map.layers):
            self.map.remove_layer(layer)
        self.look_at([whole])
        self.map.tile_layer(url_template=f"imagery/{number}/{{z}}/{{x}}/{{y}}", options=options)

    def look_at(self, lines: Lines) -> None:
        self.box = shapely.multipoints(np.concatenate(lines)).envelope
        options = {"maxZoom": 2, "padding": [40, 40], "animate": False}
        self.map.run_map_method("fitBounds", _latlngs(np.reshape(self.box.bounds, (2, 2))), options)

    def show(self, layers: Mapping[tuple[str, int], Lines]) -> None:
        """Send the browser the layers that have changed. Each has a style or a class's colour."""
        for key, (lines, _) in list(self._shown.items()):
            if list(map(id, lines)) != list(map(id, layers.get(key, []))):
                self.map.remove_layer(self._shown.pop(key)[1])
        for key, lines in layers.items():
            if lines and key not in self._shown:
                style = LINE | STYLES.get(key[0], {"color": key[0], **CASING})
                args = [list(map(_latlngs, lines)), style]
                self._shown[key] = lines, self.map.generic_layer(name="polyline", args=args)

    def _note_view(self, west: float, south: float, east: float, north: float) -> None:
        self.box = shapely.box(west, -north, east, -south)


def _latlngs(line: Line) -> list[list[float]]:
    return (line[:, ::-1] * (-1, 1)).round(2).tolist()


def _point(latlng: Mapping[str, float]) -> Point:
    return float(latlng["lng"]), -float(latlng["lat"])


class Page:
    def __init__(self, review: Review, number: int) -> None:
        self.review, self.store, self.district = review, review.store, review.districts[number]
        self.selected: list[Proposal] = []
        self._just_accepted: list[Proposal] = []
        self._last_flag = -1, ""  # its district's number, and its name
        self._is_hidden, self._shown_version = False, -1
        self._keys: dict[str, Callable[[], Any]] = {}
        self._colours: dict[tuple[str, Value | None], str] = {}  # of the classes that have keys

        ui.query(".nicegui-content").classes("p-0 gap-0 flex-row flex-nowrap h-screen")
        with ui.column().classes("w-80 shrink-0 h-full p-3 gap-2 overflow-y-auto flex-nowrap"):
            self._add_panel()
            self._add_classes()
            with ui.row().classes("gap-x-3 gap-y-0 text-xs"):
                for name, style in STYLES.items():
                    stroke = "\u2505" if "dashArray" in style else "\u2501"
                    ui.label(f"{stroke} {name}").style(f"color: {style['color']}")
            ui.label(HELP).classes("text-xs text-grey-5")
        self.view = MapView()
        self.view.map.on("init", lambda: self._run(self._open, self.district))
        ui.on("place", lambda event: self._run(self._click, _point(event.args[0]), event.args[1]))
        ui.on("line", lambda event: self._run(self._draw, np.array([*map(_point, event.args)])))
        ui.on("vertex", lambda event: self._run(self._drag, event.args[0], _point(event.args[1])))
        ui.on_exception(lambda error: ui.notify(f"That failed: {error!r}", type="negative"))
        ui.keyboard(self._press, ignore=[], repeating=False)
        ui.timer(FOLLOW_EVERY_S, self._follow)

    def queue(self) -> list[Proposal]:
        """Return the whole review's open roads above the slider, from this page on."""
        districts, threshold = self.review.districts, self.slider.value
        at = districts.index(self.district)
        own = districts[at:] + districts[:at]
        return [road for one in own for road in one.having("open") if road.confidence >= threshold]

    def step(self, by: int, after: int | None = None) -> None:
        """Select a road of the queue, counting from the selected one or from the place `after`."""
        queue, at = self.queue(), self._place() if after is None else after
        self._select([queue[(at + by) % len(queue) if at >= 0 else 0]] if queue else [])

    def decide(self, verdict: Verdict) -> None:
        place = self._place()
        self._apply(change := self.district.decide(self._selection(), verdict))
        if verdict != "open" and self.queue():
            self.step(0, place)
            self._just_accepted = change.subject if verdict == "accepted" else []

    def decide_all(self, verdict: Verdict) -> None:
        """Accept what is above the slider on this page, or reject what is below it."""
        roads, above = self.district.having("open"), verdict == "accepted"
        if chosen := [one for one in roads if (one.confidence >= self.slider.value) == above]:
            self._apply(self.district.decide(chosen, verdict))
        self.step(0)

    def classify(self, name: str, value: Value | None) -> None:
        """If the class could be meant for another road, show the selected one and ask again."""
        shapes = to_shapely(lines_of(self._selection()))
        if any(one.attribute_confidence.get(name) != 1 for one in self._just_accepted):
            doubt = "A has gone on to the next road. U goes back to the one just accepted."
        elif not shapely.intersects(shapes, self.view.box).any():
            doubt = "The selected road was off screen."
        else:
            return self._apply(self.district.label(self.selected, name, value))
        self._select(self.selected)
        raise UserError(f"{doubt} Choose the class again for the road that is shown.")

    def select_in_view(self) -> None:
        roads = [one for one in self.district.within(self.view.box) if one.verdict != "rejected"]
        self.selected, self._just_accepted = roads, []

    def next_flag(self) -> None:
        districts = enumerate(self.review.districts)
        if not (flags := {(n, flag.name): flag for n, one in districts for flag in one.flags()}):
            raise UserError("Nothing is flagged.")
        self._last_flag = key = min((k for k in flags if k > self._last_flag), default=min(flags))
        self._select(flags[key].roads)
        self.view.look_at(flags[key].lines)

    def dismiss_flag(self) -> None:
        if not (own := [f for f in self.district.flags() if {*self.selected} & {*f.roads}]):
            raise UserError("No flagged road is selected. F goes to the next flag.")
        shown = (flag for flag in own if flag.name == self._last_flag[1])
        self._apply(self.district.dismiss(next(shown, own[0])))

    def undo(self) -> None:
        """Undo this tab's last change, or that of a tab that has been closed since."""
        other_tabs = {client.tab_id for client in app.clients()} - {ui.context.client.tab_id}
        self._select(self.store.undo(other_tabs)[:1])

    def _add_panel(self) -> None:
        districts = self.review.districts
        self.title = ui.label().classes("text-lg break-all")
        self.pages = ui.pagination(1, len(districts)).props("max-pages=6")
        self.pages.set_visibility(len(districts) > 1)
        self.pages.on("update:model-value", lambda e: self._run(self._open, districts[e.args - 1]))
        self.counts = ui.label().props("id=counts")
        self.fault = ui.label().props("id=fault").classes("bg-red-900 empty:hidden p-2")
        self.status = ui.label().props("id=status")
        self.status.classes("w-full text-xs break-words whitespace-pre-line empty:hidden")
        self.threshold = ui.label().props("id=threshold")
        value = self.store.get("threshold", FIRST_THRESHOLD)
        self.slider = ui.slider(min=0, max=1, step=0.01, value=value).classes("px-2")
        self.slider.on_value_change(lambda e: self._run(self.store.put, "threshold", e.value))
        buttons: list[tuple[str, str, Callable[[], Any]]] = [
            ("Accept", "a", partial(self.decide, "accepted")),
            ("Reject", "r", partial(self.decide, "rejected")),
            ("Previous", "p", partial(self.step, -1)),
            ("Next", "n", partial(self.step, 1)),
            ("Accept above", "Shift+a", partial(self.decide_all, "accepted")),
            ("Reject below", "Shift+r", partial(self.decide_all, "rejected")),
            ("Undo", "u", self.undo),
            ("Reopen", "o", partial(self.decide, "open")),
            ("Next flag", "f", self.next_flag),
            ("Dismiss flag", "x", self.dismiss_flag),
            ("Select in view", "v", self.select_in_view),
            ("Hide lines", "h", lambda: setattr(self, "_is_hidden", not self._is_hidden)),
            ("Learn, and propose afresh", "l", self.review.learn),
        ]
        with ui.grid(columns=2).classes("w-full gap-1"):
            for name, key, action in buttons:
                self._add_button(f"{name} ({key.title()})", key, action).classes("last:col-span-2")
        self.advice = ui.label().props("id=advice").classes("text-amber-300 empty:hidden")
        self.about = ui.label().props("id=about").classes("font-bold")

    def _add_classes(self) -> None:
        """Offer the model's attributes and OpenStreetMap's highways. The first has keys."""
        offered = dict(self.district.mapper.model.labels.attributes)
        offered["highway"] = tuple(dict.fromkeys([*HIGHWAYS.split(), *offered.get("highway", ())]))
        first = next(iter(offered))
        classes: list[tuple[str, Value | None]] = [(first, value) for value in offered[first]]
        self._colours = dict(zip(classes, cycle(CLASS_COLOURS.split())))
        keys = dict(zip([(first, None), *classes], "0123456789", strict=False))
        for name, values in offered.items():
            ui.label(name).classes("text-xs text-grey-5")
            with ui.row().classes("gap-1"):
                for value in *values, None:
                    key, colour = keys.get((name, value), ""), self._colours.get((name, value))
                    text = f"{key} {'none' if value is None else value}"
                    self._add_button(text, key, partial(self.classify, name, value), colour)

    def _add_button(
        self, text: str, key: str, action: Callable[[], Any], colour: str | None = None
    ) -> ui.button:
        self._keys[key] = action
        button = ui.button(text, on_click=lambda: self._run(action), color=colour or "grey-9")
        return button.props("no-caps dense no-wrap size=12px")

    async def _press(self, event: KeyEventArguments) -> None:
        held, key = event.modifiers, event.key.name.lower()
        action = self._keys.get("Shift+" * (held.shift and key.isalpha()) + key)
        if action and key and event.action.keydown and not (held.ctrl or held.meta or held.alt):
            await self._run(action)

    async def _run(self, action: Callable[..., Any], *args: object) -> None:
        """Do what the user asked. A refusal is shown, and nothing after it happens."""
        try:
            if inspect.isawaitable(result := action(*args)):
                await result
        except UserError as error:
            ui.notify(str(error), type="warning")
        self._refresh()

    async def _click(self, place: Point, adds: bool) -> None:
        if self.view.is_drawing:
            return
        async with self.review.tracing:  # a second click then finds the first one's road
            district, self._just_accepted = self.district, []
            if near := district.within(shapely.Point(place), CLICK_PX / 2**self.view.map.zoom)[:1]:
                self.selected = list(set(self.selected) ^ set(near)) if adds else near
            elif not adds:
                others = lines_of(district.standing())
                if not (roads := await asyncio.to_thread(district.mapper.trace, place, others)):
                    raise UserError("The model finds no new road there. The line tool draws one.")
                self._apply(district.add(roads))

    def _draw(self, line: Line) -> None:
        self._apply(self.district.draw(line))

    def _drag(self, vertex: int, place: Point) -> None:
        self._apply(self.district.move_vertex(self._selection()[0], vertex, place))

    def _selection(self) -> list[Proposal]:
        if not self.selected:
            raise UserError("No road is selected. Click one, or press N.")
        return self.selected

    def _place(self) -> int:
        """Return the selected road's place in the queue, or -1."""
        return next((n for n, one in enumerate(self.queue()) if [one] == self.selected), -1)

    def _apply(self, change: Change) -> None:
        self.store.apply(change, ui.context.client.tab_id or "")
        self.selected = change.subject if change.district == self.district.key else []
        self._just_accepted = []

    def _open(self, district: District) -> None:
        """Show a page, and its first road to decide."""
        self.district, number = district, self.review.districts.index(district)
        self.title.text, self.pages.value = Path(district.scene.name).name, number + 1
        self.view.open(district.scene, number)
        ui.navigate.history.replace(f"?district={number}")
        self._select([road for road in self.queue()[:1] if road in district.row_ids])

    def _select(self, roads: list[Proposal]) -> None:
        """Select roads and look at them, on whichever page they are."""
        for district in self.review.districts:
            if district is not self.district and any(one in district.row_ids for one in roads):
                self._open(district)
        self.selected, self._just_accepted = roads, []
        if roads:
            self.view.look_at(lines_of(roads))

    def _follow(self) -> None:
        self.fault.text, self.status.text = self.review.fault, self.review.status
        if self._shown_version != self.store.version:
            self._refresh()

    def _refresh(self) -> None:
        if not self.view.scene:
            return
        district, threshold = self.district, self.slider.value
        self._shown_version = self.store.version
        layers: dict[tuple[str, int], Lines] = defaultdict(list)
        for one, number in district.row_ids.items():
            style: str = one.verdict
            if style == "open":
                style = "to decide" if one.confidence >= threshold else "below the slider"
            layers[style, number // LAYER_ROADS].append(one.line)
            for pair in one.attributes.items() if style != "rejected" else ():
                if pair in self._colours:
                    layers[self._colours[pair], number // LAYER_ROADS].append(one.line)
        flags = {one: one.flags() for one in self.review.districts}
        for flag in flags[district]:
            layers[flag.kind, 0] += flag.lines
        layers["known", 0], layers["selected", 0] = district.known.lines, lines_of(self.selected)
        layers["finished ground", 0] = from_shapely(shapely.boundary(district.finished_area()))
        self.view.show({} if self._is_hidden else layers)

        count = Counter(one.verdict for own in flags for one in own.row_ids)
        above, flagged = len(self.queue()), sum(map(len, flags.values()))
        self.counts.text = (
            f"{count['accepted']:,} accepted, {count['rejected']:,} rejected, "
            f"{count['open']:,} to decide, {counted(flagged, 'flag')}"
        )
        self.threshold.text = f"Confidence of {threshold:.2f} or more: {above:,}"
        self.advice.text = "" if above else self._advise(count["open"], flagged)
        selected = set(self.selected)
        kinds = {flag.kind for flag in flags[district] if not selected.isdisjoint(flag.roads)}
        self.about.text = self._describe(kinds) if selected else "No road is selected."

    def _advise(self, left: int, flagged: int) -> str:
        if left:
            return (
                f"Nothing is left above the slider. Lower it to see the other {left:,}, reject "
                "them with Shift+R, or press L to learn and propose afresh."
            )
        return (
            f"Nothing is left to decide. {'F steps through the flags. ' * bool(flagged)}Add any "
            "missed roads, or press L to look for more. To finish, press Ctrl-C in the terminal: "
            f"the accepted roads are in {self.review.out}."
        )

    def _describe(self, flagged: set[Any]) -> str:
        roads, pixel_m = self.selected, self.district.scene.pixel_m
        size = sum(map(length, lines_of(roads))) * (pixel_m or 1)
        notes = [f"{size:,.0f} {'m' if pixel_m else 'px'}"]
        notes += [f"{len(roads):,} roads" if roads[1:] else f"confidence {roads[0].confidence:.2f}"]
        notes += sorted({f"{k}={v}" for one in roads for k, v in one.attributes.items()})
        notes += sorted({one.verdict for one in roads}) + [FLAG_NOTES[k] for k in sorted(flagged)]
        is_stale = set(roads) - self.district.row_ids.keys()
        return ", ".join(notes) + (", since changed elsewhere" if is_stale else "")
