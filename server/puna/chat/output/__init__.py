"""From a model's text to content, thinking and tool calls, in a format learned from its template.

`learning` runs in the sandbox and gives a `ReplyFormat`. In the front, `output_parser` reads a
reply by that format, and `reply_grammar` holds a model to it.
"""
