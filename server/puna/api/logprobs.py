"""Log-probabilities in the form that Ollama's API and OpenAI's share."""

from puna.api.encoding import JsonObject
from puna.types import Logprob


def logprob_entry(entry: Logprob) -> JsonObject:
    alternatives = [_fields(*rival) for rival in entry.top]
    return _fields(entry.piece, entry.logprob) | {"top_logprobs": alternatives}


def _fields(piece: bytes, logprob: float) -> JsonObject:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
