"""The usual names of columns, compared without letter case, spaces, punctuation or a unit at the end."""

import re
from collections.abc import Sequence

from slatewise.features.units import UNITS_BY_FIELD
from slatewise.importing.options import KNOWN_FIELDS, Kind

_CONTENT = "item video movie content media episode track song clip asset product article post title"
_ITEM_IDS = " ".join(f"{noun}id" for noun in _CONTENT.split())

#: For each field, groups of names from the surest to the vaguest. The field's own name precedes them.
_USUAL_NAMES = {
    "user_id": (
        "userid viewerid memberid customerid listenerid visitorid uid",
        "user viewer member customer listener profileid accountid",
    ),
    "item_id": (_ITEM_IDS, "item video movie iid vid sku"),
    "timestamp": (
        "timestamp ts eventtime eventtimestamp eventts datetime watchedat viewedat playedat occurredat",
        "startedat starttime createdat time unixtime epoch",
        "date eventdate watchdate viewdate",
    ),
    "watch_s": (
        "watchtime watchduration watchedduration timewatched playtime playduration "
        "viewtime viewduration listentime dwelltime",
    ),
    "creator_id": (
        "creatorid authorid channelid uploaderid artistid publisherid ownerid",
        "creator author channel uploader artist publisher director creatorname channelname",
    ),
    "topics": ("topic genres genre categories category categoryid categoryids", "tags tag keywords labels"),
    "duration_s": ("duration videoduration itemduration length videolength runtime",),
    "title": ("name videotitle movietitle itemtitle itemname",),
}
#: These are watch times only with a unit in the name. Alone, they are as likely to be 0 or 1.
_VERBS = "watch watched play played view viewed listened dwell"
_UNIT_WORDS = {
    "ns": "ns nanos nanoseconds",
    "us": "us µs μs micros usec microseconds",
    "ms": "ms millis msec milliseconds",
    "s": "s sec secs second seconds",
    "min": "min mins minute minutes",
    "h": "h hr hrs hour hours",
}
UNIT_OF_WORD = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}
_FILLERS = ("in", "utc")


def _words(column: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold())


def unit_in_name(column: str, field: str) -> str | None:
    """The unit in a name such as `playTimeMs` or `Minutes watched`."""
    units = (UNIT_OF_WORD.get(word) for word in reversed(_words(column)))
    return next((unit for unit in units if unit in UNITS_BY_FIELD.get(field, ())), None)


def columns_named(name: str, columns: Sequence[str]) -> list[str]:
    """The columns that a user means by `name`."""
    if name in columns:
        return [column for column in columns if column == name]
    return [column for column in columns if "".join(_words(column)) == "".join(_words(name)) != ""]


def usual_columns(field: str, kind: Kind, columns: Sequence[str]) -> list[str]:
    """The columns that are likeliest to hold a field. More than one means that the names cannot tell."""
    if own := columns_named(field, columns):
        return own
    groups = _USUAL_NAMES.get(field, ())
    if (field, kind) == ("item_id", "item"):
        groups += ("id",)
    left_out = (*UNIT_OF_WORD, *_FILLERS) if field in UNITS_BY_FIELD else ()
    stems = ["".join(word for word in _words(column) if word not in left_out) for column in columns]
    for group in map(str.split, groups):
        if found := [column for column, stem in zip(columns, stems, strict=True) if stem in group]:
            return found
    verbs = _VERBS.split() if field == "watch_s" else []
    pairs = zip(columns, stems, strict=True)
    return [column for column, stem in pairs if stem in verbs and unit_in_name(column, field)]


def count_recognised(cells: Sequence[str], kind: Kind, given: Sequence[str]) -> int:
    """How many of a row's cells are names of columns that we look for. The header has the most."""
    found = {column for field in KNOWN_FIELDS[kind] for column in usual_columns(field, kind, cells)}
    return len(found.union(*(columns_named(name, cells) for name in given)))
