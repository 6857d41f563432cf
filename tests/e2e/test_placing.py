"""Text that a template has no place for still reaches the model."""

import pytest

from tests.support.harness import assistant, system, user

TURNS = (
    "{% for m in messages %}{% if m.role == 'user' %}[U]{{ m.content }}"
    "{% elif m.role == 'assistant' %}[A]{{ m.content }}{% endif %}{% endfor %}[A]"
)
ONE_SYSTEM = "{% if messages[0].role == 'system' %}[S]{{ messages[0].content }}{% endif %}" + TURNS
CALL = assistant("") | {"tool_calls": [{"function": {"name": "sky", "arguments": {"at": 1}}}]}
CALL_TEXT = '{"name": "sky", "arguments": {"at": 1}}'
TOOL_TURN = (user("Hi"), CALL, {"role": "tool", "tool_name": "sky", "content": "Blue"})


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (TURNS, "[U]One\n\nTwo\n\nHi[A]Yo[U]Three\n\nSo?[A]"),
        (ONE_SYSTEM, "[S]One\n\nTwo[U]Hi[A]Yo[U]Three\n\nSo?[A]"),
    ],
)
def test_every_system_message_reaches_the_model(server, template, prompt):
    model = server.create(gguf={"chat_template": template})
    chat = (system("One"), system("Two"), user("Hi"), assistant("Yo"), system("Three"), user("So?"))
    assert server.rendered(model, *chat) == prompt
    (warning,) = server.chat(model, *chat)["warnings"]
    assert "no place for some system messages" in warning
    assert "warnings" not in server.chat(model, user("Hi"))


@pytest.mark.parametrize("template", [TURNS, "[U]{{ .Prompt }}[A]{{ .Response }}"])
def test_a_model_without_tools_still_reads_earlier_calls_and_results(server, template):
    prompt = server.rendered(server.create(template=template), *TOOL_TURN)
    assert prompt == f"[U]Hi[A]{CALL_TEXT}[U]Result of sky:\nBlue[A]"


def test_chatml_shows_earlier_calls(server):
    prompt = server.rendered(server.create(gguf={"chat_template": None}), *TOOL_TURN)
    assert f"assistant\n{CALL_TEXT}<|im_end|>\n<|im_start|>tool\nBlue" in prompt


def test_a_go_template_that_skips_results_renders_as_in_ollama_and_says_so(server):
    template = '{{ range .Messages }}{{ if ne .Role "tool" }}[{{ .Content }}]{{ end }}{{ end }}'
    model = server.create(template=template)
    assert server.rendered(model, *TOOL_TURN) == "[Hi][]"
    assert "no place for tool results" in server.chat(model, *TOOL_TURN)["warnings"][0]
