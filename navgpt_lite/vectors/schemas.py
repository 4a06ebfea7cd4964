"""What a feature is, in each schema that maps come in. All are translated to OpenStreetMap's tags.

A road's attributes are then its own values and, where known: `highway`, `name`, `maxspeed`,
`paved`, `oneway` (yes, -1 or no), `layer` (not 0), and `bridge` and `tunnel` (yes, or partly).
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from navgpt_lite.roads.types import Value

Tags = dict[str, Any]
# Only a road is routed on. A way, such as a path or a railway, is not proposed again either.
Kind = Literal["road", "way", "other", "failing"]  # the last is for what fails the user's filter

UNCLASSIFIED = "road"  # the `highway` of a road of unknown class
MAIN = ("motorway", "trunk", "primary", "secondary", "tertiary")
MINOR = ("unclassified", "residential", "living_street", "service", "track", "road", "busway")
PATHS = ("footway", "path", "cycleway", "bridleway", "steps", "pedestrian", "platform", "raceway")
UNSEEN = ("proposed", "planned", "abandoned", "razed", "corridor", "services", "rest_area")
HIGHWAYS: dict[str, Kind] = {
    **dict.fromkeys((*MAIN, *(f"{name}_link" for name in MAIN), *MINOR), "road"),
    **dict.fromkeys((*PATHS, "construction", "bus_guideway", "via_ferrata"), "way"),
    **dict.fromkeys((*UNSEEN, "elevator"), "other"),
}
RAILWAYS = ("rail", "light_rail", "subway", "tram", "monorail", "narrow_gauge", "funicular", "rack")
MINOR_RAILWAYS = ("miniature", "miniature_railway", "preserved", "disused", "construction")
WAYS = {"railway": RAILWAYS + MINOR_RAILWAYS, "aeroway": ("runway", "taxiway", "taxilane")}
OTHER_KEYS = (*WAYS, "waterway", "aerialway", "power")
# A layer of roads may have these columns too, so they count only beside a column `highway`.
AMBIGUOUS_KEYS = ("barrier", "boundary", "building", "landuse", "man_made", "natural", "route")
SURFACES = {
    "paved": "paved asphalt chipseal concrete paving_stones sett cobblestone unhewn_cobblestone "
    "bricks metal wood",
    "unpaved": "unpaved compacted gravel fine_gravel pebblestone rock ground dirt earth grass "
    "grass_paver mud sand clay laterite salt",
}
PAVED = {surface: kind for kind, surfaces in SURFACES.items() for surface in surfaces.split()}
NULLS = ("nan", "na", "<na>", "n/a", "none", "null")  # as pandas and spreadsheets write them
FALSE = ("", "no", "n", "f", "false", "unknown", "0", "0.0")
FORWARD, BACKWARD = ("yes", "y", "true", "1", "1.0", "ft"), ("-1", "-1.0", "reverse", "tf")
GEOFABRIK_OTHERS = re.compile("river|stream|canal|drain|.*lift|cable_car|gondola|goods")
OVERTURE_RULES = ("road_flags", "rail_flags", "level_rules", "access_restrictions", "speed_limits")
TIGER_CLASSES = {
    **{"S1100": "motorway", "S1200": "secondary", "S1400": "residential", "S1500": "track"},
    **dict.fromkeys(("S1640", "S1730", "S1740", "S1750", "S1780"), "service"),
    **{"S1630": "motorway_link", "S1710": "footway", "S1720": "steps", "S1810": "path"},
    **{"S1820": "cycleway", "S1830": "bridleway"},
}
KPH = {"": 1, "mph": 1.609344}


class Schema(NamedTuple):
    name: str
    column: str  # a feature is of the first schema whose column it has, with a value that matches
    pattern: str
    # Given a feature's values and a share of its length. None: it is no way of any kind.
    tags: Callable[[Tags, float], Tags | None]


def _overture(values: Tags, at: float) -> Tags | None:
    def rules(name: str) -> list[Tags]:
        return [rule for rule, (a, b) in _rules(values, name) if a <= at <= b]

    flagged = rules("road_flags") + rules("rail_flags")
    flags = [flag for rule in flagged for flag in rule.get("values") or ()]
    if values["subtype"] == "water" or "is_abandoned" in flags:
        return None
    highway = values["class"] if values.get("class") in HIGHWAYS else values.get("highway", "road")
    if highway in MAIN and ("is_link" in flags or values.get("subclass") == "link"):
        highway += "_link"
    highway = "construction" if "is_under_construction" in flags else highway
    tags: Tags = {"highway": highway} if values["subtype"] == "road" else {"railway": "rail"}
    tags |= {name: "yes" for name in ("bridge", "tunnel") if f"is_{name}" in flags}
    tags["oneway"] = values.get("oneway", "no")
    for rule in rules("access_restrictions"):
        when = {name: value for name, value in (rule.get("when") or {}).items() if value}
        for_cars = {"vehicle", "motor_vehicle", "car"} & set(when.pop("mode", ["car"]))
        if rule.get("access_type") == "denied" and for_cars and list(when) == ["heading"]:
            tags["oneway"] = "yes" if when["heading"] == "backward" else "-1"
    for rule in rules("speed_limits"):
        if (speed := rule.get("max_speed")) and not any((rule.get("when") or {}).values()):
            tags["maxspeed"] = f"{speed['value']} {speed['unit']}".removesuffix(" km/h")
    for tag, column in ("layer", "level_rules"), ("surface", "road_surface"), ("name", "names"):
        for rule in rules(column):
            tags[tag] = rule.get("value", rule.get("primary"))
    return tags


def _rules(values: Tags, name: str) -> Iterator[tuple[Tags, list[float]]]:
    """Yield the rules in one of Overture's columns, each with the stretch that it is for."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # it is absent, or not JSON
        rules = json.loads(values[name])
        for rule in rules if isinstance(rules, list) else [rules]:
            yield rule, rule.get("between") or [0, 1]


def _geofabrik(values: Tags, _: float) -> Tags | None:
    fclass, oneway = values["fclass"], values.get("oneway")
    if GEOFABRIK_OTHERS.fullmatch(fclass):
        return None
    if fclass in WAYS["railway"]:
        return {"railway": fclass}
    highway = re.sub(r"_grade\d", "", fclass.replace("unknown", "road"))
    return {"highway": highway, "oneway": {"F": "yes", "T": "-1"}.get(oneway or "", oneway)}


def _tiger(values: Tags, _: float) -> Tags | None:
    if (code := values["mtfcc"]).startswith("S"):
        tags = {"highway": TIGER_CLASSES.get(code), "name": values.get("fullname")}
        return tags | {"oneway": values.get("oneway", "no")}  # TIGER itself has no directions
    return {"railway": "rail"} if code.startswith("R") or code == "K2459" else None  # or a runway


def _osmnx(values: Tags, _: float) -> Tags:
    """A simplified edge lists what its ways said, and does not tell which part said it."""
    classes = re.findall(r"\w+", str(values.get("highway", "")))
    tags = {"highway": next((one for one in HIGHWAYS if one in classes), None)}  # the highest
    if str(values["osmid"]).startswith("["):
        apart = (*FALSE, "building_passage")
        levels = {name: str(values.get(name, "")).lower() for name in ("bridge", "tunnel")}
        tags |= {name: None if one in apart else "partly" for name, one in levels.items()}
        tags["layer"] = None
    return tags


def _other_tags(values: Tags, _: float) -> Tags:
    return dict(re.findall(r'"([^"]*)"=>"((?:[^"\\]|\\.)*)"', values["other_tags"]))


SCHEMAS = (
    Schema("Overture", "subtype", "road|rail|water", _overture),
    Schema("Geofabrik", "fclass", r"[a-z][a-z_]+\d?", _geofabrik),
    Schema("TIGER", "mtfcc", r"[A-Z]\d{4}", _tiger),
    Schema("osmnx", "osmid", ".+", _osmnx),
    Schema("OpenStreetMap", "other_tags", '".*', _other_tags),
    *(Schema("OpenStreetMap", key, "[a-z_]+", lambda *_: {}) for key in ("highway", *OTHER_KEYS)),
)


class Stretch(NamedTuple):
    stop: float  # the share of its feature's length at which it ends
    schema: str | None
    kind: Kind
    attributes: dict[str, Value]


def describe(values: Mapping[str, Value], has_highways: bool) -> Iterator[Stretch]:
    """Yield what a feature is from its start to its end, given if its layer has `highway`."""
    own: Tags = {k.lower(): v for k, v in values.items() if str(v).lower() not in NULLS}
    fitting = (one for one in SCHEMAS if re.fullmatch(one.pattern, str(own.get(one.column, ""))))
    schema = next(fitting, None)
    cuts = {at for name in OVERTURE_RULES for _, span in _rules(own, name) for at in span}
    for start, stop in pairwise([0, *sorted(at for at in cuts if 0 < at < 1), 1]):
        found = schema.tags(own, (start + stop) / 2) if schema else {}
        stated = {name: value for name, value in (own | (found or {})).items() if value is not None}
        kind = "other" if found is None else _kind(stated, has_highways)
        attributes = {**values, **(found or {}), **_normalized(stated)}
        attributes = {name: value for name, value in attributes.items() if value is not None}
        yield Stretch(stop, schema and schema.name, kind, attributes)


def _kind(tags: Tags, has_highways: bool) -> Kind:
    if tags.get("area") == "yes":  # a square's outline is no centerline
        return "other"
    if (kind := HIGHWAYS.get(tags.get("highway", ""))) == "road":
        return kind
    if any(tags.get(key) in names for key, names in WAYS.items()):
        return "way"
    if "highway" in tags:
        return kind or "road"
    keys = (*OTHER_KEYS, *AMBIGUOUS_KEYS) if has_highways else OTHER_KEYS
    is_other = any(re.fullmatch("(?!no$|none$)[a-z_]+", str(tags.get(key, ""))) for key in keys)
    return "other" if is_other or (has_highways and "osm_id" in tags) else "road"


def _normalized(tags: Tags) -> Tags:
    """Return the tags that conflation and routing read, each spelled in one way."""

    def text(name: str) -> str:
        return str(tags.get(name, "")).lower()

    found: Tags = {name: tags.get(name) for name in ("highway", "name", "maxspeed")}
    found["maxspeed"] = None if text("maxspeed") in ("0", "0.0") else found["maxspeed"]
    found["paved"] = tags.get("paved") or PAVED.get(text("surface").partition(":")[0])
    # Without `highway`, a `layer` is more often that of a drawing.
    layer = re.fullmatch(r"(-?[1-5])(\.0)?", text("layer")) if "highway" in tags else None
    found["layer"] = int(layer[1]) if layer else None
    for name in "bridge", "tunnel":
        found[name] = None if text(name) in FALSE else "partly" if text(name) == "partly" else "yes"
    # A motorway that a model drew has no direction, whichever way its line runs.
    is_motorway = text("highway") == "motorway" and "confidence" not in tags
    way = text("oneway") or str(is_motorway or text("junction") in ("roundabout", "circular"))
    oneway = "yes" if way.lower() in FORWARD else "-1" if way in BACKWARD else "no"
    return found | {"oneway": oneway if "oneway" in tags or oneway != "no" else None}


def direction(attributes: Mapping[str, Value]) -> int:
    """Return 1 for a road that is one-way along its line, -1 against it, and otherwise 0."""
    return {"yes": 1, "-1": -1}.get(str(attributes.get("oneway")), 0)


def speed_kph(attributes: Mapping[str, Value]) -> float | None:
    """Return the speed limit. Of several, as osmnx lists them, it is the first."""
    found = re.search(r"(\d+(?:\.\d+)?) ?(mph|)", str(attributes.get("maxspeed")))
    return float(found[1]) * KPH[found[2]] or None if found else None
