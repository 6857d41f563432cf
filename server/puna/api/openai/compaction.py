"""The `compaction` item, which holds a summary of a conversation in place of its items.

The content is in Ollama's format, and is not encrypted, so a history can move between the two.
"""

import json
from typing import Literal

from pydantic import Field

from puna.api.http.json_decode import parse_json
from puna.api.http.json_encode import JsonObject
from puna.api.ollama.bodies import OllamaMessage
from puna.api.shared.content import warn_once
from puna.api.shared.replies import new_id
from puna.errors import BadRequestError
from puna.limits import MAX_MESSAGES
from puna.messages.conversation import Message
from puna.service.inference.summarise import Summary
from puna.store.manifests import message_to_json
from puna.util.validation import Fields

_PAYLOAD_TYPE = "ollama_compaction"


class _Item(Fields):
    encrypted_content: str


class _Payload(Fields):
    version: Literal[1]
    summary: str
    retained: list[OllamaMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)


def compaction_item(summary: Summary) -> JsonObject:
    retained = list(map(message_to_json, summary.kept))
    payload = {"type": _PAYLOAD_TYPE, "version": 1, "summary": summary.text, "retained": retained}
    content = json.dumps(payload, ensure_ascii=False)
    return {"id": new_id("cmp_"), "type": "compaction", "encrypted_content": content}


def read_compaction(item: JsonObject, field: str) -> tuple[Message, ...]:
    content = _Item.read(item, within=field).encrypted_content
    field += ".encrypted_content"
    try:
        document = parse_json(content.encode())
    except BadRequestError:
        document = None
    if not (isinstance(document, dict) and document.get("type") == _PAYLOAD_TYPE):
        # An error would recur at every later turn of the conversation.
        warn_once("A 'compaction' item from another provider cannot be read, so it is left out")
        return ()
    payload = _Payload.read(document, within=field)
    kept = tuple(each.to_message(f"{field}.retained") for each in payload.retained)
    return Summary(payload.summary, kept).as_messages()
