"""The prompt cache, as a client sees it across unloads and restarts."""

import pytest

from tests.support.harness import FOR_EVER, eventually, has_ended, system, user
from tests.support.random_gguf import ARCHITECTURES, write_random_model

DOCUMENT = " ".join(f"note {number}," for number in range(70))
CHAT = (system(DOCUMENT), user("Which comes last?"))


def create(server, architecture="llama", name="tiny", **fields):
    path = write_random_model(server.folder / "random.gguf", architecture)
    return server.create_from(path, name, **fields)


def ask(server, *messages, model="tiny", keep_alive=None, **options):
    options = {"temperature": 0, "num_predict": 4, **options}
    return server.chat(
        model, *messages or CHAT, options=options, logprobs=True, keep_alive=keep_alive
    )


def computed(reply):
    return reply["prompt_eval_count"] - reply["prompt_eval_cached_count"]


def scores(reply):
    return pytest.approx([entry["logprob"] for entry in reply["logprobs"]], abs=0.01)


def saved(server):
    return server.get("/api/cache")["prompts"]


def test_a_prompt_survives_an_unload_a_new_num_ctx_a_shutdown_and_a_kill(new_server):
    server = new_server()
    create(server)
    cold = ask(server, keep_alive=0)
    total = cold["prompt_eval_count"]
    assert total > 600
    assert f"0 of {total} tokens from the cache" in server.log
    warm = ask(server, num_ctx=1024)
    assert (computed(warm), scores(warm)) == (1, scores(cold).expected)
    assert f"{total - 1} of {total} tokens from disk" in server.log

    second, third = (user(f"{word} {DOCUMENT}") for word in ("Second", "Third"))
    ask(server, second)
    server.process.terminate()
    server.process.wait()
    server = new_server()
    assert computed(ask(server, second)) == 1

    length = ask(server, third)["prompt_eval_count"]
    assert eventually(lambda: length + 3 in [prompt["tokens"] for prompt in saved(server)], 10)
    (worker,) = server.children()
    server.process.kill()
    assert eventually(lambda: has_ended(worker))
    assert computed(ask(new_server(), third)) == 1


def test_a_prompt_reaches_the_disk_while_another_reply_goes_on(new_server):
    server = new_server()
    endless = server.create_endless()
    with server.silent_client(model=endless, options=FOR_EVER | {"draft_num_predict": 0}):
        assert eventually(server.busy_slots)
        length = ask(server, model=endless)["prompt_eval_count"]
        assert eventually(lambda: length + 3 in [each["tokens"] for each in saved(server)], 10)
        assert server.busy_slots()


def test_with_the_disk_cache_off_nothing_is_written_and_ram_serves(new_server):
    server = new_server(PUNA_CACHE_DISK="0", OLLAMA_NUM_PARALLEL="1")
    create(server)
    ask(server)
    ask(server, user("Something else"))
    assert computed(ask(server, keep_alive=0)) == 1
    assert "tokens from RAM" in server.log
    assert ask(server)["prompt_eval_cached_count"] == 0
    assert not (server.folder / "home").exists()
    assert "PUNA_CACHE_DISK" in server.error(400, "/api/cache/warm", model="tiny", text=DOCUMENT)


def test_a_home_that_cannot_be_written_costs_only_the_cache(new_server, tmp_path):
    (tmp_path / "home").write_text("a file, which not even root can make a folder in")
    server = new_server()
    create(server)
    cold = ask(server, keep_alive=0)
    assert scores(ask(server)) == scores(cold).expected
    assert "could not be saved to disk" in server.log
    assert "could not be saved" in server.error(500, "/api/cache/warm", model="tiny", text=DOCUMENT)
    assert saved(server) == []


def test_prompt_cache_is_a_parameter_that_a_request_can_override(server):
    name = create(server, name="private", parameters={"prompt_cache": "OFF"})
    ask(server, model=name, prompt_cache="all")
    assert ask(server, model=name)["prompt_eval_cached_count"] == 0
    assert computed(ask(server, model=name, prompt_cache="read-only")) == 1
    error = server.error(400, "/api/generate", model=name, options={"prompt_cache": "none"})
    assert "options.prompt_cache: must be 'all', 'read-only' or 'off'" in error


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_warmed_text_is_not_read_again_whatever_follows_it(server, architecture):
    name = create(server, architecture, name=architecture)
    for role in ("system", "user", "raw"):
        server.call("/api/cache/warm", model=name, text=f"{role} {DOCUMENT}\n", role=role)
    server.generate(name, "", keep_alive=0)
    replies = (
        ask(server, system(f"system {DOCUMENT}\n"), user("Why?"), model=name),
        ask(server, user(f"user {DOCUMENT}\n\nWhy?"), model=name),
        server.generate(name, f"raw {DOCUMENT} So", raw=True, options={"num_predict": 1}),
    )
    assert max(map(computed, replies)) < 50


def test_clearing_forgets_slots_ram_and_disk_of_one_model_or_of_all(new_server):
    server = new_server()
    names = [create(server, kind, name=kind) for kind in ("llama", "gemma2")]
    for name in names:
        server.call("/api/cache/warm", model=name, text=DOCUMENT, pin=True)
    assert {each["model"] for each in saved(server) if each["pinned"]} == {
        "llama:latest",
        "gemma2:latest",
    }
    assert server.call("/api/cache/clear", model="llama")["freed"] > 0
    assert {each["model"] for each in saved(server)} == {"gemma2:latest"}
    assert ask(server, model="llama")["prompt_eval_cached_count"] == 0
    server.call("/api/cache/clear")
    assert server.get("/api/cache")["size"] == 0
    assert [ask(server, model=name)["prompt_eval_cached_count"] for name in names] == [0, 0]


def test_saved_prompts_go_with_the_last_name_of_their_weights(new_server):
    server = new_server()
    create(server)
    server.call("/api/create", model="twin", **{"from": "tiny"})
    server.call("/api/cache/warm", model="tiny", text=DOCUMENT, pin=True)
    server.delete("tiny")
    assert ask(server, model="twin")["prompt_eval_cached_count"] > len(DOCUMENT)
    server.delete("twin")
    assert saved(server) == []


def test_warming_takes_one_place_in_the_queue_and_one_load(new_server):
    server = new_server(OLLAMA_NUM_PARALLEL="1", OLLAMA_MAX_QUEUE="0", OLLAMA_KEEP_ALIVE="0")
    create(server)
    assert server.call("/api/cache/warm", model="tiny", text=DOCUMENT)["total"] > len(DOCUMENT)
    assert server.log.count(" loading tiny") == 1


@pytest.mark.parametrize(
    "template", ["[user]{{ .Prompt }}[bot]", "[user]{{ .Prompt }}[rules]{{ .System }}[bot]"]
)
def test_a_text_that_the_template_drops_or_puts_last_is_not_called_warm(server, template):
    name = create(server, name="careless", template=template)
    error = server.error(400, "/api/cache/warm", model=name, text=DOCUMENT)
    assert "does not put this text at the start" in error


def test_a_reply_that_outlives_its_model_leaves_no_prompt_behind(new_server):
    server = new_server()
    endless = server.create_endless()
    with server.silent_client(model=endless, prompt=DOCUMENT, options=FOR_EVER):
        assert eventually(server.busy_slots)
        (worker,) = server.children()
        server.delete(endless).raise_for_status()
    assert eventually(lambda: has_ended(worker))
    assert eventually(lambda: saved(server) == [], 5)


def test_a_file_that_cannot_be_cleared_is_named_and_the_others_go(new_server):
    server = new_server()
    create(server)
    ask(server, keep_alive=0)
    assert eventually(lambda: saved(server) and not server.children())
    (folder,) = server.folder.glob("home/cache/*/*")
    (folder / "stubborn").mkdir()  # which not even root can unlink
    assert "stubborn" in server.error(500, "/api/cache/clear")
    assert saved(server) == []
    assert "Traceback" not in server.log
