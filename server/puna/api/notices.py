"""What is left out of a request, for the log: OpenAI's and Anthropic's replies have no warnings."""

import logging
from collections.abc import Iterable
from functools import lru_cache

log = logging.getLogger(__name__)


def named(names: Iterable[str]) -> str:
    """A short list, however many and however long they are."""
    return ", ".join(sorted({repr(name[:64]) for name in names})[:16])


@lru_cache(maxsize=64)  # as the cause comes again at every turn
def warn_once(warning: str) -> None:
    log.warning("%s", warning)
