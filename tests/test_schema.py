import json

import pytest
from jsonschema import Draft202012Validator

from slatewise.features.decoding import decode
from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.schema import TYPES, message_schema
from tests.file_commands import run

WATCH = {"type": "watch", "user_id": "u", "item_id": "i", "timestamp": "2024-02-01T10:00:00Z"}
TIMES = [1_700_000_000, 1_700_000_000.5, "1700000000123", "2024-02-01", "2024-02-01 10:00"]


@pytest.mark.parametrize("arguments", [[], *([name] for name in TYPES)])
def test_the_command_prints_a_valid_schema(arguments):
    schema = json.loads(run("schema", *arguments).stdout)
    Draft202012Validator.check_schema(schema)
    assert Draft202012Validator(schema).is_valid(WATCH) == (arguments in ([], ["watch"]))


@pytest.mark.parametrize(
    "message",
    [
        *(WATCH | {"timestamp": time} for time in TIMES),
        WATCH | {"user_id": 7, "watch_s": None, "unknown": 1},
        WATCH | {"type": "request", "item_ids": [1, "b"], "scores": [1, 0.5], "context": [{}]},
        {"type": "item", "item_id": 1, "topics": [2, "a"], "title": 1917},
    ],
)
def test_what_is_accepted_is_valid(message):
    assert decode(json.dumps(message).encode()).type == message["type"]
    Draft202012Validator(message_schema()).validate(message)


@pytest.mark.parametrize(
    "change", [{"user_id": ""}, {"user_id": "u" * 257}, {"timestamp": "today"}, {"watch_s": -1}, {"type": "x"}]
)
def test_what_is_refused_is_invalid(change):
    with pytest.raises(DeadLetterError):
        decode(json.dumps(WATCH | change).encode())
    assert not Draft202012Validator(message_schema()).is_valid(WATCH | change)


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(SlatewiseError, match="item, watch, request, forget, slate"):
        message_schema("click")
