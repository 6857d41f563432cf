"""Context shift: a reply that has filled the context goes on without the chat's oldest turns."""

import asyncio
import secrets
from contextlib import suppress

from puna.errors import PunaError
from puna.messages.generate import ContextFull, ContextLimit, Shift
from puna.pool.worker_client import WorkerClient
from puna.service.inference.prompt import Prompt, Shorten


class ContextShifter:
    """Answers each `ContextFull` as it comes, so a client that stops reading holds no worker."""

    def __init__(self, prompt: Prompt, shorten: Shorten, worker: WorkerClient, num_ctx: int):
        self.limit = ContextLimit(num_ctx, secrets.token_hex(8))
        self.prompt = prompt  # Each shift replaces it with a shorter one.
        self.warnings: list[str] = []
        self._shorten = shorten
        self._worker = worker
        self._task: asyncio.Task[None] | None = None

    def on_event(self, event: object) -> None:
        if isinstance(event, ContextFull):
            self._task = asyncio.create_task(self._shift(event.generated))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _shift(self, reply_length: int) -> None:
        worker, key = self._worker, self.limit.key
        try:
            if shorter := await self._shorten(reply_length):
                self.prompt = shorter
                self.warnings += shorter.warnings
                await worker.call(Shift(key, shorter.tokens, shorter.images))
                return
        except Exception as error:  # Whatever went wrong, the reply waits for an answer.
            # Warnings are logged, so this one omits the error's text, which may quote the chat.
            self.warnings.append(f"Old turns could not be dropped ({type(error).__name__}).")
        with suppress(PunaError):  # If the worker has died, the reply ends with that error.
            await worker.call(Shift(key))
