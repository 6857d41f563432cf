"""An actor beside the front, which lives as long as it does.

Replicas read the front's files from it, and leave their reports with it. Serve gives the front no
way to reach one that is loading, and would count a standing request for reports as load.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from puna.cluster.file_copies import FilePart, describe_file
from puna.cluster.messages import ReplicaReport

NAMESPACE = "puna"
_CHUNK_BYTES = 8 * 2**20
_CHUNKS_AHEAD = 4


class FrontActor:
    def __init__(self) -> None:
        self._reports: defaultdict[str, list[ReplicaReport]] = defaultdict(list)
        self._hashing = asyncio.Lock()  # Replicas that start together then share one hash.

    async def describe(self, path: Path) -> list[FilePart]:
        async with self._hashing:
            return await asyncio.to_thread(describe_file, path)

    async def read(self, path: Path, offset: int) -> bytes:
        def chunk() -> bytes:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(_CHUNK_BYTES)

        return await asyncio.to_thread(chunk)

    async def report(self, application: str, report: ReplicaReport) -> None:
        self._reports[application].append(report)

    async def take_reports(self, application: str) -> list[ReplicaReport]:
        return self._reports.pop(application, [])

    async def ping(self) -> None:
        """This fails once the front has gone."""


def read_part(front_actor: Any, part: FilePart) -> Iterator[bytes]:
    """Read a file, blocking. The next chunks are on their way while one is hashed and written."""
    asked: deque[Any] = deque()
    for offset in range(0, part.size, _CHUNK_BYTES):
        asked.append(front_actor.read.remote(part.path, offset))
        if len(asked) == _CHUNKS_AHEAD:
            yield ray.get(asked.popleft())
    yield from map(ray.get, asked)
