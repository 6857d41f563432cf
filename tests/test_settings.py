import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.config import Address, Settings, load_settings
from puna.durations import parse_duration
from puna.errors import PunaError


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
        ("OLLAMA_HOST", "host:99999"),
        ("OLLAMA_NUM_PARALLEL", "many"),
        ("OLLAMA_KEEP_ALIVE", "soon"),
        ("OLLAMA_KV_CACHE_TYPE", "q3"),
        ("OLLAMA_GPU_OVERHEAD", "-1"),
        ("OLLAMA_LOAD_TIMEOUT", "long"),
        ("PUNA_CACHE_DISK", "10%"),
    ],
)
def test_a_bad_setting_is_named(settings, name, value):
    with pytest.raises(PunaError, match=f"{name}='{value}'"):
        settings(**{name: value})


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
