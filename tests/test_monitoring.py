import json
import subprocess
import sys

from puna.ipc.child import ChildLog
from puna.metrics import MAX_MODELS, REGISTRY, count_load

NOISE = """
import logging, sys, threading, warnings
from puna.api.server_log import start_log

class Broken:
    def __del__(self):
        raise KeyError("collected")

start_log(is_json=sys.argv[1] == "json")
logging.getLogger("puna.any").info("a name\\nERROR forged \\x1b[2J \\udc80")
warnings.warn("deprecated")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
Broken()
raise ValueError("fatal")
"""


def log_of_noise(log_format):
    command = [sys.executable, "-c", NOISE, log_format]
    return subprocess.run(command, capture_output=True, text=True).stderr.splitlines()


def test_warnings_and_tracebacks_from_anywhere_are_json_lines():
    name, warning, *faults = map(json.loads, log_of_noise("json"))
    assert name["message"].startswith("a name\nERROR")
    assert (warning["level"], "deprecated" in warning["message"]) == ("warning", True)
    assert [fault["traceback"].splitlines()[-1] for fault in faults] == [
        "ZeroDivisionError: division by zero",
        "KeyError: 'collected'",
        "ValueError: fatal",
    ]


def test_a_name_cannot_forge_a_line_of_text():
    assert log_of_noise("text")[0].endswith(r"INFO a name\nERROR forged \x1b[2J \udc80")


def test_only_the_latest_models_keep_their_series():
    for number in range(MAX_MODELS + 5):
        count_load(f"m{number}", 1)
        count_load("favourite", 1)
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    models = {sample.labels["model"] for sample in samples if "model" in sample.labels}
    assert models == {"favourite", *(f"m{number}" for number in range(6, MAX_MODELS + 5))}
    loads = REGISTRY.get_sample_value("puna_load_seconds_count", {"model": "favourite"})
    assert loads == MAX_MODELS + 5


def test_a_childs_traceback_is_one_error(caplog):
    relay = ChildLog()
    traceback = ["Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 7"]
    with caplog.at_level("INFO"):
        for line in ("loading", *traceback, "going on"):
            relay.write("tiny", line, None)
    assert caplog.messages == ["tiny: loading", "tiny: KeyError: 7", "tiny: going on"]
    assert (caplog.records[1].levelname, caplog.records[1].traceback) == ("ERROR", traceback)
