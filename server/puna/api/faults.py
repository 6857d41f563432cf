"""The body of an error, in the dialect of the path that was asked for."""

import re
from typing import Any

from puna.errors import NotFoundError, PromptTooLongError

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}
_OPENAI_CODES = {401: "invalid_api_key"}
_FIELD = re.compile(r"[a-z_]+[\w.\[\]]*(?=: )")  # with which a message about one begins


def error_body(path: str, status: int, fault: Exception | str) -> dict[str, Any]:
    if path.startswith("/v1/messages"):
        return _anthropic(status, fault)
    if path.startswith("/v1/"):
        return _openai(status, fault)
    return {"error": str(fault)}


def _type(status: int, types: dict[int, str]) -> str:
    return types.get(status, "invalid_request_error" if status < 500 else "api_error")


def _openai(status: int, fault: Exception | str) -> dict[str, Any]:
    message, code = str(fault), _OPENAI_CODES.get(status)
    field = _FIELD.match(message) if status == 400 else None
    if isinstance(fault, NotFoundError):
        code = "model_not_found"
    elif isinstance(fault, PromptTooLongError):  # clients know it by these words, or by the code
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {fault.limit} tokens. "
            f"However, your messages resulted in {fault.tokens} tokens."
        )
    kind = _type(status, _TYPES)
    return {"error": {"message": message, "type": kind, "param": field and field[0], "code": code}}


def _anthropic(status: int, fault: Exception | str) -> dict[str, Any]:
    message = str(fault)
    if isinstance(fault, PromptTooLongError):  # Claude Code reads both numbers from these words
        message = f"prompt is too long: {fault.tokens} tokens > {fault.limit} maximum"
    return {"type": "error", "error": {"type": _type(status, _ANTHROPIC_TYPES), "message": message}}
