"""OpenAI's and Anthropic's dialects, through their official clients."""

import base64
import json
import signal
import uuid

import anthropic
import ollama
import openai
import pytest
import zstandard

from tests.support.attachments import image_file, write_projector, write_seeing_model
from tests.support.harness import BRACKETS, HELLO, HELLO_TEXT, eventually, user
from tests.support.random_gguf import prompt, write_random_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls /v1/completions

WEATHER = {
    "name": "get_weather",
    "description": "Look up a forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
PARIS = {"city": "Paris"}
ANSWER = "It is sunny."
# The model thinks and calls, unless its prompt ends in <|answer|>, as it does after a result.
SCRIPT = (
    *("<think>", "Let me", " look.", "</think>"),
    *("<tool_call>", '{"name": "get_weather", ', '"arguments": {"city":"Paris"}}', "</tool_call>"),
    *("<|im_end|>", "<|answer|>", "It is", " sunny."),
)
TEMPLATE = (
    "{{ range .Tools }}[def]{{ .Function.Name }}{{ end }}{{ range .Messages }}"
    '{{ if eq .Role "user" }}[user]{{ .Content }}[assistant]'
    '{{ else if eq .Role "tool" }}[{{ .ToolName }}]{{ .Content }}<|answer|>'
    '{{ else if eq .Role "system" }}[system]{{ .Content }}'
    "{{ else }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}"
    '{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", '
    '"arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}{{ end }}<|im_end|>'
    "{{ end }}{{ end }}"
)
CLIENT = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": [user(text)]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": [user(text)], "max_tokens": 10**6},
}


def url_of(server):
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{url_of(server)}/v1", **CLIENT) as client:
        yield client


@pytest.fixture(scope="module")
def complete(server):
    """Not strictly, as the client's types lack the nulls that OpenAI itself sends."""
    with openai.OpenAI(base_url=f"{url_of(server)}/v1", api_key="-", max_retries=0) as client:
        yield client.completions.create


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=url_of(server), **CLIENT) as client:
        yield client


@pytest.fixture(scope="module")
def llama(server):
    def keep_counts(response):
        """The client drops the fields that it does not know."""
        client.counts = json.loads(response.read().splitlines()[-1])

    with ollama.Client(url_of(server), event_hooks={"response": [keep_counts]}) as client:
        yield client


@pytest.fixture(scope="module")
def agent(server):
    gguf = {"control_tokens": ("<|im_end|>", "<|answer|>"), "added_tokens": ("<think>", "</think>")}
    return server.create(SCRIPT, gguf=gguf, template=TEMPLATE)


@pytest.fixture(scope="module")
def dice(server):
    return server.create_from(write_random_model(server.folder / "random.gguf"))


@pytest.fixture(scope="module")
def endless(server):
    return server.create_endless()


# Each of these takes one turn as that client's users do: it adds the reply to the history, with a
# result for each call. It returns the text, the calls, and the prompt's whole and cached tokens.


def ollama_turn(client, model, history, stream):
    tools = [{"type": "function", "function": WEATHER}]
    reply = client.chat(model, history, tools=tools, stream=stream)
    chunks = list(reply) if stream else [reply]
    calls = [call for chunk in chunks for call in chunk.message.tool_calls or []]
    text = "".join(chunk.message.content for chunk in chunks)
    thinking = "".join(chunk.message.thinking or "" for chunk in chunks)
    history += [{"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls}]
    history += [{"role": "tool", "tool_name": c.function.name, "content": "Sunny"} for c in calls]
    made = [(call.function.name, call.function.arguments) for call in calls]
    return text, made, chunks[-1].prompt_eval_count, client.counts["prompt_eval_cached_count"]


def chat_turn(client, model, history, stream):
    tools = [{"type": "function", "function": WEATHER}]
    request = {"model": model, "messages": history, "tools": tools}
    if stream:
        options = {"include_usage": True}
        with client.chat.completions.stream(**request, stream_options=options) as events:
            reply = events.get_final_completion()
    else:
        reply = client.chat.completions.create(**request)
    message, usage = reply.choices[0].message, reply.usage
    calls = message.tool_calls or []
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    history += [message.to_dict()]
    history += [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in calls]
    made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    cached = usage.prompt_tokens_details.cached_tokens
    return message.content or "", made, usage.prompt_tokens, cached


def responses_turn(client, model, history, stream):
    request = {"model": model, "input": history, "tools": [{"type": "function", **WEATHER}]}
    if stream:
        with client.responses.stream(**request) as events:
            reply = events.get_final_response()
    else:
        reply = client.responses.create(**request)
    calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
    assert bool(usage.output_tokens_details.reasoning_tokens) == bool(calls)
    history += reply.output
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        for call in calls
    ]
    made = [(call.name, json.loads(call.arguments)) for call in calls]
    return reply.output_text, made, usage.input_tokens, usage.input_tokens_details.cached_tokens


def anthropic_turn(client, model, history, stream):
    tool = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}
    # Claude Code's first block differs at every turn.
    system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={uuid.uuid4().hex};"}]
    request = {"model": model, "system": system, "messages": history, "tools": [tool]}
    counted = client.messages.count_tokens(**request).input_tokens
    if stream:
        with client.messages.stream(**request, max_tokens=100) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**request, max_tokens=100)
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    history += [{"role": "assistant", "content": reply.content}]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Sunny"} for c in calls]
    history += [user(results)] if results else []
    cached = reply.usage.cache_read_input_tokens
    assert counted == reply.usage.input_tokens + cached
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, [(call.name, call.input) for call in calls], counted, cached


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("client", "take_turn"),
    [
        ("llama", ollama_turn),
        ("gpt", chat_turn),
        ("gpt", responses_turn),
        ("claude", anthropic_turn),
    ],
)
def test_a_tool_loop_ends_and_each_turn_reuses_those_before(
    request, server, agent, client, take_turn, stream
):
    client, history, turns = request.getfixturevalue(client), [], []
    questions = (f"{uuid.uuid4()} How is Paris?", "And now?")
    for question in questions:
        history.append(user(question))
        turns += [take_turn(client, agent, history, stream) for _ in range(2)]
    texts, calls, lengths, cached = zip(*turns, strict=True)
    assert texts == ("", ANSWER) * 2
    assert calls == ([("get_weather", PARIS)], []) * 2
    assert cached[0] < lengths[0] / 2
    assert all(reused >= earlier for earlier, reused in zip(lengths, cached[1:], strict=False))
    # Nothing was lost on the way back: the last prompt is that of the same chat in Ollama's form.
    call = {"function": {"name": "get_weather", "arguments": PARIS}}
    calling = {"role": "assistant", "thinking": "Let me look.", "tool_calls": [call]}
    result = {"role": "tool", "tool_name": "get_weather", "content": "Sunny"}
    answer = {"role": "assistant", "content": ANSWER}
    chat = (user(questions[0]), calling, result, answer, user(questions[1]), calling, result)
    same = server.chat(agent, *chat, tools=[{"type": "function", "function": WEATHER}])
    assert same["prompt_eval_cached_count"] + 1 == same["prompt_eval_count"] == lengths[-1]


def test_budget_tokens_closes_the_thinking(claude, agent):
    thinking = {"type": "enabled", "budget_tokens": 1}
    reply = claude.messages.create(
        model=agent, messages=[user("Hi")], max_tokens=20, thinking=thinking
    )
    assert reply.content[0].thinking == "Let me"


def test_n_replies_differ_repeat_with_a_seed_and_read_their_prompt_once(server, complete, dice):
    request = {"model": dice, "prompt": prompt(1, 300), "n": 6, "max_tokens": 8, "seed": 5}
    request |= {"temperature": 100, "logit_bias": {"2": -1000}}
    logged = len(server.log)
    first = complete(**request)
    assert server.log[logged:].count(": 299 of 300 tokens from") == 5
    texts = [choice.text for choice in first.choices]
    assert len(set(texts)) == 6
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (300, 48)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    *chunks, last = complete(**request, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert ["".join(p.text for p in parts if p.index == index) for index in range(6)] == texts
    assert last.usage.prompt_tokens_details.cached_tokens == 299


def test_echo_scores_each_token_of_a_batch_of_ids_as_generating_it_did(complete, dice):
    prompts = [prompt(2, 20), prompt(3, 7)]
    request = {"model": dice, "temperature": 0, "logprobs": 1, "frequency_penalty": 0}
    reply = complete(**request, prompt=prompts, max_tokens=1, echo=True)
    assert reply.usage.prompt_tokens == 27
    for choice, ids in zip(reply.choices, prompts, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.top_logprobs) == len(ids) + 1
        assert scores.token_logprobs[0] is None
        forced = complete(**request, prompt=ids[:-1], max_tokens=1, logit_bias={str(ids[-1]): 1000})
        [expected] = forced.choices[0].logprobs.token_logprobs
        assert scores.token_logprobs[-2] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_reply_gives_the_prompt_and_where_its_tokens_are(complete, hello, stream):
    reply = complete(
        model=hello, prompt="a é", echo=True, logprobs=0, max_tokens=0, n=2, stream=stream
    )
    choices = [chunk.choices[0] for chunk in reply][-2:] if stream else reply.choices
    assert [(each.text, each.finish_reason) for each in choices] == [("a é", "length")] * 2
    assert choices[0].logprobs == choices[1].logprobs
    assert choices[0].logprobs.tokens == ["", "a", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert choices[0].logprobs.text_offset == [0, 0, 1, 2, 2]


def test_a_completion_is_not_templated_and_takes_ollamas_options(complete, hello):
    extra = {"options": {"num_predict": 2}}
    reply = complete(model=hello, prompt="Hi", extra_body=extra)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("Hello,", 3)
    with pytest.raises(openai.BadRequestError, match="prompt: token id 99999 is outside"):
        complete(model=hello, prompt=[5, 99999])


def test_anthropics_stop_reason_says_what_ended_the_reply(claude, hello):
    def ending(**fields):
        reply = claude.messages.create(model=hello, messages=[user("Hi")], **fields)
        return "".join(each.text for each in reply.content), reply.stop_reason, reply.stop_sequence

    assert ending(max_tokens=9, stop_sequences=["x", "wor"]) == ("Hello, ", "stop_sequence", "wor")
    assert ending(max_tokens=9, thinking={"type": "adaptive"}) == (HELLO_TEXT, "end_turn", None)
    assert ending(max_tokens=1) == (HELLO[0], "max_tokens", None)
    assert ending(max_tokens=0) == ("", "max_tokens", None)
    length = claude.messages.count_tokens(model=hello, messages=[user("Hi")]).input_tokens
    narrow = {"options": {"num_ctx": length + 1}}
    assert ending(max_tokens=9, extra_body=narrow)[1] == "model_context_window_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_too_long_a_prompt_is_refused_with_the_numbers(server, claude, hello, path, stream):
    text = "x" * 3000
    error = server.error(400, path, model=hello, stream=stream, **ROUTES[path](text))
    length = claude.messages.count_tokens(model=hello, messages=[user(text)]).input_tokens
    if path == "/v1/messages":
        assert error["message"] == f"prompt is too long: {length} tokens > 2048 maximum"
    else:
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 2048" in error["message"]
        assert str(3001 if path == "/v1/completions" else length) in error["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_every_refusal_has_its_dialects_shape(server, path):
    bomb = zstandard.compress(b" " * (2**26 + 1)) if path == "/v1/responses" else None
    zstd = {"Content-Encoding": "zstd"}
    absent = json.dumps({"model": "absent", **ROUTES[path]("Hi")}).encode()
    replies = [
        (400, server.http.post(path, content="{")),
        (400, server.http.post(path, content=absent, headers=zstd)),
        (404, server.http.post(path, content=zstandard.compress(absent), headers=zstd)),
        (404, server.http.get(f"{path}/nothing")),
        (405, server.http.get(path)),
        *([(413, server.http.post(path, content=bomb, headers=zstd))] if bomb else []),
    ]
    for status, reply in replies:
        assert reply.status_code == status
        assert reply.json()["error"].keys() >= {"type", "message"}
        assert reply.json().get("type") == ("error" if path == "/v1/messages" else None)


def test_a_name_with_a_slash_is_listed_and_retrieved(server, gpt, claude, hello):
    server.http.post("/api/copy", json={"source": hello, "destination": "ann/hi:v1"})
    for client in (gpt, claude):
        assert "ann/hi:v1" in [model.id for model in client.models.list()]
        assert client.models.retrieve("ann/hi:v1").id == "ann/hi:v1"
    assert server.get("/v1/models/ann/hi:v1")["owned_by"] == "ann"


def test_a_client_that_leaves_frees_the_slots_of_all_its_choices(server, gpt, endless):
    request = {"model": endless, "messages": [user("Hi")], "max_tokens": -1}
    with gpt.chat.completions.create(**request, n=50, stream=True):
        assert eventually(lambda: len(server.busy_slots()) > 1)
    assert eventually(lambda: not server.busy_slots())


def test_a_fault_in_mid_stream_becomes_each_clients_exception(server, gpt, claude, endless):
    request = {"model": endless, "stream": True, "extra_body": {"options": {"num_predict": -1}}}
    streams = [
        (openai, gpt.chat.completions.create(messages=[user("Hi")], n=2, **request)),
        (openai, gpt.responses.create(input="Hi", **request)),
        (anthropic, claude.messages.create(messages=[user("Hi")], max_tokens=10**6, **request)),
    ]
    for worker in server.children():
        worker.send_signal(signal.SIGKILL)
    for library, stream in streams:
        with stream, pytest.raises(library.APIError, match="worker"):
            list(stream)


def test_a_response_with_thinking_ends_well_though_its_model_was_deleted(server, gpt):
    script, tags = ("<think>", "Hm", "."), {"added_tokens": ("<think>", "</think>")}
    model = server.create(script, gguf=tags | {"then": "repeat"}, template=TEMPLATE)
    options = {"options": {"num_thread": 1, "draft_num_predict": 0}}
    stream = gpt.responses.create(
        model=model, input="Hi", max_output_tokens=600, stream=True, extra_body=options
    )
    server.delete(model).raise_for_status()
    *_, last = stream
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 600)


def test_more_choices_than_slots_all_come_and_share_one_reading(server, gpt, hello):
    logged, question = len(server.log), f"{uuid.uuid4()} " * 4
    reply = gpt.chat.completions.create(model=hello, messages=[user(question)], n=40)
    assert [(each.index, each.message.content) for each in reply.choices] == [
        (index, HELLO_TEXT) for index in range(40)
    ]
    length = reply.usage.prompt_tokens
    assert server.log[logged:].count(f": {length - 1} of {length} tokens from") == 39


def test_what_a_dialect_leaves_out_is_in_the_log(server, gpt, claude, agent, hello):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    extra = {"chat_template_kwargs": {"persona": "pirate"}}
    gpt.chat.completions.create(model=agent, messages=[user("Hi")], tools=tools, extra_body=extra)
    thinking = {"type": "enabled", "budget_tokens": 1024}
    claude.messages.create(model=hello, messages=[user("Hi")], max_tokens=9, thinking=thinking)
    for words in ("a tool is strict", "kwargs: 'persona'", "thinking was asked for and dropped"):
        assert words in server.log


def test_an_image_keeps_its_place_among_a_messages_parts_and_is_counted(server, gpt, claude):
    write_seeing_model(server.folder / "seer.gguf")
    write_projector(server.folder / "eyes.gguf")
    files = {
        name: server.upload((server.folder / name).read_bytes())
        for name in ("seer.gguf", "eyes.gguf")
    }
    server.call("/api/create", model="seer", files=files, template=BRACKETS)
    data = base64.b64encode(image_file(1)).decode()
    before, after = ({"type": "text", "text": text} for text in ("Is this", "a cat?"))
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    placed = user("Is this[img]a cat?") | {"images": [data]}
    length = server.chat("seer", placed, options={"num_predict": 1})["prompt_eval_count"]

    chat = [user([before, part, after])]
    usage = gpt.chat.completions.create(model="seer", messages=chat, max_tokens=1).usage
    assert usage.prompt_tokens == usage.prompt_tokens_details.cached_tokens + 1 == length
    request = {"model": "seer", "messages": [user([before, block, after])]}
    usage = claude.messages.create(**request, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, length - 1)
    for options in ({}, {"num_ctx": 64}):  # whether or not it fits
        counted = claude.messages.count_tokens(**request, extra_body={"options": options})
        assert counted.input_tokens == length
