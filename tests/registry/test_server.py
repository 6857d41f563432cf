"""Transfers through a real server."""

import json

from tests.support.fake_registry import digest_of
from tests.support.harness import running


def test_a_killed_pull_resumes_and_its_model_runs_and_is_pushed(tmp_path, registry, name, weights):
    registry.tokens, registry.faults["storage"] = set(), [registry.stall(123_456)]
    request = {"model": name, "insecure": True}
    with running(tmp_path) as server, server.http.stream("POST", "/api/pull", json=request) as pull:
        lines = map(json.loads, pull.iter_lines())
        next(line for line in lines if line.get("completed") == 123_456)
        server.process.kill()

    with running(tmp_path) as server:
        assert server.names() == []
        assert server.call("/api/pull", **request) == {"status": "success"}
        assert registry.ranges(weights) == [0, 123_456]
        manifest = registry.manifests["team/tiny", "v1"]
        assert "sha256:" + server.get("/api/tags")["models"][0]["digest"] == digest_of(manifest)
        assert server.generate(name)["response"] == "Hello"

        copy = f"{registry.host}/me/copy:v2"
        server.http.post("/api/copy", json={"source": name, "destination": copy})
        pushed = server.stream("/api/push", model="", name=copy, insecure=True)
        assert pushed[-1] == {"status": "success"}
        assert registry.manifests["me/copy", "v2"] == manifest
        assert "not found" in server.error(404, "/api/pull", model=f"{name}0", insecure=True)
        assert "Traceback" not in server.log
