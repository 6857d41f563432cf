"""Log-probabilities in the form that Ollama's API and OpenAI's share."""

from puna.api.encoding import Line
from puna.types import Logprob


def logprob_entry(entry: Logprob) -> Line:
    rivals = [_fields(*rival) for rival in entry.top]
    return _fields(entry.piece, entry.logprob) | {"top_logprobs": rivals}


def _fields(piece: bytes, logprob: float) -> Line:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
