"""Send Slatewise some items, a watch and a request: python examples/produce.py HOST:PORT"""

import json
import sys
import time
import uuid

from kafka import KafkaProducer

ITEMS_TOPIC, EVENTS_TOPIC = "slatewise.items", "slatewise.events"


def main(broker: str) -> None:
    producer = KafkaProducer(bootstrap_servers=broker, api_version=(2, 3))

    def send(topic: str, key: str, **message: object) -> None:
        # Waiting for each record is slow, but shows an error at once. A real producer checks them in bulk.
        producer.send(topic, json.dumps(message).encode(), key.encode()).get(timeout=30)

    videos = {f"{topic}-{number}": topic for topic in ("jazz", "cooking", "travel") for number in range(5)}
    for video, topic in videos.items():
        send(ITEMS_TOPIC, video, type="item", item_id=video, creator_id=f"{topic}-channel", topics=[topic])

    # Keying by user keeps a user's events in order, and on one worker. Ids make a retry harmless.
    head = {"user_id": "viewer-1", "timestamp": time.time()}
    send(EVENTS_TOPIC, "viewer-1", type="watch", item_id="jazz-0", watch_s=95, event_id=uuid.uuid4().hex, **head)
    send(EVENTS_TOPIC, "viewer-1", type="request", item_ids=list(videos), size=5, request_id=uuid.uuid4().hex, **head)
    producer.close()


if __name__ == "__main__":
    main(sys.argv[1])
