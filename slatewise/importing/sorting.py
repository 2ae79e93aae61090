"""Sorts more lines than fit in memory: sorted runs go to temporary files, and are merged."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

RUN_BYTES = 64 << 20
_BYTES_OF_AN_ENTRY = 48


def sort_lines(lines: Iterable[bytes], files: ExitStack) -> Iterator[bytes]:
    """Takes in every line before it returns. Each must end in its only newline."""
    runs: list[IO[bytes]] = []
    run: list[bytes] = []
    size = 0
    for line in lines:
        run.append(line)
        size += len(line) + _BYTES_OF_AN_ENTRY
        if size >= RUN_BYTES:
            run.sort()
            runs.append(files.enter_context(TemporaryFile()))  # noqa: SIM115
            runs[-1].writelines(run)
            runs[-1].seek(0)
            run, size = [], 0
    run.sort()
    return heapq.merge(run, *runs)
