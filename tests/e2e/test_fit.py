"""What a model would get here, said before it is loaded."""

import json

import pytest

from puna.messages.sizes import MIB
from puna.pool.estimate import RESERVE_BYTES
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_hub import fake_hub
from tests.support.fake_registry import fake_registry
from tests.support.harness import eventually, running
from tests.support.random_gguf import write_random_model
from tests.support.shaped_gguf import SHAPES, write_shaped_model


@pytest.fixture(scope="module")
def hub():
    with fake_hub({}) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("small")
    machine = describe(folder, mac_ram=RESERVE_BYTES + 64 * MIB)
    with running(folder, HF_ENDPOINT=hub.url, **machine) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def test_the_listed_context_is_what_memory_holds_and_what_a_load_then_gives(server):
    model = create_deep(server, 4, context_length=2**20)
    server.call("/api/create", model="short", parameters={"num_ctx": 5000}, **{"from": model})

    def listed():
        lengths = {e["id"]: e.get("context_length") for e in server.get("/v1/models")["data"]}
        return lengths[model] and lengths["short:latest"] and lengths

    lengths = eventually(listed)
    assert lengths["short:latest"] == 5000
    assert not loaded(server)

    server.generate(model, options=GREEDY)
    real = loaded(server)[model]["context_length"]
    assert real < 2**20
    assert lengths[model] == pytest.approx(real, rel=0.15)
    assert server.get(f"/v1/models/{model}")["context_length"] == real


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_model_that_is_not_pulled_is_judged_by_its_header(server, honours_ranges):
    weights = write_random_model(server.folder / "remote.gguf").read_bytes() + bytes(4 * MIB)
    before = server.names()
    with fake_registry() as registry:
        registry.honours_ranges = honours_ranges
        name = registry.publish("team/m:v1", model=weights, params=b'{"num_ctx":3000}')
        fit = server.call("/api/check/fit", model=name, insecure=True)
    assert (fit["fits"], fit["pulled"], fit["context_length"]) == (True, False, 3000)
    assert fit["size"] > len(weights)
    assert not honours_ranges or sum(each.sent for each in registry.seen) < MIB
    assert server.names() == before
    assert not list(server.folder.glob("home/**/sha256-*"))


def test_check_refuses_a_model_that_is_too_large_before_it_is_pulled(server):
    path = server.folder / "large.gguf"
    write_shaped_model(path, next(iter(SHAPES.values())))
    with fake_registry() as registry, path.open("rb") as file:
        name = registry.publish("team/large:v1", model=file.read(8 * MIB))
        manifest = json.loads(registry.manifests["team/large", "v1"])
        manifest["layers"][0]["size"] = path.stat().st_size
        registry.manifests["team/large", "v1"] = json.dumps(manifest).encode()
        result = server.puna("check", "--insecure", name)
    assert result.returncode == 1, result.stderr
    assert "Fits          no\n" in result.stdout
    assert "requires more system memory" in result.stdout


def test_a_checkpoint_on_the_hub_is_judged_as_it_would_be_converted(server, hub):
    write_checkpoint(server.folder / "tiny", shards=2)
    hub.repos["me/tiny"] = server.folder / "tiny"
    before = server.call("/api/check/fit", model="hf.co/me/tiny")
    server.call("/api/pull", model="hf.co/me/tiny")
    after = server.call("/api/check/fit", model="hf.co/me/tiny")
    assert (before["fits"], before["pulled"], after["pulled"]) == (True, False, True)
    assert (before["ram"], before["context_length"]) == (after["ram"], after["context_length"])


def test_the_forecast_for_gpus_is_where_a_load_then_goes(new_server, tmp_path):
    gpus = [{"size": RESERVE_BYTES + mib * MIB} for mib in (9, 8)]
    server = new_server(**describe(tmp_path, gpus=gpus, gpu_margin=RESERVE_BYTES))
    model = create_deep(server, 6)
    fit = server.call("/api/check/fit", model=model)
    warnings = server.generate(model, options=GREEDY).get("warnings", [])

    def layers(placement):
        return [(gpu["name"], gpu["layers"]) for gpu in placement["gpus"]]

    real = loaded(server)[model]
    assert layers(fit["placement"]) == layers(real["placement"]) != []
    assert (fit["context_length"], fit["warnings"]) == (real["context_length"], warnings)
    assert fit["context_in_place"] < fit["context_length"]


def test_a_draft_that_does_not_fit_costs_only_the_drafts_and_one_that_fits_is_counted(server):
    model, large, small = (create_deep(server, blocks) for blocks in (2, 120, 8))
    plain = server.generate(model, options=GREEDY)
    size = loaded(server)[model]["size"]

    server.call("/api/create", model="heavy", draft=large, **{"from": model})
    reply = server.generate("heavy", options=GREEDY)
    assert reply["response"] == plain["response"]
    [warning] = reply["warnings"]
    assert "runs without its draft, as there is no room" in warning
    assert loaded(server)["heavy:latest"]["size"] == size

    server.call("/api/create", model="light", draft=small, **{"from": model})
    reply = server.generate("light", options=GREEDY)
    assert (reply["response"], reply.get("warnings")) == (plain["response"], None)
    assert loaded(server)["light:latest"]["size"] > size + 4 * MIB
