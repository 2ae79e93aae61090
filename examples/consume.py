"""Keep each user's newest slate, and drop duplicates: python examples/consume.py HOST:PORT [IDLE_SECONDS]"""

import json
import sys
from collections import OrderedDict
from datetime import datetime
from typing import Any

from kafka import KafkaConsumer

SLATES_TOPIC = "slatewise.slates"
#: A duplicate follows within a checkpoint and a restart, so only recent ids need remembering.
REMEMBERED_IDS = 1_000_000

Slate = dict[str, Any]


class NewestSlates:
    def __init__(self) -> None:
        self.by_user: dict[str, Slate] = {}
        self._seen: OrderedDict[tuple[str, str], None] = OrderedDict()

    def offer(self, slate: Slate) -> bool:
        """Returns whether it is now the user's newest."""
        user, identity = slate["user_id"], (slate["user_id"], slate["slate_id"])
        if identity in self._seen or slate.get("error"):
            return False
        self._seen[identity] = None
        if len(self._seen) > REMEMBERED_IDS:
            self._seen.popitem(last=False)
        if user in self.by_user and _is_older(slate, self.by_user[user]):
            return False
        self.by_user[user] = slate
        return True


def _is_older(slate: Slate, kept: Slate) -> bool:
    """A late watch has an early time but a higher sequence, and a user who was forgotten starts again from 0."""
    is_earlier = datetime.fromisoformat(slate["timestamp"]) < datetime.fromisoformat(kept["timestamp"])
    return bool(is_earlier and slate["sequence"] <= kept["sequence"])


def main(broker: str, idle_s: str = "inf") -> None:
    options = {"api_version": (2, 3), "auto_offset_reset": "earliest", "consumer_timeout_ms": 1000 * float(idle_s)}
    newest = NewestSlates()
    for record in KafkaConsumer(SLATES_TOPIC, bootstrap_servers=broker, **options):
        if newest.offer(slate := json.loads(record.value)):
            print(json.dumps({slate["user_id"]: slate["item_ids"]}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
