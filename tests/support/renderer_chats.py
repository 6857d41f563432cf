"""Seeded chat requests for Ollama's renderers, and replies in the syntax of each one's models."""

# ruff: noqa: RUF001

import base64
import hashlib
import json
import random
from pathlib import Path

from tests.support.attachments import image_file

REFERENCE = Path(__file__).parents[1] / "data" / "renderers.json"

# These are the renderers of Ollama 0.24, each with its parser and what its models can do.
RENDERERS = {
    "gemma4": ("gemma4", "tools thinking vision"),
    "gemma4-small": ("gemma4", "tools thinking vision"),
    "gemma4-large": ("gemma4", "tools thinking vision"),
    "functiongemma": ("functiongemma", "tools"),
    "qwen3.5": ("qwen3.5", "tools thinking vision"),
    "qwen3-coder": ("qwen3-coder", "tools"),
    "qwen3-vl-instruct": ("qwen3-vl-instruct", "tools vision"),
    "qwen3-vl-thinking": ("qwen3-vl-thinking", "tools thinking vision"),
    "glm-4.7": ("glm-4.7", "tools thinking"),
    "glm-ocr": ("glm-ocr", "tools vision"),
    "laguna": ("laguna", "tools thinking"),
    "nemotron-3-nano": ("nemotron-3-nano", "tools thinking vision"),
    "lfm2": ("lfm2", "tools vision"),
    "lfm2-thinking": ("lfm2-thinking", "tools thinking vision"),
    "cogito": ("cogito", "tools thinking"),
    "deepseek3.1": ("deepseek3", "tools thinking"),
    "olmo3": ("olmo3", "tools"),
    "olmo3.1": ("olmo3", "tools"),
    "olmo3-think": ("olmo3-think", "thinking"),
    "olmo3-32b-think": ("olmo3-think", "thinking"),
}

_PHRASES = (
    "What is the weather in Oslo?",
    "Answer briefly.",
    "It's 5 °C, with snow: stay in.",
    'She said "no", twice.',
    "if a < b && b > c:\n    return {'k': [1, 2]}",
    "東京の天気は？ 🙂",
    "C:\\temp\\new.txt",
    "First line\n\nSecond line",
    '{"ok": true, "rows": 3}',
    "{{ braces }} and {% tags %}",
    "a\ttab",
    "42",
)
_PADDING = ("",) * 9 + (" ", "\n", "\n\n")
_TOOL_NAMES = ("get_weather", "search", "Read", "fs.write-file", "run_sql")
_KEYS = ("city", "unit", "query", "Path", "limit", "tags", "options", "dry_run", "max-age", "id")
_IMAGE = base64.b64encode(image_file(0)).decode()


def fingerprint(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


def chat_request(renderer, seed):
    """Return a body for /api/chat that asks only for what the renderer's models can do."""
    dice, abilities = random.Random(f"{renderer} {seed}"), RENDERERS[renderer][1].split()
    has_tools = "tools" in abilities and dice.random() < 0.6
    tools = [_tool(dice, name) for name in dice.sample(_TOOL_NAMES, dice.randint(1, 3))]
    messages = [{"role": "system", "content": _text(dice)}] if dice.random() < 0.5 else []
    for turn in range(dice.randint(1, 3)):
        if turn:
            messages.append(_answer(dice))
        if dice.random() < 0.01:
            messages.append({"role": "system", "content": _text(dice)})
        for _ in range(1 if dice.random() < 0.93 else 2):
            messages.append(_question(dice, "vision" in abilities))
        for _ in range(dice.choice((0, 0, 1, 1, 2)) if has_tools else 0):
            messages += _tool_round(dice, tools)
    if dice.random() < 0.08:
        messages.append(_answer(dice))
    levels = (True, True, "low", "high") if "thinking" in abilities else ()
    is_offered = has_tools and dice.random() < 0.95
    think = dice.choice((None, None, False, False, *levels))
    return {"messages": messages, "tools": tools if is_offered else [], "think": think}


def _text(dice):
    phrases = " ".join(dice.sample(_PHRASES, dice.randint(1, 2)))
    return dice.choice(_PADDING) + phrases + dice.choice(_PADDING)


def _question(dice, can_see):
    message = {"role": "user", "content": _text(dice)}
    if can_see and dice.random() < 0.12:
        content = dice.choice((_text(dice), _text(dice), "", "Compare [img] with mine."))
        return message | {"content": content, "images": [_IMAGE] * dice.randint(1, 2)}
    if dice.random() < 0.03:
        message["content"] += dice.choice((" /think", " /no_think", "/nothink"))
    return message


def _answer(dice):
    message, chance = {"role": "assistant", "content": _text(dice)}, dice.random()
    if chance < 0.06:  # Some clients send thinking back inside the text.
        message["content"] = f"<think>\n{_text(dice)}\n</think>\n\n{_text(dice)}"
    return message | ({"thinking": _text(dice)} if chance > 0.6 else {})


def _tool_round(dice, tools):
    calls, results, naming = [], [], dice.choice(("name", "name", "id", "both", "neither"))
    for tool in dice.choices(tools, k=dice.choice((1, 1, 1, 2, 3))):
        name, parameters = tool["function"]["name"], tool["function"].get("parameters", {})
        schemas = list(parameters.get("properties", {}).items())
        chosen = dice.sample(schemas, dice.randint(0, len(schemas)))
        arguments = {key: _value(dice, schema) for key, schema in chosen}
        call = {"function": {"name": name, "arguments": arguments}}
        result = {"role": "tool", "content": _text(dice) if dice.random() < 0.95 else ""}
        if naming in ("name", "both"):
            result["tool_name"] = name
        if naming in ("id", "both"):
            call["id"] = result["tool_call_id"] = f"call_{dice.randrange(10**8)}"
        calls.append(call)
        results.append(result)
    caller = (
        _answer(dice) | {"tool_calls": calls} | ({"content": ""} if dice.random() < 0.6 else {})
    )
    return [caller, *results]


def _tool(dice, name):
    function = {"name": name} | ({"description": _text(dice)} if dice.random() < 0.9 else {})
    if dice.random() < 0.95:
        function["parameters"] = _object(dice, depth=0)
    return {"type": "function", "function": function}


def _object(dice, depth):
    keys = dice.sample(_KEYS, dice.randint(1, 2) if depth else dice.randint(0, 4))
    schema = {"type": "object", "properties": {key: _schema(dice, depth + 1) for key in keys}}
    return schema | ({"required": keys[:2]} if dice.random() < 0.7 else {})


def _schema(dice, depth):
    kinds = ["string"] * 8 + ["integer"] * 3 + ["number", "boolean", "boolean", "enum", "enum"]
    kinds += ["array", "array", "object", "union", "anyOf"] if depth < 3 else []
    match kind := dice.choice(kinds):
        case "enum":
            schema = {"type": "string", "enum": ["celsius", "fahrenheit", "a<b"]}
        case "array":
            schema = {"type": "array", "items": _schema(dice, depth + 1)}
        case "object":
            schema = _object(dice, depth) if dice.random() < 0.8 else {"type": "object"}
        case "union":
            schema = {"type": ["string", "null"]}
        case "anyOf":
            schema = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
        case _:
            schema = {"type": kind}
    if dice.random() < 0.02:  # Ollama cuts these keys.
        schema |= dice.choice(({"default": 1}, {"minimum": 0, "maximum": 9}, {"title": "A"}))
    members = list((schema | ({"description": _text(dice)} if dice.random() < 0.8 else {})).items())
    return dict(dice.sample(members, len(members)))


def _value(dice, schema):
    match schema.get("type"):
        case "integer":
            return dice.randint(-5, 5000)
        case "number":
            return dice.choice((2.0, -12.5, 0.001, 59.9139))
        case "boolean":
            return dice.random() < 0.5
        case "array":
            return [_value(dice, schema["items"]) for _ in range(dice.randint(0, 2))]
        case "object":
            return {key: _value(dice, each) for key, each in schema.get("properties", {}).items()}
        case list() if dice.random() < 0.2:
            return None
    return dice.choice(schema.get("enum") or [_text(dice)])


def _tagged(before, between, after, head="<tool_call>{}", tail="</tool_call>"):
    def write(name, arguments):
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        pairs = "".join(before + key + between + text + after for key, text in texts.items())
        return head.format(name) + pairs + tail

    return write


def _braced(opener, quote, closer):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{literal(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(literal, value)) + "]"
        return quote + value + quote if isinstance(value, str) else json.dumps(value)

    return lambda name, arguments: f"{opener}call:{name}{literal(arguments)}{closer}"


def _python(name, arguments):
    return f"{name}({', '.join(f'{k}={json.dumps(v)}' for k, v in arguments.items())})"


def _enveloped(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _deepseek(head, tail):
    opener, closer = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    return lambda name, values: opener + head.format(name) + json.dumps(values) + tail + closer


_FUNCTION = _tagged(
    "<parameter=",
    ">\n",
    "\n</parameter>\n",
    "<tool_call>\n<function={}>\n",
    "</function>\n</tool_call>",
)
_GLM = _tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
_LAGUNA = _tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "<tool_call>{}\n")
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
# By parser, these are a model's thinking, one call, what joins calls, and what surrounds them.
_SYNTAXES = {
    "gemma4": [
        (
            "<|channel>thought\n{}\n<channel|>",
            _braced("<|tool_call>", '<|"|>', "<tool_call|>"),
            "",
            "{}",
        )
    ],
    "functiongemma": [
        ("", _braced("<start_function_call>", "<escape>", "<end_function_call>"), "", "{}")
    ],
    "qwen3.5": [("{}\n</think>\n\n", _FUNCTION, "\n", "{}")],
    "qwen3-coder": [("", _FUNCTION, "\n", "{}")],
    "qwen3-vl-instruct": [("", _enveloped, "\n", "{}")],
    "qwen3-vl-thinking": [("{}\n</think>\n\n", _enveloped, "\n", "{}")],
    "glm-4.7": [("{}</think>", _GLM, "", "{}")],
    "glm-ocr": [("", _GLM, "\n", "{}")],
    "laguna": [("<think>{}</think>\n", write, "\n", "{}") for write in (_LAGUNA, _enveloped)],
    "nemotron-3-nano": [("{}\n</think>\n", _FUNCTION, "\n", "{}")],
    "lfm2": [("", _python, ", ", "<|tool_call_start|>[{}]<|tool_call_end|>")],
    "lfm2-thinking": [
        ("<think>{}</think>", _python, ", ", "<|tool_call_start|>[{}]<|tool_call_end|>")
    ],
    "cogito": [
        (
            "{}\n</think>\n",
            _deepseek("function<｜tool▁sep｜>{}\n```json\n", "\n```"),
            "\n",
            _DEEPSEEK_CALLS,
        )
    ],
    "deepseek3": [("{}</think>", _deepseek("{}<｜tool▁sep｜>", ""), "", _DEEPSEEK_CALLS)],
    "olmo3": [("", _python, "\n", "<function_calls>{}</function_calls>")],
    "olmo3-think": [("{}</think>\n\n", None, "", "")],
}


def model_reply(renderer, seed):
    """Return a request, the text of a model's reply to it, and what the model meant by that."""
    dice = random.Random(f"reply {renderer} {seed}")
    thought_form, write, joint, calls_form = dice.choice(_SYNTAXES[RENDERERS[renderer][0]])
    tools = [_tool(dice, name) for name in ("get_weather", "Read")] if write else []
    thinks = bool(thought_form) and (not write or dice.random() < 0.6)
    is_calling = bool(write) and dice.random() < 0.8
    made = _tool_round(dice, tools)[0]["tool_calls"] if is_calling else []
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in made]
    thinking = _text(dice).strip() * thinks
    content = _text(dice).strip() * (not calls or dice.random() < 0.4)
    text = thought_form.format(thinking) * thinks + content
    text += calls_form.format(joint.join(write(*call) for call in calls)) if calls else ""
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "think": thinks}
    return request, text, [thinking, content, calls]
