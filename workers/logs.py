"""Where log messages go, and in what form."""

import logging
from datetime import UTC, datetime

import orjson

from slatewise.workers.settings import LoggingConfig


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname}
        entry |= {"logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry).decode()


def set_up_logging(config: LoggingConfig) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if config.format == "json" else text)
    # Libraries stay at warnings whatever the level, since their debug messages may hold credentials.
    logging.basicConfig(
        level=max(logging.WARNING, logging.getLevelNamesMapping()[config.level]), handlers=[handler], force=True
    )
    logging.getLogger("slatewise").setLevel(config.level)
    logging.captureWarnings(True)
    # Faust warns of things that we do on purpose: no topic declared, and timers that wait for a batch.
    for name in ("faust", "mode", "slatewise.workers.faust_driver"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in ("aiokafka.consumer.group_coordinator", "kafka"):
        logging.getLogger(name).setLevel(logging.ERROR)
