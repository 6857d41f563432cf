import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.config import Address, Settings, load_client_settings, load_settings
from puna.errors import PunaError
from puna.util.durations import parse_duration


@pytest.fixture
def settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OLLAMA_", "PUNA_"))]:
        monkeypatch.delenv(name)

    def load(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load


def test_the_defaults_are_ollamas_but_for_the_slots(settings, tmp_path):
    found = settings(HOME=str(tmp_path), OLLAMA_HOST="", OLLAMA_NUM_PARALLEL="0")
    assert (found.address, found.slots, found.max_queue) == (Address("127.0.0.1", 11434), 8, 512)
    assert (found.models, found.home) == (tmp_path / ".ollama/models", tmp_path / ".puna")


def test_memory_settings_are_read_in_ollamas_spellings(settings):
    found = settings(
        OLLAMA_GPU_OVERHEAD="1073741824",
        OLLAMA_KV_CACHE_TYPE='"Q8_0"',
        OLLAMA_SCHED_SPREAD="true",
        OLLAMA_LOAD_TIMEOUT="-1",
        OLLAMA_MAX_LOADED_MODELS="0",
    )
    assert (found.gpu_overhead, found.kv_cache_type, found.spread) == (2**30, "q8_0", True)
    assert (found.load_timeout, found.max_loaded_models) == (math.inf, None)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("0.0.0.0", Address("0.0.0.0", 11434)),
        (" '1.2.3.4:1234' ", Address("1.2.3.4", 1234)),
        (":1234", Address("", 1234)),
        ("example.com", Address("example.com", 11434)),
        ("http://example.com", Address("example.com", 80)),
        ("https://example.com/puna/", Address("example.com", 443, "https", "/puna")),
        ("::1", Address("::1", 11434)),
        ("[::]", Address("::", 11434)),
        ("[::1]:1234", Address("::1", 1234)),
    ],
)
def test_the_host_is_read_as_ollama_reads_it(settings, text, address):
    assert settings(OLLAMA_HOST=text).address == address


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PUNA_CACHE_DISK", "10%"),
        ("PUNA_CACHE_DISK", "1.2.3G"),
        ("PUNA_CACHE_DISK", "20.G"),
        ("PUNA_CACHE_RAM", "1..5G"),
        ("PUNA_CACHE_BY_ADDRESS", "flase"),
        ("PUNA_CACHE_EXPIRY", "soon"),
        ("PUNA_MIN_REPLICAS", "0"),
    ],
)
def test_a_bad_setting_of_punas_own_is_refused_by_name(settings, name, value):
    with pytest.raises(PunaError, match=f"{name}='{value}'"):
        settings(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OLLAMA_KV_CACHE_TYPE", "fp16"),
        ("OLLAMA_KV_CACHE_TYPE", "q4_1"),
        ("OLLAMA_MAX_LOADED_MODELS", "-1"),
        ("OLLAMA_NUM_PARALLEL", "auto"),
        ("OLLAMA_MAX_QUEUE", "-1"),
        ("OLLAMA_CONTEXT_LENGTH", "32k"),
        ("OLLAMA_KEEP_ALIVE", "1d"),
        ("OLLAMA_GPU_OVERHEAD", "-1"),
        ("OLLAMA_GPU_OVERHEAD", "1.073.741.824"),
        ("OLLAMA_LOAD_TIMEOUT", "long"),
        ("OLLAMA_FLASH_ATTENTION", "auto"),
        ("OLLAMA_DEBUG_LOG_REQUESTS", "disabled"),
        ("HF_HUB_OFFLINE", "never"),
    ],
)
def test_a_bad_setting_of_another_programs_is_logged_and_has_the_default(
    settings, caplog, name, value
):
    defaults = settings()
    assert settings(**{name: value}) == defaults
    (line,) = caplog.messages
    assert f"{name}='{value}'" in line


@pytest.mark.parametrize(
    "value", ["-1", "1.5", "9" * 400 + "G", "~nobody-here/x", "[1", "a:b://c:d", "\udcff"], ids=len
)
def test_no_value_of_another_programs_setting_stops_the_server(settings, value):
    names = [field.alias for field in Settings.model_fields.values()]
    found = settings(**{name: value for name in names if not name.startswith("PUNA_")})
    assert (found.slots, found.models) == (8, Path(value).absolute())


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("0.0.0.0:99999", Address("0.0.0.0", 11434)),
        ("[::1]:${PORT}", Address("::1", 11434)),
        ("https://example.com:-1/puna", Address("example.com", 443, "https", "/puna")),
    ],
)
def test_a_bad_port_is_logged_and_keeps_its_host(settings, caplog, text, address):
    assert (settings(OLLAMA_HOST=text).address, text in caplog.text) == (address, True)


def test_ollamas_larger_values_are_taken_as_far_as_they_go(settings, caplog):
    found = settings(OLLAMA_NUM_PARALLEL="512", OLLAMA_DEBUG="2")
    assert (found.slots, found.debug, len(caplog.messages)) == (255, True, 1)


def test_a_command_is_not_stopped_by_the_servers_settings(settings, monkeypatch, caplog):
    monkeypatch.setenv("OLLAMA_NUM_PARALLEL", "auto")
    monkeypatch.setenv("PUNA_CACHE_DISK", "10%")
    assert (load_client_settings().address, caplog.messages) == (Address(), [])


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("off", 0), ("1500", 1500), ("2g", 2**31), ("0.5 GB", 5 * 10**8)]
)
def test_a_size_is_read_in_any_usual_spelling(settings, text, size):
    found = settings(PUNA_CACHE_DISK=text, PUNA_CACHE_RAM=text)
    assert found.cache_disk == found.cache_ram == size


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (90.5, 90.5),
        ("300", 300),
        ("1h30m", 5400),
        ("1500ms", 1.5),
        (".5m", 30),
        ("-1", math.inf),
        ("-1s", math.inf),
        (1e12, math.inf),
        (10**400, math.inf),
    ],
    ids=lambda value: str(value)[:9],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@given(st.text("0123456789.-+hmsµun ", max_size=12))
def test_any_text_is_a_duration_or_a_value_error(text):
    try:
        assert parse_duration(text) >= 0
    except ValueError as error:
        assert "duration" in str(error)  # noqa: PT017


def test_the_manual_names_every_setting():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    names = [field.alias for field in Settings.model_fields.values()]
    assert [name for name in names if f"`{name}`" not in manual] == []
