"""What Ollama reads from a template's tree without running it."""

from collections.abc import Iterator

from puna.chat.go.nodes import Body, Branch, Include, Pipeline, ReferenceNode, TextNode


def mentioned_names(body: Body) -> set[str]:
    """The fields and variables that `body` reads, in lower case."""
    names = set()
    for statement in body:
        if isinstance(statement, Branch):
            names |= mentioned_names(statement.body) | mentioned_names(statement.otherwise)
        for reference in _references(statement):
            names |= {name.lower() for name in (reference.name, *reference.fields) if name != "."}
    return names


def has_thinking_tags(body: Body) -> bool:
    """Whether text stands on both sides of `.Thinking`, in a range over `.Messages`."""
    opening = closing = ""
    for found in _thinking_bodies(body, over_messages=False):
        first, last = found[0], found[-1]
        opening = first.text.strip() if isinstance(first, TextNode) else opening
        closing = last.text.strip() if isinstance(last, TextNode) else closing
    return bool(opening and closing)


def _thinking_bodies(body: Body, *, over_messages: bool) -> Iterator[Body]:
    for statement in body:
        in_messages = over_messages
        if isinstance(statement, Branch) and statement.keyword == "range":
            in_messages = _reads_field(statement, "Messages")
        if in_messages and _reads_field(statement, "Thinking"):
            yield body
        if isinstance(statement, Branch):
            yield from _thinking_bodies(statement.body, over_messages=in_messages)
            yield from _thinking_bodies(statement.otherwise, over_messages=in_messages)


def _reads_field(node: object, name: str) -> bool:
    return any(found.name == "." and found.fields[:1] == (name,) for found in _references(node))


def _references(node: object) -> Iterator[ReferenceNode]:
    """Those of a node's own pipeline. Like Ollama, this does not look inside `(...).Field`."""
    match node:
        case ReferenceNode():
            yield node
        case Branch() | Include():
            yield from _references(node.pipeline)
        case Pipeline():
            for command in node.commands:
                for operand in command.operands:
                    yield from _references(operand)
