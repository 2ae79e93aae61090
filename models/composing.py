"""From moments to priors and slates: gather candidates, align them with intents, and select."""

import math
from typing import NamedTuple

import numpy as np

from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays, intent_of
from slatewise.features.compiled import Array, Record, step
from slatewise.features.events import IGNORED
from slatewise.features.intents import ANOTHER_CREATOR, CREATOR, EXPLORATION, EXPLORE, FAMILIAR, FIXED_INTENTS
from slatewise.features.keys import add_key, clear_table
from slatewise.features.moments import Moments
from slatewise.features.tally import Tally, count_intents, member_slot
from slatewise.models.beliefs import Pool
from slatewise.models.diversifier import Scratch, select
from slatewise.models.gathering import (
    FROM_REQUEST,
    MADE_SCORES,
    Gathered,
    Supply,
    Taste,
    add_built_in,
    add_named,
    place_pins,
)
from slatewise.models.priors import Heads, prior_of, rank_intents, scale_mixtures

#: What a variant sets, beside the diversifier's POLICY.
OPTIONS = np.dtype([("personal", "f8"), ("fresh_share", "f8"), ("exclude_watched", "?")], align=True)

#: The history length at which a user's percentile has half its effect.
_HALF_TRUST_WATCHES = 10
_FIXED_INTENTS = len(FIXED_INTENTS)


class Workspace(NamedTuple):
    """After a slate is built, this still describes it, which is what explanations are read from."""

    tally: Tally
    scales: Array  # f8[families, COMPONENTS]
    gathered: Gathered
    pool: Pool  # its scores are `gathered.scores`
    pool_intents: Array  # i4[intents]: the catalogue's number for each of the pool's intents
    scratch: Scratch
    slate: Array  # i4[size]: candidate numbers
    counts: Array  # i8[2]: of the candidates, and of those chosen


class Composed(NamedTuple):
    tops: Array  # TOP[events, families, TOP_INTENTS]
    lengths: Array  # i8[jobs]
    #: i4[...], slate after slate: an index into `Supply.keys`, or for a built-in item the complement of its row.
    items: Array


@step
def _strength(profile: Record, personal: float) -> float:
    """A focused viewer keeps a focused page. A short history says little, and no model says nothing."""
    if math.isnan(profile["percentile"]):
        return 1.0
    trust = profile["sample_size"] / (profile["sample_size"] + _HALF_TRUST_WATCHES)
    return float(1 + personal * trust * (2 * profile["percentile"] - 1))


@step
def _gather(
    job: Record,
    options: Record,
    supply: Supply,
    history: Array,
    span: Array,
    catalog: CatalogArrays,
    taste: Taste,
    out: Gathered,
) -> int:
    watched = span[1] - span[0] if options["exclude_watched"] else 0
    mask = clear_table(out.seen, watched + job["end"] - job["start"] + job["wanted"] + job["size"])
    for at in range(span[0], span[0] + watched):
        add_key(out.seen, mask, history[at])
    for at in range(job["excluded_start"], job["pins_start"]):
        add_key(out.seen, mask, supply.keys[at])
    pins = add_named(supply, job["pins_start"], job["end"], catalog, mask, out, 0)
    for j in range(pins):
        out.wishes[j] = out.scores[j] - 1
    if job["source"] == FROM_REQUEST:
        count = add_named(supply, job["start"], job["excluded_start"], catalog, mask, out, pins)
        for j in range(pins, count):
            out.wishes[j] = -1
            if job["scoring"] == MADE_SCORES:
                out.scores[j] = 1 / math.log2(j - pins + 2)
    else:
        count = add_built_in(job, supply, options["fresh_share"], catalog, taste, mask, out, pins)
    # A pin counts as the best candidate: it is shown on purpose, and must not move the scale of scores.
    best = -np.inf if count > pins else 1.0
    for j in range(pins, count if pins else 0):
        best = max(best, out.scores[j])
    for j in range(pins):
        out.scores[j] = best
    return count


@step
def _align(count: int, policy: Record, catalog: CatalogArrays, taste: Taste, work: Workspace) -> int:
    """Give the pool each candidate's alignments, and each intent's prior. Returns the number of intents."""
    pool, rows, pool_intents, intents = work.pool, work.gathered.rows, work.pool_intents, catalog.intents
    # The fixed intents keep their numbers.
    found, at = _FIXED_INTENTS, np.uint64(0)
    for fixed in range(found):
        pool_intents[fixed] = intents[fixed]["pool_slot"] = fixed
    for j in range(count):
        pool.starts[j] = at
        if rows[j] == UNKNOWN:
            continue
        item = catalog.items[np.uint32(rows[j])]
        for t in range(item["start"], item["end"]):
            tag = catalog.tags[np.uint32(t)]
            known = intent_of(tag, item, catalog.length_cuts)
            if known == UNKNOWN:
                continue
            intent, is_new_creator = np.uint32(known), False
            if tag["family"] == CREATOR:
                is_new_creator = member_slot(taste.tally.members, taste.members, intents, known) < 0
                alignment, at = pool.alignments[at], at + np.uint64(1)
                alignment["intent"] = alignment["group"] = EXPLORE if is_new_creator else FAMILIAR
                alignment["family"], alignment["share"] = EXPLORATION, 1.0
            # New creators are all one intent, and need numbers of their own only for slate rules.
            slot = np.uint32(ANOTHER_CREATOR)
            if policy["has_rules"] or not is_new_creator:
                slot = intents[intent]["pool_slot"]
                if slot >= found or pool_intents[slot] != intent:
                    slot = intents[intent]["pool_slot"] = np.uint32(found)
                    pool_intents[slot], found = intent, found + 1
            alignment, at = pool.alignments[at], at + np.uint64(1)
            alignment["intent"] = ANOTHER_CREATOR if is_new_creator else slot
            alignment["group"], alignment["family"], alignment["share"] = slot, tag["family"], tag["share"]
    pool.starts[count] = at
    for v in range(found):
        number = pool_intents[v]
        pool.families[v], pool.baselines[v] = intents[number]["family"], intents[number]["baseline"]
        pool.priors[v] = prior_of(number, taste.explore, taste.scales, taste.tally, taste.members, catalog)
    return found


@step
def compose(
    first: int,
    end: int,
    moments: Moments,
    heads: Heads,
    jobs: Array,
    policies: Array,
    options: Array,
    supply: Supply,
    catalog: CatalogArrays,
    work: Workspace,
    out: Composed,
) -> None:
    """Rank the intents of moments `first` to `end`, and build the slates of `jobs`, JOB[...] in their order.

    `policies` is POLICY[variants, 3], by where the scores come from.
    """
    next_job = written = 0
    for e in range(first, end):
        if moments.outcomes[e] == IGNORED:
            continue
        span = moments.history_spans[e]
        members = count_intents(work.tally, catalog, moments.history_rows, span[0], span[1])
        scale_mixtures(heads, e, work.tally.totals, work.scales)
        rank_intents(heads.explore[e], work.scales, work.tally, members, catalog, out.tops[e])
        if next_job == len(jobs) or jobs[next_job]["event"] != e:
            continue
        job = jobs[next_job]
        policy, option = policies[job["variant"], job["scoring"]], options[job["variant"]]
        taste = Taste(heads.explore[e], work.scales, work.tally, members, out.tops[e])
        count = work.counts[0] = _gather(job, option, supply, moments.history_keys, span, catalog, taste, work.gathered)
        size = work.counts[1] = out.lengths[next_job] = min(job["size"], count)
        next_job += 1
        intents = _align(count, policy, catalog, taste, work)
        place_pins(work.gathered.wishes, count, work.slate, size)
        strength = _strength(moments.profiles[e], option["personal"])
        select(work.pool, count, intents, policy, strength, work.scratch, work.slate, size)
        for position in range(size):
            origin = work.gathered.origins[work.slate[position]]
            out.items[written] = origin if origin >= 0 else ~work.gathered.rows[work.slate[position]]
            written += 1
