"""Context shift: a reply that has filled the context goes on without the chat's oldest turns."""

import asyncio
import secrets
from contextlib import suppress

from puna.errors import PunaError
from puna.messages.generate import ContextFull, ContextLimit, Shift
from puna.service.inference.prompt import Prompt, PromptBuilder


class ContextShifter:
    """Answers each `ContextFull` as it comes, so a client that stops reading holds no worker."""

    def __init__(self, builder: PromptBuilder, prompt: Prompt) -> None:
        self.limit = ContextLimit(builder.num_ctx, secrets.token_hex(8))
        self.prompt = prompt  # This is the one that the reply now follows.
        self.warnings: list[str] = []
        self._builder = builder
        self._task: asyncio.Task[None] | None = None

    def notice(self, event: object) -> None:
        if isinstance(event, ContextFull):
            self._task = asyncio.create_task(self._shift(event.generated))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _shift(self, reply_length: int) -> None:
        worker, key = self._builder.worker, self.limit.key
        try:
            if shorter := await self._builder.shorten(self.prompt, reply_length):
                self.prompt = shorter
                self.warnings += shorter.warnings
                await worker.shift(Shift(key, shorter.tokens, shorter.images))
                return
        except Exception as error:  # Whatever went wrong, the reply waits for an answer.
            # A warning is logged, and a template's error may quote the chat.
            self.warnings.append(f"Old turns could not be dropped ({type(error).__name__}).")
        with suppress(PunaError):  # If the worker has died, the reply ends with that.
            await worker.shift(Shift(key))
