"""Puts the reason for a refusal into its request's line in the log, without the request's text.

A message for a client may quote what that client sent. By Puna's convention, such words stand in
quotation marks, or else in the detail that ends a template's error or a field's:

    regex: it is not valid: <the library's words, which may quote the request>
"""

import re

from puna.api.http.json_decode import NotANumberError
from puna.errors import BadRequestError, ModelFileError, PrivateError, PunaError, TemplateError
from puna.tracing import note

_MAX_LENGTH = 300
# Python's `repr` uses double quotes only around a text that has a single one.
_QUOTED = re.compile(r"""(?<!\w)(?:'|"(?=[^"]*'))(?s:.*)['"]""")
_CHOICES = re.compile(r"\S+: must be '[\w-]*'(?:(?:,| or) '[\w-]*')*")  # Puna's own words.
_FIELD_AND_CLAUSE = re.compile(r"(?:\S+: )+[^\n]*?(?=: |\n|$)")
_CLAUSE = re.compile(r"(?:\S+: )*[^\n]*?(?=: |\n|$)")


def note_refusal(reason: str) -> None:
    """`reason` must have no text of the request's."""
    note(error=reason[:_MAX_LENGTH])


def reason_of(error: PunaError) -> str:
    message = str(error)
    if isinstance(error, PrivateError):
        return "the cause may quote the request, so only its client is told"
    if isinstance(error, NotANumberError):  # Its field's name has the keys of a tool's arguments.
        return "a number in the body is NaN"
    may_quote = isinstance(error, BadRequestError) and not isinstance(error, ModelFileError)
    if not may_quote or _CHOICES.fullmatch(message):
        return message.partition("\n")[0]
    message = _QUOTED.sub("'…'", message)
    start = (_CLAUSE if isinstance(error, TemplateError) else _FIELD_AND_CLAUSE).match(message)
    return start[0] if start else message.partition("\n")[0]
