"""From a model's text to content, thinking and tool calls, in a format learned from its template.

`learning` runs in the sandbox and gives a `ReplyFormat`. In the front, `parser` reads a reply by
that format, and `grammars` holds a model to it.
"""
