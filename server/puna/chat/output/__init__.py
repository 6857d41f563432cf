"""Splits a model's output into content, thinking and tool calls, in a format learned from its
template.

`learning` runs in the sandbox and returns a `ReplyFormat`. In the front process, `output_parser`
parses a reply in that format, and `reply_grammar` constrains the model to it.
"""
