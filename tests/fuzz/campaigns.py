"""What `make test-fuzz` runs. FUZZ_SECONDS is the time of each campaign that is random."""

import os
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from puna.api.routes.openapi import GENERATOR
from tests.e2e.examples import create_example_models, lost_workers
from tests.support.fake_registry import fake_registry
from tests.support.harness import HELLO_TEXT, running

SECONDS = int(os.environ.get("FUZZ_SECONDS", "120"))
ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(SECONDS + 1800)


@pytest.fixture(autouse=True)
def _only_loopback():
    """A generated name may be a host's, and pull, push and create would go there."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it with `make test-fuzz`"


def schemathesis(server, *flags):
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run"),
        str(server.http.base_url.join("/openapi.json")),
        *("--mode=all", "--no-shrink", "--request-timeout=120", "--suppress-health-check=all"),
        "--checks=no_fault_of_the_servers,content_type_conformance,response_schema_conformance",
        *flags,
    ]
    with fake_registry() as registry:
        hooks = {"SCHEMATHESIS_HOOKS": f"{ROOT}/tests/fuzz/hooks.py", "FUZZ_REGISTRY": registry.url}
        return subprocess.run(command, cwd=server.folder, env=os.environ | hooks).returncode


@pytest.mark.parametrize(
    "flags",
    [["--phases=examples,coverage"], ["--phases=fuzzing", f"--max-time={SECONDS}"]],
    ids=["every boundary", "at random"],
)
def test_no_request_that_the_spec_suggests_breaks_the_server(tmp_path, flags):
    with running(tmp_path, HOME=str(tmp_path)) as server:
        create_example_models(server)
        status = schemathesis(server, *flags)
        statuses = Counter(re.findall(r"INFO [A-Z]+ \S+ (\d+) duration_ms", server.log))
        print("Answers by status:", dict(sorted(statuses.items())))
        assert status == 0
        assert server.generate(GENERATOR)["response"] == HELLO_TEXT
        assert lost_workers(server) == 0
        assert not re.search(r'^ +File "', server.log, re.MULTILINE), "the log has a traceback"


def test_no_file_breaks_the_gguf_header_reader(tmp_path):
    flags = [f"-max_total_time={SECONDS}", f"-artifact_prefix={tmp_path}/"]
    subprocess.run([sys.executable, "-m", "tests.fuzz.gguf_header", *flags], cwd=ROOT, check=True)
