"""The models that the examples in /openapi.json name, for tests that try every route."""

import re

from puna.api.routes.openapi import EMBEDDER, GENERATOR, RERANKER
from tests.support.embedders import write_bert
from tests.support.harness import HELLO
from tests.support.scripted_gguf import write_model

WITH_TOOLS = (
    "{{ if .Tools }}[tools]{{ .Tools }}{{ end }}{{ range .Messages }}[{{ .Role }}]{{ .Content }}"
    '{{ range .ToolCalls }}<call>{"name": "{{ .Function.Name }}", "arguments": '
    "{{ .Function.Arguments }}}</call>{{ end }}{{ end }}[assistant]"
)


def create_example_models(server):
    markers = ("<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    weights = write_model(
        server.folder / "example.gguf", HELLO, control_tokens=markers, context_length=1024
    )
    server.create_from(weights, GENERATOR, template=WITH_TOOLS, parameters={"num_thread": 1})
    for name, pooling in ((EMBEDDER, {}), (RERANKER, {"pooling": "rank"})):
        write_bert(folder := server.folder / name, **pooling)
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): server.upload(path.read_bytes()) for path in paths}
        server.call("/api/create", model=name, files=files)


def lost_workers(server):
    page = server.http.get("/metrics").text
    counts = re.findall(r"^puna_worker_restarts_total\S* (.*)", page, re.MULTILINE)
    assert counts
    return sum(map(float, counts))
