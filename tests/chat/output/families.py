"""Made-up templates, one for each way in which real ones write calls and thinking."""

from functools import cache

from puna.chat.inspection import find_end_of_turn, inspect
from puna.chat.output.learning import learn_format
from puna.chat.output.output_parser import ExpectedOutput, OutputParser
from puna.chat.output.tool_schemas import tools_by_name
from puna.chat.rendering import SpecialTexts, render, render_as_is
from puna.chat.templates import Template
from puna.messages.conversation import Conversation, Message, SpecialTokens
from puna.messages.generate import Delta

SPECIAL = SpecialTokens("<s>", "</s>", {"<s>": 1, "</s>": 2, "<over>": 3}, {}, frozenset([2]))
QUESTION = Message("user", "Well?")


def jinja(call, *, before="", between="", after="", thought="", text="{{ m.content }}", prompt=""):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
        "<turn>{{ m.role }}:{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        + thought
        + text
        + "{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}{% set n = loop.index0 %}"
        + call
        + "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
        + after
        + "{% endif %}{% endif %}<over>{% endfor %}"
        + "{% if add_generation_prompt %}<turn>assistant:"
        + prompt
        + "{% endif %}"
    )


def pairs(pair, separator=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        + pair
        + "{% if not loop.last %}"
        + separator
        + "{% endif %}{% endfor %}"
    )


OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
BARE = "{{ v if v is string else v | tojson }}"
MUSING = "{% if m.thinking %}<muse>\n{{ m.thinking }}\n</muse>\n\n{% endif %}"
SOURCES = {
    "json": jinja("<use>\n" + OBJECT + "\n</use>", between="{{ '\n' }}", thought=MUSING),
    "bare": jinja('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', text=(
        "{% if not m.tool_calls %}{{ m.content }}{% endif %}"
    )),
    "list": jinja(
        '{"n": "{{ n }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}',
        before="[ACT][", between=", ", after="][/ACT]",
        text="{% if m.content %}[SAY]{{ m.content }}[/SAY]{% endif %}",
    ),
    "keyed": jinja(
        '{"{{ f.name }}": {{ f.arguments | tojson }}}', before="<do>[", between=", ", after="]</do>"
    ),
    "nested": jinja("<use>{{ c | tojson }}</use>"),
    "headed": jinja("[RUN]{{ f.name }}[REF]{{ c.id }}[WITH]{{ f.arguments | tojson }}"),
    "numbered": jinja(
        "<one>fn.{{ f.name }}:{{ n }}<in>\n```json\n{{ f.arguments | tojson }}\n```</one>",
        before="<all>", after="</all>",
    ),
    "addressed": jinja(
        "{% if m.content or n %}=>>{% endif %}{{ f.name }}\n{{ f.arguments | tojson }}",
        text="{% if m.content %}user\n{{ m.content }}{% endif %}", prompt="=>>",
    ).replace("{% else %}", "{% else %}=>>", 1),
    "tagged": jinja(
        "<use>\n<fn={{ f.name }}>\n" + pairs("<in={{ k }}>\n{{ v }}\n</in>\n") + "</fn>\n</use>",
        thought="<muse>{{ m.thinking }}</muse>",
        prompt="<muse>{% if enable_thinking is false %}</muse>{% endif %}",
    ),
    "typed": jinja(
        '<run tool="{{ f.name }}">'
        + pairs('<in key="{{ k }}" text="{{ v is string }}">' + BARE + "</in>")
        + "</run>",
        before="<runs>", after="</runs>",
    ),
    "elements": jinja("<use>{{ f.name }}" + pairs("<{{ k }}>" + BARE + "</{{ k }}>") + "</use>"),
    "escaped": jinja(
        "<use>{{ f.name }}"
        + pairs("<k>{{ k }}</k><v>{{ v | e if v is string else v | tojson }}</v>")
        + "</use>"
    ),
    "python": jinja(
        "{{ f.name }}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")",
        before="<py>[", between=", ", after="]</py>",
    ),
    "careless python": jinja(
        "{{ f.name }}("
        + pairs("{{ k }}={% if v is string %}\"{{ v }}\"{% else %}{{ v }}{% endif %}", ", ")
        + ")",
        before="<py>[", between=", ", after="]</py>",
    ),
    "braces": jinja(
        "<use>go:{{ f.name }}{{ '{' }}"
        + pairs("{{ k }}:{{ '<q>' + v + '<q>' if v is string else v | tojson }}", ",")
        + "}</use>"
    ),
    "go": (
        "{{ .Tools }}{{ range .Messages }}[{{ .Role }}]"
        "{{ if .Thinking }}<muse>{{ .Thinking }}</muse>{{ end }}{{ .Content }}"
        '{{ range .ToolCalls }}<use>{"name": "{{ .Function.Name }}", '
        '"arguments": {{ .Function.Arguments }}}</use>{{ end }}<over>{{ end }}[assistant]'
    ),
}  # fmt: skip
UNQUOTED = jinja("{{ f.name }}(" + pairs("{{ k }}={{ v }}", ", ") + ")", before="[", after="]")
ALL_QUOTED = jinja("{{ f.name }}(" + pairs('{{ k }}="{{ v }}"', ", ") + ")", before="[", after="]")
# Enough to be known as Harmony, whose replies the tests spell out.
HARMONY = jinja("", prompt="{# <|channel|>analysis<|message|> thinking #}")


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = (
    tool(
        "book",
        ["code"],
        code={"type": "string"},
        nights={"type": "integer"},
        price={"type": "number"},
        pets={"type": "boolean"},
        extras={"type": "array"},
        guest={"type": "object"},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    ),
    tool("book.list-all"),
)


def template(source):
    return Template(source, "modelfile")


@cache
def learned(source):
    own = template(source)
    return learn_format(own, inspect(own).capabilities, SPECIAL, find_end_of_turn(own, SPECIAL))


def prompt(source, tools=TOOLS, think=None):
    conversation = Conversation((QUESTION,), tools, think)
    return render(template(source), conversation, SpecialTexts()).prompt.text


def expecting(source, tools=TOOLS, think=False, **more):
    form = learned(source)
    is_open = bool(form.thinking) and prompt(source, tools, think).endswith(form.thinking.opener)
    return ExpectedOutput(form, tools_by_name(tools), is_open, **more)


def written(source, answer):
    """What a model that follows its template writes for this answer."""
    think = bool(answer.thinking)
    conversation = Conversation((QUESTION, answer), TOOLS, think)
    whole = render_as_is(template(source), conversation, SpecialTexts(), open_reply=False)
    start = prompt(source, think=think)
    assert whole.startswith(start)
    return whole.removeprefix(start).partition("<over>")[0]


def deltas(expected, pieces):
    parser = OutputParser(expected)
    return [part for piece in pieces for part in parser.feed(Delta(piece))] + parser.close()


def split(expected, text):
    """Thinking, content and calls, which must be the same whole as a character at a time."""

    def folded(parts):
        calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
        return "".join(p.thinking for p in parts), "".join(p.text for p in parts), calls

    whole = folded(deltas(expected, [text]))
    assert repr(folded(deltas(expected, text))) == repr(whole)
    return whole
