"""One worker and one trainer, as processes of their own, so that training never holds up slates."""

import logging
import subprocess
import sys
import time

from slatewise.workers.service import stop_on_signals
from slatewise.workers.settings import Settings

logger = logging.getLogger(__name__)

_TRAINER_RESTART_S = 30
_TRAINER_GOODBYE_S = 10


def supervise(settings: Settings, arguments: list[str]) -> int:
    """Returns the worker's exit status. A trainer that fails is started again, since the old models still serve."""

    def start(*command: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, "-m", "slatewise", command[0], *arguments, *command[1:]])

    trainer_command = ["trainer", *([f"--set=http.port={settings.http.port + 1}"] if settings.http.port else [])]
    stop, worker = stop_on_signals(), start("worker")
    trainer, started_s = start(*trainer_command) if settings.feature_log.enabled else None, time.monotonic()
    while worker.poll() is None and not stop.wait(0.2):
        if trainer and trainer.poll() is not None and time.monotonic() - started_s > _TRAINER_RESTART_S:
            logger.error("the trainer exited with status %d: starting it again", trainer.returncode)
            trainer, started_s = start(*trainer_command), time.monotonic()
    worker.terminate()
    if trainer:
        trainer.terminate()
        try:
            trainer.wait(_TRAINER_GOODBYE_S)
        except subprocess.TimeoutExpired:
            trainer.kill()  # a training that is cut short publishes nothing
    return worker.wait()
