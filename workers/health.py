"""Liveness, readiness and metrics over HTTP, and the watchdog that ends a stuck process."""

import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from slatewise.features.errors import SlatewiseError
from slatewise.workers.settings import HttpConfig

logger = logging.getLogger(__name__)

STUCK_EXIT_STATUS = 70


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Probes would flood the log."""


class Health:
    """Live while the main loop makes progress. Ready while it can also do its work."""

    def __init__(self, stall_timeout_s: float) -> None:
        self.not_ready: str | None = "starting"
        self._stall_timeout_s = stall_timeout_s
        self._stalled_s = 0.0

    def beat(self) -> None:
        self._stalled_s = 0.0

    @property
    def is_live(self) -> bool:
        """False well before the watchdog acts, so that a probe can see it."""
        return self._stalled_s < self._stall_timeout_s / 2

    def start_watchdog(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def serve(self, config: HttpConfig) -> None:
        if config.port is None:
            return
        metrics = make_wsgi_app()

        def answer(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
            stuck = None if self.is_live else "stuck"
            problems = {"/health/live": stuck, "/health/ready": stuck or self.not_ready}
            if (path := request["PATH_INFO"]) == "/metrics":
                return list(metrics(request, respond))
            status = (
                "404 Not Found" if path not in problems else "503 Service Unavailable" if problems[path] else "200 OK"
            )
            respond(status, [("Content-Type", "text/plain; charset=utf-8")])
            return [f"{problems.get(path, 'not found') or 'ok'}\n".encode()]

        try:
            server = make_server(config.host, config.port, answer, ThreadingWSGIServer, _Quiet)
        except OSError as error:
            raise SlatewiseError(
                f"cannot serve on {config.host}:{config.port} (http.port): {error.strerror}"
            ) from error
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        logger.info("health and metrics are at http://%s:%d", config.host, server.server_port)

    def _watch(self) -> None:
        # Time is counted in steps, so that a process that was frozen as a whole is not taken for stuck.
        step_s = min(self._stall_timeout_s / 10, 1)
        while self._stalled_s < self._stall_timeout_s:
            time.sleep(step_s)
            self._stalled_s += step_s
        logger.critical("no progress for %.0f s: exiting", self._stall_timeout_s)
        faulthandler.dump_traceback()
        os._exit(STUCK_EXIT_STATUS)
