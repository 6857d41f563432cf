"""What a model would get here, said before it is loaded."""

import pytest

from puna.messages.sizes import MIB
from puna.pool.estimate import RESERVE_BYTES
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.harness import eventually, running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with running(folder, **describe(folder, mac_ram=RESERVE_BYTES + 64 * MIB)) as server:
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
