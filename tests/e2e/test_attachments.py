"""Images and adapters, from a Modelfile to a reply."""

import base64

import pytest
from PIL import Image

from tests.support.attachments import (
    image_file,
    saved,
    write_adapter,
    write_projector,
    write_seeing_model,
)
from tests.support.fake_hub import fake_hub
from tests.support.harness import BRACKETS, assistant, user
from tests.support.ollama_ggufs import FOLDER

CAT, DOG = (base64.b64encode(image_file(seed)).decode() for seed in (1, 2))
PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{CAT}"}}
IMAGE_TOKENS = 5 * 64  # four tiles and the whole, without the tokens that frame them
SHORT = {"options": {"num_predict": 2, "temperature": 0}, "logprobs": True}
IN_PARTS = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}{% if part.type == 'image' %}"
    "<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}[assistant]"
)


def showing(content, *images):
    return user(content) | {"images": images}


def score(reply):
    return reply["logprobs"][0]["logprob"]


@pytest.fixture(scope="module")
def folder(server):
    write_seeing_model(server.folder / "model.gguf")
    write_projector(server.folder / "eyes.gguf")
    write_adapter(server.folder / "lora.gguf")
    return server.folder


def uploaded(server, path):
    return {path.name: server.upload(path.read_bytes())}


@pytest.fixture(scope="module")
def seer(server, folder):
    files = uploaded(server, folder / "model.gguf") | uploaded(server, folder / "eyes.gguf")
    server.call("/api/create", model="seer", files=files, template=BRACKETS)
    return "seer"


def test_a_second_question_about_an_image_is_answered_from_the_cache(server, seer):
    assert "vision" in server.call("/api/show", model=seer)["capabilities"]
    first = server.chat(seer, showing("What?", CAT), **SHORT)
    second = server.chat(seer, showing("What?", CAT), assistant("A"), user("Why?"), **SHORT)
    other = server.chat(seer, showing("What?", DOG), **SHORT)
    assert first["prompt_eval_count"] > IMAGE_TOKENS
    assert second["prompt_eval_cached_count"] >= first["prompt_eval_count"]
    assert other["prompt_eval_cached_count"] < 64
    assert score(other) != pytest.approx(score(first), abs=0.001)


def test_all_three_dialects_give_an_image_the_same_tokens(server, seer):
    count = server.chat(seer, showing("Same?", CAT), **SHORT)["prompt_eval_count"]
    text = {"type": "text", "text": "Same?"}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": CAT}}
    openai, anthropic = (
        server.call(path, model=seer, max_tokens=1, messages=[user([image, text])])["usage"]
        for path, image in (("/v1/chat/completions", PART), ("/v1/messages", block))
    )
    assert openai["prompt_tokens"] == count
    assert anthropic["input_tokens"] + anthropic["cache_read_input_tokens"] == count


@pytest.mark.parametrize("template", [BRACKETS, IN_PARTS])
def test_images_go_to_their_places_and_no_text_poses_as_one(server, seer, template):
    server.call("/api/create", model="placed", template=template, **{"from": seer})
    messages = [showing("a [img] b", CAT, DOG), assistant("c"), user("[img-0][img]<__media__>")]
    assert server.rendered("placed", *messages) == (
        "[user][img-1]a [img-0] b[assistant]c[user][img-0][img]<__media__>[assistant]"
    )
    whole = server.chat("placed", *messages, **SHORT)["prompt_eval_count"]
    opening = server.chat("placed", messages[0], **SHORT)["prompt_eval_count"]
    assert whole - opening == len("c[user][img-0][img]<__media__>[assistant]")


def test_generate_takes_images_and_gives_a_context_that_can_be_sent_back(server, seer):
    reply = server.generate(seer, "", images=[CAT], **SHORT)
    assert len(reply["context"]) < reply["prompt_eval_count"] - IMAGE_TOKENS + 3
    assert server.generate(seer, context=reply["context"], **SHORT)["done"]
    raw = server.generate(seer, "[img-1]x[img-0]", images=[CAT, DOG], raw=True, **SHORT)
    swapped = server.generate(seer, "[img]x[img]", images=[DOG, CAT], raw=True, **SHORT)
    assert swapped["prompt_eval_cached_count"] == raw["prompt_eval_count"] - 1


def test_truncation_counts_images_and_never_cuts_one(server, seer):
    options = {"num_predict": 1, "num_ctx": 700}
    chat = [showing("One", CAT), assistant("A"), showing("Two", DOG)]
    reply = server.chat(seer, *chat, options=options)
    assert IMAGE_TOKENS < reply["prompt_eval_count"] < 2 * IMAGE_TOKENS
    assert "the oldest 2 of its 3 messages" in reply["warnings"][0]
    messages = [showing("Both", CAT, DOG)]
    error = server.error(400, "/api/chat", model=seer, messages=messages, options=options)
    assert "raise num_ctx" in error
    server.call("/api/create", model="narrow", parameters={"num_ctx": 200}, **{"from": seer})
    body = {"model": "narrow", "messages": [user([PART])]}
    assert server.error(400, "/v1/chat/completions", **body)["code"] == "context_length_exceeded"


def test_an_image_goes_with_drafts_a_schema_and_several_choices(server, seer):
    long = {"num_predict": 40, "temperature": 0, "prompt_cache": "off"}
    plain, drafted = (
        server.chat(seer, showing("ab" * 30, CAT), options=long | {"draft_num_predict": count})
        for count in (0, 8)
    )
    assert drafted["message"] == plain["message"]
    reply = server.chat(seer, showing("Which?", CAT), format={"enum": ["red", "blue"]})
    assert reply["message"]["content"] in ('"red"', '"blue"')
    body = {"model": seer, "n": 3, "temperature": 0, "max_tokens": 4, "messages": [user([PART])]}
    one, two, three = server.call("/v1/chat/completions", **body)["choices"]
    assert one["message"] == two["message"] == three["message"]


def test_another_projector_never_gets_this_ones_snapshots(server, seer, folder):
    files = uploaded(server, write_projector(folder / "other-eyes.gguf", seed=1))
    server.call("/api/create", model="other-eyes", files=files, **{"from": seer})
    first = server.generate(seer, images=[DOG], **SHORT)
    server.call("/api/generate", model=seer, keep_alive=0)
    other = server.generate("other-eyes", images=[DOG], **SHORT)
    again = server.generate(seer, images=[DOG], **SHORT)
    assert other["prompt_eval_cached_count"] == 0
    assert score(other) != pytest.approx(score(first), abs=0.01)
    assert again["prompt_eval_cached_count"] == first["prompt_eval_count"] - 1


def test_an_image_that_the_template_drops_is_a_warning(server, seer):
    reply = server.generate(seer, images=[CAT], template="Hello", **SHORT)
    assert "The template left out 1 of the 1 images." in reply["warnings"]


def test_a_bad_image_is_a_400_that_costs_no_worker(server, seer):
    server.generate(seer, **SHORT)
    workers = server.children()
    for data, named in [
        (b"hello", "image 2 of the request is not a PNG"),
        (image_file(0)[:-999], "image 2 of the request is damaged"),
        (saved(Image.new("1", (9000, 9000))), "64 megapixels"),
    ]:
        images = [CAT, base64.b64encode(data).decode()]
        assert named in server.error(400, "/api/generate", model=seer, prompt="Hi", images=images)
    assert server.children() == workers


def test_a_model_that_cannot_see_says_why_and_still_reads_text(server, folder):
    plain = server.create_from(folder / "model.gguf", template=BRACKETS)
    assert "vision" not in server.call("/api/show", model=plain)["capabilities"]
    error = server.error(400, "/api/generate", model=plain, prompt="Hi", images=[CAT])
    assert "no vision projector" in error

    files = uploaded(server, write_projector(folder / "wide.gguf", width=128))
    server.call("/api/create", model="misfit", files=files, **{"from": plain})
    assert "Images are refused" in server.generate("misfit", **SHORT)["warnings"][0]
    error = server.error(400, "/api/generate", model="misfit", prompt="Hi", images=[CAT])
    assert "mismatch between text model" in error


def test_ollamas_gemma3_sees_with_the_tensors_inside_it(server):
    model = server.create_from(FOLDER / "gemma3-4b.gguf")
    assert "vision" in server.call("/api/show", model=model)["capabilities"]
    cat, dog = (server.generate(model, images=[image], **SHORT) for image in (CAT, DOG))
    assert cat["prompt_eval_count"] > 256
    assert score(cat) != score(dog)


def test_a_hub_repo_is_pulled_with_its_projector(new_server, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    write_seeing_model(repo / "seer-F32.gguf")
    write_projector(repo / "mmproj-seer-F32.gguf")
    with fake_hub({"me/seer": repo}) as hub:
        server = new_server(HF_ENDPOINT=hub.url)
        server.call("/api/pull", model="hf.co/me/seer")
    reply = server.generate("hf.co/me/seer", images=[CAT], **SHORT)
    assert reply["prompt_eval_count"] > IMAGE_TOKENS


def test_a_modelfile_adds_an_adapter_that_shares_the_worker_and_no_kv(server, seer, folder):
    (folder / "Modelfile").write_text(f"FROM {seer}\nFROM ./eyes.gguf\nADAPTER ./lora.gguf\n")
    assert server.puna("create", "tuned", "-f", folder / "Modelfile").returncode == 0
    assert "\nADAPTER " in server.call("/api/show", model="tuned")["modelfile"]
    before = server.generate(seer, images=[CAT], **SHORT)
    workers = server.children()
    tuned = server.generate("tuned", images=[CAT], **SHORT)
    after = server.generate(seer, images=[CAT], **SHORT)
    assert server.children() == workers
    assert tuned["prompt_eval_cached_count"] == 0
    assert score(tuned) != pytest.approx(score(before), abs=0.01)
    assert score(after) == pytest.approx(score(before), abs=0.01)

    text = "A rule. " * 10
    server.call("/api/cache/warm", model="tuned", text=text)
    cached = [
        server.generate(model, system=text, **SHORT)["prompt_eval_cached_count"]
        for model in (seer, "tuned")
    ]
    assert cached[0] < len(text) < cached[1]


def test_an_adapter_for_another_model_is_refused_at_create(server, seer, folder):
    adapters = uploaded(server, write_adapter(folder / "other.gguf", architecture="gemma2"))
    error = server.error(400, "/api/create", model="bad", adapters=adapters, **{"from": seer})
    assert error == "adapters: the adapter is for gemma2 models, and this one is llama"
    assert "bad:latest" not in server.names()


def test_a_saved_chat_keeps_its_images_thinking_and_calls(server, seer, folder):
    call = {"id": "call_1", "function": {"index": 0, "name": "zoom", "arguments": {"by": 2}}}
    chat = [
        showing("What?") | {"images": [CAT]},
        assistant("Wait") | {"thinking": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "A cat", "tool_name": "zoom", "tool_call_id": "call_1"},
    ]
    server.call("/api/create", model="saved", messages=chat, **{"from": seer})
    server.call("/api/create", model="saved-heir", **{"from": "saved"})
    assert server.call("/api/show", model="saved-heir")["messages"] == chat
    resumed = server.chat("saved-heir", user("Why?"), **SHORT)
    whole = server.chat(seer, *chat, user("Why?"), **SHORT)
    assert resumed["prompt_eval_count"] == whole["prompt_eval_count"] > IMAGE_TOKENS
    files = uploaded(server, folder / "model.gguf")
    server.call("/api/create", model="blind", files=files, template=BRACKETS, messages=chat)
    assert "own messages are left out" in server.chat("blind", user("Why?"), **SHORT)["warnings"][0]
