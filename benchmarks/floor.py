"""The floor: a bare aiokafka loop that parses each message, and replies to each request.

python -m benchmarks.floor BROKER FETCH_WAIT_MS
"""

import asyncio
import sys
import time

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def main(broker: str, fetch_wait_ms: str) -> None:
    options = {"group_id": "bench", "auto_offset_reset": "earliest", "enable_auto_commit": False}
    async with (
        AIOKafkaConsumer(
            "events", bootstrap_servers=broker, fetch_max_wait_ms=int(fetch_wait_ms), **options
        ) as consumer,
        AIOKafkaProducer(bootstrap_servers=broker, acks="all", max_batch_size=1 << 19) as producer,
    ):
        committed_s = 0.0
        while True:
            for records in (await consumer.getmany(timeout_ms=100, max_records=4096)).values():
                for record in records:
                    if (message := orjson.loads(record.value))["type"] == "request":
                        reply = {"slate_id": message["request_id"], "item_ids": message["item_ids"][:10]}
                        await producer.send("slates", orjson.dumps(reply), record.key)
            if time.monotonic() - committed_s > 0.5 and consumer.assignment():
                await producer.flush()
                await consumer.commit()
                committed_s = time.monotonic()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
