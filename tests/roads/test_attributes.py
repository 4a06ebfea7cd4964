import numpy as np
import pytest

from navgpt_lite.roads.geometry import length
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Road, lines_of

LINE = np.array([(0.0, 1), (100, 1)])


def stretch(start, stop, confidence=1.0, **attributes):
    return Road(np.array([(start, 0.0), (stop, 0)]), confidence, attributes)


def test_a_line_is_split_where_its_class_changes_and_keeps_the_columns_own_values():
    first, second = inherit([LINE], [stretch(0, 40, 0.5, lanes=2), stretch(40, 100, lanes="1")])
    assert first.line.tolist() == [[0, 1], [40, 1]] and second.line[-1].tolist() == [100, 1]
    assert (first.attributes, second.attributes) == ({"lanes": 2}, {"lanes": "1"})
    assert (first.confidence, second.confidence) == pytest.approx((0.5, 1))


def test_a_short_flicker_is_outvoted_and_lowers_the_attributes_confidence():
    parts = [(0, 40, "track"), (40, 50, "primary"), (50, 100, "track")]
    sources = [Road(stretch(a, b).line, 1, {"highway": v}, {"highway": 0.8}) for a, b, v in parts]
    (road,) = inherit([LINE], sources, shortest_px=20)
    assert road.line is LINE and road.attributes == {"highway": "track"}
    assert road.attribute_confidence["highway"] == pytest.approx(0.72)


def test_a_stretch_with_no_value_gets_none():
    roads = inherit([LINE], [stretch(0, 50, paved=True), stretch(50, 100)])
    assert [road.attributes for road in roads] == [{"paved": True}, {}]


@pytest.mark.parametrize("seed", range(20))
def test_splitting_keeps_every_lines_length(seed):
    rng = np.random.default_rng(seed)
    lines = list(rng.integers(0, 4, (6, 3, 2)) * 30.0)
    sources = [Road(line, 1, {"kind": int(rng.integers(3))}) for line in lines[:4]]
    total = sum(map(length, lines_of(inherit(lines, sources))))
    assert total == pytest.approx(sum(map(length, lines)))
