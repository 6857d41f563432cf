"""Go's text/template, as Ollama uses it to turn a conversation into a prompt.

`lexer` and `parser` turn source into a `syntax_tree`, and `program` compiles that to closures.
`template` is the entry point: it runs a program on the Go values that `data` builds from a chat.
"""
