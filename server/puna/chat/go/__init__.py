"""Go's text/template, as Ollama uses it to turn a conversation into a prompt.

Source passes through `lexer` and `parser` to a `syntax_tree`, which `program` compiles to closures.
`template` runs them on what `data` makes of a conversation.
"""
