"""Summaries of a history, as Codex and OpenAI's SDK ask for them."""

import json

import pytest

from tests.support.harness import HELLO_TEXT, assistant, user

HISTORY = [user("Fix the parser. " * 20), assistant("It is fixed."), user("Thanks.")]
CALL = {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": '{"path":"src"}'}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "main.py"}


def compact(server, model, items, **fields):
    return server.call("/v1/responses/compact", model=model, input=items, **fields)


def payload(reply):
    (item,) = reply["output"]
    assert item["type"] == "compaction"
    return json.loads(item["encrypted_content"])


def count(server, model, items):
    return server.call("/v1/responses/input_tokens", model=model, input=items)["input_tokens"]


def test_a_history_is_summarised_from_the_cache_and_can_be_continued(server, hello):
    before = server.call("/v1/responses", model=hello, input=HISTORY)["usage"]["input_tokens"]
    reply = compact(server, hello, HISTORY)
    assert (reply["object"], payload(reply)["summary"]) == ("response.compaction", HELLO_TEXT)
    assert reply["usage"]["input_tokens_details"]["cached_tokens"] >= before - 32
    after = server.call("/v1/responses", model=hello, input=[*reply["output"], user("Go on.")])
    assert count(server, hello, "Go on.") < after["usage"]["input_tokens"] < before


def test_codexs_trigger_streams_exactly_one_item(server, hello):
    body = {"model": hello, "input": [*HISTORY, {"type": "compaction_trigger"}], "stream": True}
    lines = server.http.post("/v1/responses", json=body).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    assert events[-1]["response"]["output"] == items
    assert payload({"output": items})["summary"] == HELLO_TEXT


def test_a_history_longer_than_the_context_is_read_in_pieces(server, hello):
    items = [each for n in range(8) for each in (user(f"{n}?" * 100), assistant(f"{n}!" * 50))]
    logged = len(server.log)
    reply = compact(server, hello, items, num_ctx=1024)
    assert reply["usage"]["input_tokens"] > count(server, hello, items) > 2 * 1024
    assert "truncated" not in server.log[logged:]


def test_a_message_longer_than_the_context_loses_only_its_start(server, hello):
    reply = compact(server, hello, [*HISTORY, CALL, RESULT | {"output": "x" * 5000}])
    assert payload(reply)["summary"] == HELLO_TEXT
    assert "characters were cut" in server.log
    assert "messages were dropped" not in server.log


@pytest.mark.parametrize(("ending", "kept"), [([CALL], ["c1"]), ([CALL, RESULT], [])])
def test_only_a_call_that_awaits_its_result_is_kept(server, hello, ending, kept):
    reply = compact(server, hello, [*HISTORY, *ending])
    assert [each["tool_calls"][0]["id"] for each in payload(reply)["retained"]] == kept
    assert (
        payload(compact(server, hello, reply["output"]))["retained"] == payload(reply)["retained"]
    )


def test_an_item_from_elsewhere_is_left_out_and_one_of_a_later_version_is_refused(server, hello):
    foreign = {"type": "compaction", "encrypted_content": "gAAAAAB"}
    assert count(server, hello, [foreign, user("Hi")]) == count(server, hello, "Hi")
    later = foreign | {"encrypted_content": '{"type":"ollama_compaction","version":2,"summary":""}'}
    error = server.error(400, "/v1/responses", model=hello, input=[later])
    assert error["message"].startswith("input[0].encrypted_content.version")


def test_an_empty_summary_never_replaces_a_history(server):
    error = server.error(500, "/v1/responses/compact", model=server.create([" "]), input=HISTORY)
    assert "empty summary" in error["message"]
