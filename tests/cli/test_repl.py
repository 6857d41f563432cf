"""The chat on a terminal."""

import shlex
import sys
from contextlib import ExitStack

import pytest

from tests.cli.terminal import CTRL_C, CTRL_D, CTRL_G, UP, on_terminal
from tests.support.harness import assistant, environment, eventually, system, user

FINE = assistant("Fine")


@pytest.fixture
def open_chat(tmp_path):
    with ExitStack() as stack:

        def start(host, model="m", **settings):
            settings = environment(tmp_path, OLLAMA_HOST=host, HOME=str(tmp_path), **settings)
            terminal = stack.enter_context(on_terminal(["run", model], settings))
            terminal.prompt()
            return terminal

        yield start


@pytest.fixture
def scripted(stand_in):
    stand_in.answer("/api/generate", {"done": True})
    stand_in.answer("/api/chat", {"message": FINE}, {"done": True})
    return stand_in


def last_messages(server):
    messages = server.sent("/api/chat")[-1]["messages"]
    return [{"role": each["role"], "content": each["content"]} for each in messages]


def test_a_chat_remembers_takes_several_lines_and_outlives_errors(scripted, open_chat):
    chat = open_chat(scripted.host)
    assert "Fine" in chat.enter("One")
    chat.enter('"""Two\r\r/bye\r  three"""')
    scripted.answer_first("/api/chat", {"error": "the queue is full"}, status=503)
    assert "Error: the queue is full" in chat.enter("Lost")
    assert "Unknown command '/nope'" in chat.enter("/nope")
    chat.press('"""Dropped\r')
    chat.expect("Close with")
    chat.press(CTRL_C)
    chat.prompt()
    chat.press(CTRL_C)
    chat.expect("Use Ctrl + d or /bye to exit.")
    chat.prompt()
    chat.enter("\x1b[200~// pasted\r\ncode\x1b[201~")
    assert last_messages(scripted) == [
        *(user("One"), FINE, user("Two\n\n/bye\n  three"), FINE),
        user("// pasted\ncode"),
    ]
    chat.enter("/clear")
    chat.enter("Anew")
    assert last_messages(scripted) == [user("Anew")]
    chat.press(CTRL_D)
    assert chat.exit_code() == 0


def test_what_is_set_reaches_the_next_request_and_what_is_wrong_does_not(scripted, open_chat):
    chat = open_chat(scripted.host)
    chat.enter('/set system """Be\rbrief"""')
    chat.enter("/set parameter temperature 0.5")
    chat.enter('/set parameter stop END "a b"')
    chat.enter("/set format json")
    assert "does not support thinking" in chat.enter("/set think low")
    assert "did you mean 'top_k'" in chat.enter("/set parameter topk 1")
    assert "must be a whole number" in chat.enter("/set parameter seed x")
    assert "mirostat" in chat.enter("/set parameter mirostat 7").partition("Error")[2]
    assert "Be\nbrief" in chat.enter("/show system")
    assert "0.5" in chat.enter("/show parameters")
    assert "/set wordwrap" in chat.enter("/set")
    assert "Ctrl-G" in chat.enter("/? shortcuts")
    chat.enter("Hi")
    request = scripted.sent("/api/chat")[-1]
    assert request["options"] == {"temperature": 0.5, "stop": ["END", "a b"]}
    assert (request["format"], request["think"]) == ("json", "low")
    assert last_messages(scripted) == [system("Be\nbrief"), user("Hi")]
    chat.enter("/set noformat")
    chat.enter("/set nothink")
    chat.enter("Again")
    request = scripted.sent("/api/chat")[-1]
    assert (request.get("format"), request["think"]) == (None, False)
    chat.press("/bye\r")
    assert chat.exit_code() == 0


def test_a_real_chat_is_interrupted_saved_and_loaded(server, open_chat):
    hello = server.create(messages=[user("Stored")], parameters={"seed": 7})
    chat = open_chat(f"127.0.0.1:{server.port}", server.create_endless())
    chat.press("Go\r")
    chat.expect("tock")
    chat.press(CTRL_C)
    chat.prompt()
    assert eventually(lambda: not server.busy_slots())
    assert "Couldn't find model 'nope'" in chat.enter("/load nope")
    assert ">>> Stored" in chat.enter(f"/load {hello}")
    assert "llama" in chat.enter("/show info")
    chat.enter("/set system Rule")
    chat.enter("/set verbose")
    assert "eval rate" in chat.enter("Hi").partition("Hello, world!")[2]
    assert "invalid model name" in chat.enter("/save ???")
    for _ in range(2):
        assert "Created new model" in chat.enter(f"/save {hello}")
    saved = server.call("/api/show", model=hello)
    assert saved["messages"] == [user("Stored"), user("Hi"), assistant("Hello, world!")]
    assert (saved["system"], saved["parameters"].split()) == ("Rule", ["seed", "7"])


def test_history_is_shared_with_ollama_and_can_be_paused(scripted, open_chat, tmp_path):
    history = tmp_path / ".ollama" / "history"
    history.parent.mkdir()
    history.write_text("".join(f"Old {number}\n" for number in range(100)))
    chat = open_chat(scripted.host)
    chat.enter(UP)
    assert last_messages(scripted) == [user("Old 99")]
    for line in ("/set nohistory", "Secret", "/set history", "Kept"):
        chat.enter(line)
    lines = history.read_text().splitlines()
    assert (len(lines), lines[-3:]) == (100, ["Old 99", "/set nohistory", "Kept"])
    assert history.stat().st_mode & 0o777 == 0o600


def test_ctrl_g_opens_the_editor_and_nohistory_writes_nothing(scripted, open_chat, tmp_path):
    script = "import sys; open(sys.argv[1], 'a').write(' edited\\nwell\\n')"
    editor = shlex.join([sys.executable, "-c", script])
    chat = open_chat(scripted.host, OLLAMA_EDITOR=editor, OLLAMA_NOHISTORY="1")
    chat.press("Draft" + CTRL_G)
    chat.expect("well")
    chat.enter("")
    assert last_messages(scripted) == [user("Draft edited\nwell")]
    assert not (tmp_path / ".ollama").exists()


def test_a_missing_editor_or_unwritable_history_loses_no_message(scripted, open_chat, tmp_path):
    (tmp_path / ".ollama").write_text("not a folder")
    chat = open_chat(scripted.host, OLLAMA_EDITOR="no-such-editor")
    chat.press("Draft" + CTRL_G)
    chat.expect("'no-such-editor' was not found")
    chat.expect("Draft")
    assert "history is off" in chat.enter("")
    assert last_messages(scripted) == [user("Draft")]
