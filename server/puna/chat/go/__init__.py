"""Go's text/template, as Ollama uses it to turn a conversation into a prompt.

Source passes through `lexer` and `parser` to the tree of `nodes`, which `expressions` and
`program` compile to closures. `template` runs them on what `data` makes of a conversation.
"""
