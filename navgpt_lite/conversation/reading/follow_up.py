"""A clause becomes a query. What it leaves unsaid comes from the query before."""

from dataclasses import replace
from typing import cast

from navgpt_lite.conversation.query import DEAD_END, Kind, Label, Part, Place, Query, Rank
from navgpt_lite.conversation.reading.clause import Clause

AGAIN = "again"  # the kind of a clause with none of its own: "and in the north?"
POINTING = ("presence", "count", "where")  # these ask the same of whatever is the subject
KIND_OF_FAMILY: dict[str, Kind] = {"axis": "heading", "end": "dead_ends"}


def to_query(clause: Clause, kind: str, part: Part | None, rank: Rank | None, last: Query) -> Query:
    """`part` and `rank` are the clause's own, or one of them if it has several."""
    asked = _kind(clause, kind, last)
    base = _carried_over(clause, asked, last)
    labels, places = list(clause.labels), tuple[Place | Part, ...](clause.places)
    if asked == "route":
        part, places = None, _route_ends(clause, last)
        labels = [label for label in labels if label.family != "axis"]
        base = Query(asked, labels=base.labels if kind == AGAIN else (), whole=base.whole)
    if kind == "dead_ends":
        labels.append(DEAD_END)
    families = {label.family for label in labels}
    query = Query(
        asked,
        family=(clause.families or [last.family])[-1] if asked == "attribute" else "",
        unit=clause.units[-1] if clause.units else None,
        whole=clause.whole or base.whole,
        labels=(
            *(old for old in base.labels if old.family not in families),
            *dict.fromkeys(labels),
        ),
        places=places or base.places,
        traced=asked == "trace" or base.traced,
        part=part or base.part,
        bounds=tuple(clause.bounds) or base.bounds,
        rank=rank or base.rank,
    )
    return _settled(query, labels)


def _kind(clause: Clause, kind: str, last: Query) -> Kind:
    new_subject = "road" in clause.words or clause.labels or (clause.ranks and not last.rank)
    if kind == "connected" and len(clause.ends) == 2:
        return "route"
    if clause.families and kind != "junctions":
        return "attribute"
    if kind == AGAIN:
        moved_on = new_subject and last.kind in ("junctions", "dead_ends", "connected", "route")
        return "count" if moved_on else last.kind
    if kind in POINTING and last.kind == "junctions" and not new_subject:
        return "junctions"
    return cast(Kind, kind)


def _carried_over(clause: Clause, kind: Kind, last: Query) -> Query:
    """Return the narrowing that still holds."""
    words = clause.words
    if clause.has_subject and not clause.refers:
        same_place = clause.goes_on or "therein" in words
        last = Query(kind, part=last.part, whole=last.whole) if same_place else Query(kind)
    in_total = "total" in words and not clause.refers
    if clause.whole or clause.parts or clause.places or in_total:
        last = replace(last, part=None, places=(), traced=False)
    many = clause.ranks or in_total or "they" in words or kind in ("count", "spread")
    if last.one_road and (many or clause.places):
        last = replace(last, rank=None, places=(), traced=False)
    return last


def _route_ends(clause: Clause, last: Query) -> tuple[Place | Part, ...]:
    """Return the ends that the clause gives, and for the others those of the last query."""
    ends = clause.ends
    if len(ends) > 1:
        return tuple(ends[::-1] if clause.ends_reversed else ends)
    if not ends:
        return last.places[::-1] if "back" in clause.words else last.places
    if clause.gives_start:
        return ends[0], *last.places[-1:]
    return *(last.places[-1:] if "therein" in clause.words else last.places[:1]), ends[0]


def _settled(query: Query, said: list[Label]) -> Query:
    """Tell a label that is asked about ("is it paved?") from one that narrows the roads."""
    if query.kind == "trace" and len(query.places) != 1:
        query = replace(query, kind="where", traced=False)
    of_one = query.kind == "presence" and query.one_road
    for label in said:
        if of_one or len({other for other in said if other.family == label.family}) > 1:
            others = tuple(other for other in query.labels if other.family != label.family)
            kind = KIND_OF_FAMILY.get(label.family, "attribute")
            return replace(query, kind=kind, family=label.family, labels=others)
    if of_one:
        return replace(query, bounds=())
    if DEAD_END in query.labels and query.kind in POINTING and not query.rank:
        return replace(query, kind="dead_ends")
    return query
