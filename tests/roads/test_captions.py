import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from painted import caption_of

from navgpt_lite.errors import UserError
from navgpt_lite.roads.captions import parse_caption, write_caption

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
points = st.tuples(st.integers(0, 4095), st.integers(0, 4095))
networks = st.lists(st.lists(points, min_size=2, max_size=5).map(np.array), max_size=4)

OPENING = "Found 1 road. Image coordinates are as follows: "
ONE = f"{OPENING}[[(219, 114), (283, 271)]]"
TWO = (
    "Found 2 roads. Image coordinates are as follows: "
    "[[(0, 775), (0, 731), (644, 28)], [(365, 0), (629, 3), (644, 28)]]"
)


@pytest.mark.parametrize("caption", [ONE, TWO, "No roads found"])
@pytest.mark.parametrize("space", [" ", "\n        ", "\r\n"])
def test_the_papers_captions_are_written_back_exactly(caption, space):
    assert write_caption(parse_caption(caption.replace(": ", f":{space}"))) == caption


def test_a_presence_caption_says_whether_but_not_where():
    found, none = parse_caption("Found a road"), parse_caption("No roads found")
    assert (found.has_road, found.roads) == (True, [])
    assert (none.has_road, none.roads) == (False, [])


@quick
@given(networks)
def test_the_parser_reads_whatever_the_writer_writes(roads):
    parsed = parse_caption(caption_of(roads))
    assert [road.line.tolist() for road in parsed.roads] == [road.tolist() for road in roads]


@quick
@given(st.integers(0, len(TWO)), st.integers(0, 5), st.text("[](), -.0a\n\u0663", max_size=3))
def test_an_edited_caption_is_refused_or_means_what_it_says(start, removed, inserted):
    text = TWO[:start] + inserted + TWO[start + removed :]
    try:
        roads = parse_caption(text)
    except UserError:
        return
    assert write_caption(roads).replace(" ", "").replace("0", "") == "".join(text.split()).replace(
        "0", ""
    )


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "should be"),
        ("A road\x1b[2J", "should be"),
        (ONE[:-1], "list of roads"),
        (f"{OPENING}[[(1, 2)]]", "two or more"),
        (f"{OPENING}[[(-1, 2), (3, 4)]]", "from 0"),
        (TWO.replace("2 roads", "3 roads"), "counts 3 but lists 2"),
        pytest.param(OPENING + "[" * 10**6, "list of roads", id="deep"),
        pytest.param(f"{OPENING}[[" + "(1, 2), " * 10**5, "list of roads", id="unclosed"),
        pytest.param(f"{OPENING}[[(1, {'9' * 10**6}), (1, 2)]]", "list of roads", id="huge"),
    ],
)
def test_other_text_gets_a_short_printable_message(text, fault):
    with pytest.raises(UserError, match=fault) as caught:
        parse_caption(text)
    assert len(str(caught.value)) < 300 and str(caught.value).isprintable()
