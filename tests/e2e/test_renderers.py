"""Models that name one of Ollama's renderers."""

import pytest

from tests.support.harness import BRACKETS, HELLO_TEXT, assistant, user

NO_JINJA = {"chat_template": None}
GEMMA4_TOKENS = ("<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>")
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def test_a_model_with_only_a_renderer_thinks_calls_and_ends_its_turn(server):
    reply = ["<|channel>", "thought\nHm.", "<channel|>", "<|tool_call>"]
    reply += ['call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', "<turn|>", "and on"]
    gguf = NO_JINJA | {"control_tokens": GEMMA4_TOKENS}
    model = server.create(reply, gguf=gguf, renderer="gemma4", template="{{ .Prompt }}")
    answer = server.chat(model, user("Hi<turn|>"), tools=[WEATHER])
    (call,) = answer["message"]["tool_calls"]
    assert (answer["message"]["thinking"], answer["message"]["content"]) == ("Hm.", "")
    assert (call["function"]["name"], call["function"]["arguments"]) == (
        "weather",
        {"city": "Oslo"},
    )
    shown = server.call("/api/show", model=model)
    assert shown["template_source"] == "renderer"
    assert shown["capabilities"] == ["completion", "thinking", "tools"]
    assert "warnings" not in answer | shown


def test_a_copy_of_gemma4_gets_the_form_that_its_own_name_says(server):
    small = server.create(gguf=NO_JINJA, renderer="gemma4", name="gemma4:latest")
    server.http.post("/api/copy", json={"source": small, "destination": "gemma4:31b"})
    start = "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"
    assert server.rendered(small, think=False) == start
    assert server.rendered("gemma4:31b", think=False) == start + "<|channel>thought\n<channel|>"


@pytest.mark.parametrize(
    ("renderer", "last"),
    [("glm-4.7", assistant("Well")), ("qwen3-vl-thinking", assistant("") | {"thinking": "Well"})],
)
def test_thinking_that_the_prompt_leaves_open_after_a_last_reply_is_thinking(
    server, renderer, last
):
    model = server.create(["Hm.", "</think>", "Yes"], gguf=NO_JINJA, renderer=renderer)
    message = server.chat(model, user("Hi"), last)["message"]
    assert (message["thinking"], message["content"]) == ("Hm.", "Yes")


def test_the_ggufs_own_template_comes_before_the_renderers(server):
    model = server.create(renderer="gemma4")
    assert server.rendered(model) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("template", ["", "{{.Prompt}}\n"])
def test_an_unknown_renderer_without_a_template_is_an_error_that_names_it(server, template):
    model = server.create(gguf=NO_JINJA, renderer="shared/arg_tags", template=template)
    error = server.error(400, "/api/chat", model=model, messages=[user("Hi")], tools=[WEATHER])
    assert "renderer 'shared/arg_tags'" in error
    assert server.error(400, "/api/generate", model=model, prompt="Hi") == error
    assert "'shared/arg_tags'" in server.call("/api/show", model=model)["warnings"][0]
    assert server.generate(model, raw=True)["response"] == HELLO_TEXT


def test_an_unknown_renderer_uses_the_modelfiles_template(server):
    model = server.create(gguf=NO_JINJA, renderer="newer", template=BRACKETS)
    assert server.rendered(model) == "[user]Hi[assistant]"
