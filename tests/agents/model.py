"""A scripted model that works as an agent's would: it runs a command, answers, and summarises.

Its script is three replies, each with an end token. The template picks one by the token with which
it opens the assistant's turn, and it opens past turns alike, as the cache needs.
"""

import itertools
import json
import string

FINISHED = "THE-WORK-IS-FINISHED"
ANSWER = ("All", " is well.")
# A test tells a summary from the other replies by its length.
SUMMARY = ("<summary>", "So far", " the steps", " went as", " planned.", " Go on.", "</summary>")
# Claude Code and Puna ask for a summary in these words. Other agents ask in a chat without tools.
SUMMARY_REQUESTS = ("create a detailed summary", "Write the notes")

THINKING = "{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}"
TEMPLATE = (
    "{% set next = namespace(cue='') %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.role == 'assistant' %}"
    "{{ next.cue }}{% set next.cue = '' %}"
    f"{THINKING}{{{{ m.content }}}}"
    "{% for call in m.tool_calls or [] %}"
    '<use>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</use>{% endfor %}"
    "{% else %}{{ m.content }}"
    f"{{% if '{FINISHED}' in m.content %}}{{% set next.cue = '<say>' %}}{{% endif %}}"
    f"{{% for words in {list(SUMMARY_REQUESTS)} if words in m.content %}}"
    "{% set next.cue = '<sum>' %}{% endfor %}"
    "{% endif %}<over>{% endfor %}"
    "{% if not tools and 'summar' in messages[0].content %}{% set next.cue = '<sum>' %}{% endif %}"
    "{% if 'title generator' in messages[0].content %}{% set next.cue = '<say>' %}{% endif %}"
    "{% if add_generation_prompt %}<turn>assistant:{{ next.cue }}{% endif %}"
)
# With these a token is about 2.5 characters. Agents estimate their prompts at about 4.
WORDS = [
    "".join(letters)
    for length in (2, 3)
    for letters in itertools.product(f" {string.ascii_lowercase}", repeat=length)
]


def create_model(server, name, tool, arguments, context_length, *, thinks):
    call = json.dumps({"name": tool, "arguments": arguments})
    thought = ("<muse>", "One more step.", "</muse>") if thinks else ()
    work = (*thought, "<use>", call, "</use>", "</s>")
    gguf = {
        "chat_template": TEMPLATE if thinks else TEMPLATE.replace(THINKING, ""),
        "control_tokens": ("<turn>", "<over>", "<use>", "<say>", "<sum>", "<|end|>"),
        "words": WORDS,
        "context_length": context_length,
    }
    return server.create(
        (*work, "<say>", *ANSWER, "<|end|>", "<sum>", *SUMMARY), name=name, gguf=gguf
    )
