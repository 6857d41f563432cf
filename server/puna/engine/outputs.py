"""From the logits of one run of a batch to its reply's scores and tokens."""

import math
from collections.abc import Sequence as GenericSequence

from puna.engine.batches import Run
from puna.engine.job import Job
from puna.engine.reply import Sequence
from puna.errors import PunaError
from puna.llama.context import Context, Logits
from puna.types import ContextFull, Delta, Finish

Event = Delta | Finish | ContextFull | PunaError
Events = list[tuple[int, Event]]


class NotFiniteError(Exception):
    """Not always the fault of the job that met it."""


class RunOutputs:
    """Lasts until the context computes again."""

    def __init__(self, context: Context, run: Run, last_entry: int) -> None:
        self._context = context
        self._run = run
        self._to_entry = last_entry + 1 - run.end  # from a position

    def score_prompt(self, sequence: Sequence) -> None:
        run = self._run
        for position in range(run.end - run.outputs, min(run.end, run.job.prompt_length - 1)):
            sequence.score_prompt(position + 1, self._logits(position + self._to_entry))

    def sample(self, sequence: Sequence, events: Events) -> Finish | ContextFull | PunaError | None:
        """Take tokens for as long as they agree with the guesses. Gives the reply's end, if any.

        Every token is the sampler's own pick, so a guess changes nothing but the time.
        """
        run, job = self._run, self._run.job
        guessed_end = min(run.end, len(job.tokens) + len(job.draft.tokens))  # The rest is padding.
        job.drafted += guessed_end - len(job.tokens)
        while True:
            known = len(job.tokens)
            logits = self._logits(entry := known - 1 + self._to_entry)
            try:
                news: GenericSequence[Event] = sequence.extend(self._context, entry, logits)
            except PunaError as error:
                news = [error]
            events += [(job.id, event) for event in news]
            agreed_end = run.agreed_end
            job.accepted += max(0, min(agreed_end, guessed_end) - known)
            if news and not isinstance(last := news[-1], Delta):
                return last
            if agreed_end < len(job.tokens):
                return None

    def _logits(self, entry: int) -> Logits:
        logits = self._context.logits(entry)
        if not math.isfinite(logits.max()):
            raise NotFiniteError
        return logits


def not_finite(job: Job) -> PunaError:
    return PunaError(
        f"the model produced NaN or infinite logits at position {len(job.tokens) - 1} "
        f"(after {job.generated} generated tokens); likely causes are a damaged or badly quantised "
        "model file, an overflow of 16-bit weights or KV cache, or a fault in the GPU backend"
    )
