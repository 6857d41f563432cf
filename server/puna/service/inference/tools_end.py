"""Finds where the tool definitions end in a prompt, as an agent's conversations all part there.

A model with a sliding window or a recurrent state resumes only from a checkpoint, and templates put
the tools in the middle of a turn, where the engine would place none.
"""

from dataclasses import replace
from itertools import takewhile

from puna.chat.rendering import ConversationEdit
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message
from puna.messages.worker import EncodePrompt
from puna.pool.worker_client import WorkerClient
from puna.service.inference.templating import BoundTemplate, Templating

_SYSTEM, _QUESTION = Message("system", "Zq system rule"), Message("user", "Zq question")
_MAX_COUNTS = 256

_counts: dict[int, int] = {}  # The latest used is last. A key is a hash of all that it depends on.


async def find_tools_end(
    bound: BoundTemplate,
    conversation: Conversation,
    adapt: ConversationEdit,
    templating: Templating,
    worker: WorkerClient,
) -> int:
    """Count the tokens before the first message that follows the tools, or return 0."""
    opening = takewhile(lambda each: each.role in ("system", "developer"), conversation.messages)
    systems = tuple(opening)

    async def count_before(*messages: Message, marked: Message) -> int:
        try:
            sample = replace(conversation, messages=messages)
            prompt = (await templating.render(bound, sample, adapt)).prompt
        except TemplateError:
            return 0
        before, is_found, after = prompt.text.partition(marked.content)
        if not is_found or len(before) < len(after):  # The tools are most of a sample.
            return 0
        # The last token may join with the text after it.
        return len(await worker.call(EncodePrompt(replace(prompt, text=before), []))) - 1

    if any(each.images for each in systems):
        return 0
    key = hash(
        (
            bound.template,
            worker.load.weights,
            repr((conversation.tools, systems, conversation.think)),
        )
    )
    if (count := _counts.pop(key, None)) is None:
        count = await count_before(_SYSTEM, _QUESTION, marked=_SYSTEM) if systems else 0
        count = count or await count_before(*systems, _QUESTION, marked=_QUESTION)
    _counts[key] = count
    if len(_counts) > _MAX_COUNTS:
        del _counts[next(iter(_counts))]
    return count
