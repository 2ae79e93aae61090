"""Gather one slate's candidates: from the request, the candidate model or the catalogue, and its pins."""

from typing import NamedTuple

import numpy as np

from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays, find_row
from slatewise.features.compiled import Array, Record, step
from slatewise.features.intents import CREATOR, TOP_INTENTS, TOPIC
from slatewise.features.keys import add_key, scramble
from slatewise.features.tally import Tally, member_slot
from slatewise.models.postings import EVERYTHING, PostingArrays, draw
from slatewise.models.priors import prior_of

SOURCES = ("request", "model", "catalog")
FROM_REQUEST, FROM_MODEL, FROM_CATALOG = range(3)
#: Scores are made from ranks or tastes, given by a request, or the candidate model's.
MADE_SCORES, GIVEN_SCORES, MODEL_SCORES = range(3)

#: One slate to build. Its ids lie together in `Supply.keys`: candidates, then excluded ones, then pins.
JOB = np.dtype(
    [
        ("event", "i8"),
        ("size", "i8"),
        ("variant", "i8"),
        ("source", "i8"),
        ("seed", "i8"),
        ("start", "i8"),
        ("excluded_start", "i8"),
        ("pins_start", "i8"),
        ("end", "i8"),
        ("scoring", "i8"),
        ("wanted", "i8"),  # built-in candidates
        ("retrieval", "i8"),  # its row of `Supply.model_rows`
    ]
)

_CREATORS_DRAWN = 3
_STRANGER_SCORE, _CREATOR_BONUS = 0.35, 0.25


class Supply(NamedTuple):
    keys: Array  # i8[ids]
    values: Array  # f8[ids]: a candidate's score, or a pin's position
    model_rows: Array  # i4[retrievals, count]: catalogue rows, best first, UNKNOWN where there is none
    model_scores: Array  # f4[retrievals, count]
    postings: PostingArrays
    fresh_postings: PostingArrays  # of the items that the candidate model lacks


class Gathered(NamedTuple):
    rows: Array  # i4[candidates]: in the catalogue, or UNKNOWN
    origins: Array  # i4[candidates]: where in `Supply.keys` it came from, or -1 for a built-in one
    scores: Array  # f8[candidates]
    seen: Array  # i8[slots]: the keys that may not be added
    wishes: Array  # i4[candidates]: the position that it is pinned to, or -1


class Taste(NamedTuple):
    """What `prior_of` needs for one user, and their likeliest intents."""

    explore: float
    scales: Array
    tally: Tally
    members: int
    tops: Array


@step
def add_named(
    supply: Supply, start: int, end: int, catalog: CatalogArrays, mask: int, out: Gathered, count: int
) -> int:
    """Add the ids `supply.keys[start:end]` that are neither seen nor deleted, and return the new count."""
    for at in range(start, end):
        key = supply.keys[np.uint64(at)]
        row = find_row(catalog.table, catalog.table_rows, key)
        if (row == UNKNOWN or not catalog.items[np.uint32(row)]["deleted"]) and add_key(out.seen, mask, key):
            out.rows[count], out.origins[count], out.scores[count] = row, at, supply.values[np.uint64(at)]
            count += 1
    return count


@step
def _draw_for_taste(
    postings: PostingArrays,
    catalog: CatalogArrays,
    taste: Taste,
    seed: int,
    mask: int,
    out: Gathered,
    first: int,
    wanted: int,
    scale: float,
) -> int:
    """Fill up to `wanted` from the user's creators and topics, then from anywhere, scored up to `scale`."""
    count, room = first, wanted - first
    # With room for only a few, the seed says which list goes first, so that each has its chance.
    turns = _CREATORS_DRAWN + TOP_INTENTS + 1
    first_turn = scramble(~seed) % turns if room < turns else 0
    for attempt in range(turns):
        turn = (first_turn + attempt) % turns
        if turn < _CREATORS_DRAWN:
            intent, quota = taste.tops[CREATOR, turn]["intent"], max(room // 15, 1)
        elif turn < turns - 1:
            intent, quota = taste.tops[TOPIC, turn - _CREATORS_DRAWN]["intent"], max(room // 8, 1)
        else:
            intent, quota = EVERYTHING, room
        # A user may have fewer likely intents than there are turns.
        if intent >= 0 or turn == turns - 1:
            count = draw(postings, catalog, intent, seed, out.seen, mask, out.rows, count, min(count + quota, wanted))

    top_prior = taste.tops[TOPIC, 0]["probability"]
    for j in range(first, count):
        item, liking = catalog.items[out.rows[j]], 0.0
        for t in range(item["start"], item["end"] if top_prior > 0 else 0):
            if catalog.tags[t]["family"] == TOPIC:
                prior = prior_of(
                    catalog.tags[t]["intent"], taste.explore, taste.scales, taste.tally, taste.members, catalog
                )
                liking += catalog.tags[t]["share"] * min(prior / top_prior, 1.0)
        is_familiar = (
            item["creator"] != UNKNOWN
            and member_slot(taste.tally.members, taste.members, catalog.intents, item["creator"]) >= 0
        )
        score = _STRANGER_SCORE + (1 - _STRANGER_SCORE - _CREATOR_BONUS) * liking + _CREATOR_BONUS * is_familiar
        out.origins[j], out.scores[j], out.wishes[j] = -1, scale * score, -1
    return count


@step
def add_built_in(
    job: Record,
    supply: Supply,
    fresh_share: float,
    catalog: CatalogArrays,
    taste: Taste,
    mask: int,
    out: Gathered,
    first: int,
) -> int:
    count, lowest = first, 1.0
    if job["source"] == FROM_MODEL:
        # The model cannot rank what nobody has watched, so the last places go to such items now and then.
        places = int(fresh_share * job["size"] + (scramble(job["seed"]) & 0xFFFF) / 0x10000)
        if places:
            count = _draw_for_taste(
                supply.fresh_postings, catalog, taste, job["seed"], mask, out, first, first + places, 1.0
            )
        fresh_end = count
        for rank in range(supply.model_rows.shape[1]):
            row = supply.model_rows[job["retrieval"], rank]
            if count - fresh_end == job["wanted"]:
                break
            if (
                row != UNKNOWN
                and not catalog.items[row]["deleted"]
                and add_key(out.seen, mask, catalog.items[row]["key"])
            ):
                lowest = supply.model_scores[job["retrieval"], rank]
                out.rows[count], out.origins[count], out.scores[count], out.wishes[count] = (row, -1, lowest, -1)
                count += 1
        for j in range(first, fresh_end):
            out.scores[j], out.wishes[j] = lowest, job["size"] - (fresh_end - j)
        if count >= job["size"]:
            return count
    return _draw_for_taste(
        supply.postings, catalog, taste, job["seed"], mask, out, count, job["wanted"] + first, lowest
    )


@step
def place_pins(wishes: Array, count: int, slate: Array, size: int) -> None:
    """Start `slate[:size]`. A pin whose place is taken or past the end gets the nearest free one, later first."""
    for position in range(size):
        slate[position] = -1
    for j in range(count):
        if wishes[j] < 0:
            continue
        wish = min(wishes[j], size - 1)
        for attempt in range(size):
            position = wish + attempt if wish + attempt < size else size - 1 - attempt
            if slate[position] < 0:
                slate[position] = j
                break
