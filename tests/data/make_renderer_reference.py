"""Compares Puna's templates for Ollama's renderers with Ollama, on seeded chats and replies.

    python -m tests.data.make_renderer_reference http://127.0.0.1:11434 [--first-seed N] [--write]

The address is that of a running Ollama 0.24 on this machine, with a store of its own. `--write`
remakes tests/data/renderers.json, which has a fingerprint of each prompt of Ollama's.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from tests.support.attachments import write_projector, write_seeing_model
from tests.support.harness import Server, running
from tests.support.renderer_chats import (
    REFERENCE,
    RENDERERS,
    chat_request,
    fingerprint,
    model_reply,
)
from tests.support.scripted_gguf import write_model

OPTIONS = {"num_ctx": 8192, "num_thread": 1, "temperature": 0}
KEPT_KEYS = {"type", "description", "enum", "items", "properties", "required", "anyOf"}
# Ollama writes the keys of a qwen3-coder schema in a random order.
MAX_TRIES = 200


def create(server, renderer, *paths):
    files = {path.name: server.upload(path.read_bytes()) for path in paths}
    parser = RENDERERS[renderer][0]
    body = {"files": files, "renderer": renderer, "parser": parser, "parameters": OPTIONS}
    server.call("/api/create", model="oracle", **body)


def prompt(server, request):
    body = request | {"model": "oracle", "_debug_render_only": True, "truncate": False}
    return server.call("/api/chat", **body)["_debug_info"]["rendered_template"]


def cut_schema(renderer, schema, in_items=False):
    """Return what Ollama shows of a property. It leaves an array's items whole."""
    kept = {"type", "description"} if renderer == "functiongemma" else KEPT_KEYS
    cut = {key: value for key, value in schema.items() if key in kept}
    if renderer == "functiongemma" and isinstance(cut.get("type"), list):
        cut["type"] = cut["type"][0]
    if "items" in cut and renderer.startswith("gemma4"):
        cut["items"] = cut["items"] | cut_properties(renderer, cut["items"], in_items=True)
    if in_items:
        cut.pop("anyOf", None)
    return cut | cut_properties(renderer, cut, in_items)


def cut_properties(renderer, schema, in_items=False):
    cut = {k: cut_schema(renderer, v, in_items) for k, v in schema.get("properties", {}).items()}
    return {"properties": cut} if cut else {}


def with_cut_schemas(renderer, request):
    request = json.loads(json.dumps(request))
    for tool in request["tools"]:
        parameters = tool["function"].get("parameters", {})
        parameters |= cut_properties(renderer, parameters)
    return request


def difference(theirs, ours):
    differing = (i for i, character in enumerate(theirs) if ours[i : i + 1] != character)
    start = max(0, next(differing, len(theirs)) - 40)
    return f"\n  Ollama {theirs[start : start + 120]!r}\n  Puna   {ours[start : start + 120]!r}"


def compare_prompts(ollama, puna, renderer, seeds):
    """Return the fingerprints of Ollama's prompts, with "-" where Puna's prompt differs."""
    counts, fingerprints = Counter(), []
    for seed in seeds:
        request = chat_request(renderer, seed)
        theirs, ours = prompt(ollama, request), prompt(puna, request)
        cut = ours if ours == theirs else prompt(puna, with_cut_schemas(renderer, request))
        for _ in range(MAX_TRIES if renderer == "qwen3-coder" else 0):
            if theirs in (ours, cut) or len(theirs) not in (len(ours), len(cut)):
                break
            counts["retries"] += 1
            theirs = prompt(ollama, request)
        kind = "same" if ours == theirs else "whole schema" if cut == theirs else "other"
        counts[kind] += 1
        fingerprints.append(fingerprint(theirs) if kind == "same" else "-")
        if kind == "other":
            print(renderer, "chat", seed, difference(theirs, cut))
    print(renderer, "prompts:", dict(counts), flush=True)
    return fingerprints


def reading(server, request):
    response = server.http.post("/api/chat", json=request | {"model": "oracle", "keep_alive": 0})
    lines = [json.loads(line) for line in response.text.split("\n") if line]
    if "error" in lines[-1]:
        return lines[-1]["error"]
    parts = [line["message"] for line in lines]
    calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    texts = [
        "".join(part.get(key, "") for part in parts).strip() for key in ("thinking", "content")
    ]
    return [*texts, [[call["name"], call["arguments"]] for call in calls]]


def write_replying_model(path, text):
    """The reply is one added token, as an ordinary one would turn DeepSeek's U+2581 into spaces."""
    piece = text.replace(" ", "\x01")  # `write_model` would spell a space as U+2581.
    write_model(path, [piece], added_tokens=[piece], chat_template=None, context_length=8192)
    path.write_bytes(path.read_bytes().replace(piece.encode(), text.encode()))
    return path


def compare_replies(ollama, puna, renderer, seeds):
    counts = Counter()
    for seed in seeds:
        request, text, meant = model_reply(renderer, seed)
        path = write_replying_model(puna.folder / "reply.gguf", text)
        for server in (ollama, puna):
            create(server, renderer, path)
        theirs, ours = reading(ollama, request), reading(puna, request)
        kind = "other" if ours != meant else "same" if ours == theirs else "Ollama differs"
        counts[kind] += 1
        if kind != "same":
            print(
                renderer, "reply", seed, kind, repr(text), "\n  Ollama", theirs, "\n  Puna  ", ours
            )
    print(renderer, "replies:", dict(counts), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("renderers", nargs="*", default=list(RENDERERS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--chats", type=int, default=40)
    parser.add_argument("--replies", type=int, default=0, help="each one loads a model")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    chats, replies = (
        range(args.first_seed, args.first_seed + n) for n in (args.chats, args.replies)
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder)) as puna,
        httpx.Client(base_url=args.url, timeout=240, trust_env=False) as http,
    ):
        ollama, reference = Server(puna.folder, None, http), {}
        model = write_seeing_model(puna.folder / "model.gguf")
        projector = write_projector(puna.folder / "projector.gguf")
        for renderer in args.renderers:
            create(ollama, renderer, model)  # Ollama renders images without a projector.
            create(puna, renderer, model, projector)
            reference[renderer] = " ".join(compare_prompts(ollama, puna, renderer, chats))
        for renderer in args.renderers if replies else ():
            compare_replies(ollama, puna, renderer, replies)
    if args.write:
        REFERENCE.write_text(json.dumps(reference, indent=1) + "\n")


if __name__ == "__main__":
    main()
