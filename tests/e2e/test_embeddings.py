"""Embeddings and reranking, with tiny models whose right answers are computed in numpy."""

import base64
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGUFWriter
from llama_cpp import LLAMA_POOLING_TYPE_NONE, Llama

from puna.convert.metadata import read_metadata
from puna.messages.sizes import GIB
from tests.e2e.machines import describe, loaded
from tests.support.attachments import write_adapter
from tests.support.embedders import (
    RERANK_TEMPLATE,
    WIDTH,
    bert_score,
    bert_states,
    ids,
    write_bert,
    write_causal_reranker,
)
from tests.support.harness import eventually
from tests.support.random_gguf import POISON, prompt, write_random_model
from tests.support.results import convert
from tests.support.scripted_gguf import finish_gguf

EMBED, RERANK = "/api/embed", "/api/rerank"
CONTEXT = 600  # more than a worker starts with


def create_bert(server, name, **settings):
    folder = server.folder / name
    weights = write_bert(folder, **settings)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {str(path.relative_to(folder)): server.upload(path.read_bytes()) for path in paths}
    statuses = server.stream("/api/create", model=name, files=files)
    assert not [line for line in statuses if "warning" in line["status"]]
    return SimpleNamespace(name=f"{name}:latest", weights=weights)


@pytest.fixture(scope="module")
def bert(server):
    return create_bert(server, "bert", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def ranker(server):
    return create_bert(server, "ranker", pooling="rank")


def unit(vector):
    return np.array(vector) / np.linalg.norm(vector)


def mean_state(bert, pieces):
    return bert_states(bert.weights, ids(f"[CLS] {pieces} [SEP]")).mean(0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def health_of(server, name):
    return next(model for model in server.get("/health")["models"] if model["model"] == name)


@contextmanager
def large_job(server, name):
    data = json.dumps({"model": name, "input": ["a " * CONTEXT] * 2000}).encode()
    head = f"POST {EMBED} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + data)
        assert eventually(lambda: any(slot["kv_tokens"] for slot in server.busy_slots()))
        yield


def test_each_text_gets_berts_own_vector_at_unit_length(server, bert):
    texts = {"CAFÉ cats!": "cafe cat ##s !", "東京": "東 [UNK]", "": "", "a[SEP]b": "a [SEP] b"}
    reply = server.call(EMBED, model=bert.name, input=list(texts) * 150)
    expected = [unit(mean_state(bert, pieces)) for pieces in texts.values()]
    assert_close(reply["embeddings"], expected * 150)
    assert reply["prompt_eval_count"] == 17 * 150
    assert "warnings" not in reply


def test_the_other_routes_and_formats_give_the_same_vector(server, bert):
    state = mean_state(bert, "cat")
    assert_close(server.call("/api/embeddings", model=bert.name, prompt="cat")["embedding"], state)
    for given in ("cat", ids("cat"), [ids("[CLS] cat [SEP]")]):
        request = {"model": bert.name, "input": given, "dimensions": 8}
        plain = server.call("/v1/embeddings", **request)
        [packed] = server.call("/v1/embeddings", **request, encoding_format="base64")["data"]
        vector = np.frombuffer(base64.b64decode(packed["embedding"]), "<f4")
        assert_close(vector, unit(state[:8]))
        np.testing.assert_equal(np.float32(plain["data"][0]["embedding"]), vector)
        assert plain["usage"] == {"prompt_tokens": 3, "total_tokens": 3}


def test_a_text_of_any_length_is_cut_and_named_or_refused_and_named(server, bert):
    fitting = "a " * (CONTEXT - 2)
    texts = [fitting, fitting + "b", fitting + "b " * 2**20]
    options = {"num_ctx": 10**6}
    reply = server.call(EMBED, model=bert.name, input=texts, dimensions=WIDTH + 1, options=options)
    assert_close(reply["embeddings"], [unit(mean_state(bert, fitting))] * 3)
    assert reply["prompt_eval_count"] == 3 * CONTEXT
    clamped, too_wide, cut = reply["warnings"]
    assert f"clamped to {CONTEXT}" in clamped
    assert f"have only {WIDTH}" in too_wide
    assert cut.startswith("input[1], input[2] were truncated")
    refusal = server.error(400, EMBED, model=bert.name, input=texts, truncate=False)
    assert refusal.startswith("input[1]: the input length exceeds the context length")
    older = {"model": bert.name, "prompt": texts[1]}
    refusal = server.error(400, "/api/embeddings", **older)
    assert refusal.startswith("prompt: the input length exceeds the context length")
    (cut,) = server.call("/api/embeddings", **older, truncate=True)["warnings"]
    assert cut.startswith("prompt was truncated")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"input": ["a", 1]}, "input: must be a text"),
        ({"input": [[]]}, "input: must be a text"),
        ({"input": [[5], [2**40]]}, f"input[1]: token id {2**40} is outside"),
        ({"input": ["a"] * (2**16 + 1)}, "over the limit of 65536"),
        ({"input": "a", "dimensions": -1}, "dimensions"),
        ({"input": "a", "options": {"num_ctx": 2}}, "leaves no room"),
    ],
)
def test_a_bad_request_is_named_and_costs_no_worker(server, bert, fields, complaint):
    assert complaint in server.error(400, EMBED, model=bert.name, **fields)
    assert " died " not in server.log


def test_a_query_passes_a_large_job_which_ends_when_its_client_leaves(server, bert):
    with large_job(server, bert.name):
        reply = server.call(EMBED, model=bert.name, input="cat")
        assert_close(reply["embeddings"], [unit(mean_state(bert, "cat"))])
        assert health_of(server, bert.name)["slots_processing"] == 1
        [slot] = server.busy_slots()
        assert slot["kv_tokens"] < slot["prompt_tokens"] / 2
    assert eventually(lambda: not server.busy_slots(), 5)
    assert health_of(server, bert.name)["slots_processing"] == 0


def test_an_embedder_is_measured_for_a_gpu_grows_there_and_has_the_queues_limit(
    new_server, tmp_path, bert, server
):
    machine = describe(tmp_path, gpus=[{"size": 2 * GIB}])
    store = str(server.folder / "models")
    other = new_server(
        OLLAMA_MODELS=store, OLLAMA_NUM_PARALLEL="1", OLLAMA_MAX_QUEUE="1", **machine
    )
    other.call(EMBED, model=bert.name, input="cat")
    before = loaded(other)[bert.name]
    with large_job(other, bert.name), large_job(other, bert.name):
        assert eventually(lambda: len(other.busy_slots()) == 2)
        assert "server busy" in other.error(503, EMBED, model=bert.name, input="cat")
        assert loaded(other)[bert.name]["size_vram"] > before["size_vram"] == before["size"]


def test_an_embedder_is_listed_shown_checked_and_unloaded_like_any_model(server, bert):
    assert server.call(EMBED, model=bert.name, options={"num_ctx": 64})["embeddings"] == []
    [listed] = [each for each in server.get("/api/ps")["models"] if each["name"] == bert.name]
    assert (listed["context_length"], listed["size"] > 0) == (64, True)
    assert server.call("/api/show", model=bert.name)["capabilities"] == ["embedding"]
    report = server.call("/api/check", model=bert.name)
    assert (report["pooling"], report["findings"]) == ("mean", [])
    assert server.call("/tokenize", model=bert.name, content="Cats")["tokens"] == ids("cat ##s")
    assert "does not support generate" in server.error(400, "/api/generate", model=bert.name)
    assert "takes a reranker" in server.error(400, RERANK, model=bert.name, query="a", documents=[])
    server.call(EMBED, model=bert.name, keep_alive=0)
    assert bert.name not in server.names("/api/ps")


def test_an_adapter_gives_the_vectors_of_the_merged_weights_in_the_same_worker(
    server, bert, ranker
):
    a, b = np.random.default_rng(0).standard_normal((2, 4, WIDTH), np.float32) / 4

    def edit(_, tensors):
        tensors.clear()
        tensors |= {"blk.0.attn_v.weight.lora_a": a, "blk.0.attn_v.weight.lora_b": b.T.copy()}

    path = write_adapter(server.folder / "lora.gguf", architecture="bert", edit=edit)
    adapters = {path.name: server.upload(path.read_bytes())}
    server.call("/api/create", model="tuned", adapters=adapters, **{"from": bert.name})
    key = "encoder.layer.0.attention.self.value.weight"
    merged = bert.weights | {key: bert.weights[key] + b.T @ a}
    models = [bert, SimpleNamespace(name="tuned", weights=merged)]
    assert unit(mean_state(models[0], "cat")) @ unit(mean_state(models[1], "cat")) < 0.99
    server.call(EMBED, model=bert.name, input="cat")
    workers = server.children()

    def check(model):
        vectors = server.call(EMBED, model=model.name, input=["cat"] * 300)["embeddings"]
        assert_close(vectors, [unit(mean_state(model, "cat"))] * 300)

    with ThreadPoolExecutor() as clients:
        list(clients.map(check, models * 2))
    assert server.children() == workers
    refused = {"model": "refused", "from": ranker.name, "adapters": adapters}
    assert "is on a reranker" in server.error(400, "/api/create", **refused)


def test_a_cross_encoder_gives_berts_own_scores_best_first(server, ranker):
    documents = {"cafe": "cafe", "a cat": "a cat", "[SEP]": "[UNK] s ##e ##p [UNK]", "": ""}
    scores = [
        bert_score(ranker.weights, ids("[CLS] cat ! [SEP]"), ids(f"{pieces} [SEP]"))
        for pieces in documents.values()
    ]
    request = {"model": ranker.name, "query": "Cat!"}
    results = server.call(RERANK, **request, documents=list(documents))["results"]
    assert [result["index"] for result in results] == list(np.argsort(scores)[::-1])
    assert_close([result["relevance_score"] for result in results], sorted(scores, reverse=True))
    objects = [{"text": text} for text in documents]
    top = server.call("/v1/rerank", **request, documents=objects, top_n=1, return_documents=True)
    assert top["results"] == [results[0] | {"document": objects[results[0]["index"]]}]
    assert server.call("/api/show", model=ranker.name)["capabilities"] == ["rerank"]
    assert "use /api/rerank" in server.error(400, EMBED, model=ranker.name, input="a")


def test_coheres_jinas_and_teis_clients_each_get_their_own_shape(server, ranker):
    request, texts = {"model": ranker.name, "query": "cat"}, ["a cat", "cafe", "b b b"]
    results = server.call(RERANK, **request, documents=texts)["results"]
    for path in ("/rerank", "/v2/rerank"):
        reply = server.call(path, **request, documents=texts, top_n=2)
        assert reply["results"] == results[:2]
        assert reply["meta"]["tokens"]["input_tokens"] == reply["usage"]["total_tokens"]
    logits = [{"index": each["index"], "score": each["relevance_score"]} for each in results]
    assert server.call("/rerank", **request, texts=texts, raw_scores=True) == logits
    # TEI serves one model, so its clients name none.
    best = server.call("/rerank", query="cat", texts=texts, return_text=True)[0]
    assert best["text"] == texts[logits[0]["index"]]
    assert_close(best["score"], 1 / (1 + np.exp(-logits[0]["score"])))
    assert server.call("/rerank", **request, texts=[]) == []
    assert "either" in server.error(400, "/rerank", **request)


def test_max_tokens_per_doc_ranks_the_start_of_each_document(server, ranker):
    request = {"model": ranker.name, "query": "cat"}
    cut = server.call("/v2/rerank", **request, documents=["a b cafe cat"], max_tokens_per_doc=2)
    assert cut["results"] == server.call("/v2/rerank", **request, documents=["a b"])["results"]


@pytest.mark.parametrize(
    ("lengths", "kept"), [((2, 99), (2, 7)), ((99, 2), (7, 2)), ((8, 9), (4, 5))]
)
def test_the_longer_text_of_a_pair_is_cut_first(server, ranker, lengths, kept):
    request = {"model": ranker.name, "query": "a " * lengths[0], "documents": ["b " * lengths[1]]}
    request["options"] = {"num_ctx": 12}
    reply = server.call(RERANK, **request)
    first, second = ids(f"[CLS] {'a ' * kept[0]} [SEP]"), ids(f"{'b ' * kept[1]} [SEP]")
    assert_close(reply["results"][0]["relevance_score"], bert_score(ranker.weights, first, second))
    assert reply["warnings"][0].startswith("documents[0], with the query, was truncated")
    assert "documents[0]" in server.error(400, RERANK, **request, truncate=False)


@pytest.mark.parametrize(("lost", "named"), [("cls.", "classifier"), ("cls.[wb]", "pooler")])
def test_a_reranker_without_its_last_layers_gives_no_scores(server, tmp_path, lost, named):
    write_bert(tmp_path, pooling="rank")
    writer = GGUFWriter(tmp_path / "headless.gguf", "bert")
    read_metadata(tmp_path).write(writer)
    for name, tensor in convert(tmp_path).tensors.items():
        if not re.match(lost, name):
            writer.add_tensor(name, tensor)
    model = server.create_from(finish_gguf(writer))
    assert named in server.error(400, RERANK, model=model, query="a", documents=["b"])
    assert named in server.call("/api/show", model=model)["warnings"][0]


def test_a_causal_reranker_reads_its_template_and_keeps_its_end_when_cut(server):
    path, generator = write_causal_reranker(server.folder / "qwen")
    name, tokens = server.create_from(path), generator.metadata["tokenizer.ggml.tokens"]
    for query, document, kept, num_ctx in (
        ("the", "world {query}", "world {query}", 99),
        ("x", "y" * 3000, "y" * 10, 20),
    ):
        text = RERANK_TEMPLATE.format(query=query, document=kept)
        expected = [tokens.index(piece) for piece in generator.tokenize(text)]
        yes, no = generator.logits(expected)[-1, :2]
        options = {"num_ctx": num_ctx}
        reply = server.call(RERANK, model=name, query=query, documents=[document], options=options)
        assert reply["usage"]["prompt_tokens"] == len(expected)
        assert_close(reply["results"][0]["relevance_score"], 1 / (1 + np.exp(no - yes)))


def test_a_chat_model_embeds_by_its_last_token_and_a_nan_fails_only_its_request(server):
    path = write_random_model(server.folder / "chat.gguf", poisoned=True)
    name = server.create_from(path)
    texts = ["x" * 700 + "yz" * 300, "short", "abc" * 200]
    settings = {"n_ctx": 2048, "n_batch": 2048, "n_threads": 1, "n_threads_batch": 1}
    pooling = {"embedding": True, "pooling_type": LLAMA_POOLING_TYPE_NONE}
    with closing(Llama(str(path), verbose=False, **settings, **pooling)) as model:
        expected = [unit(model.embed(text)[-1]) for text in texts]
    poisoned = [prompt(0, 5), [POISON]]
    with ThreadPoolExecutor() as clients:
        replies = [clients.submit(server.call, EMBED, model=name, input=texts) for _ in range(2)]
        assert "input[1]" in server.error(500, EMBED, model=name, input=poisoned)
    for reply in replies:
        assert_close(reply.result()["embeddings"], expected)
        assert "not trained to embed" in reply.result()["warnings"][0]
    server.call("/api/generate", model=name, keep_alive=0)
    assert name not in server.names("/api/ps")
