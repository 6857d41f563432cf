from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from puna.errors import BusyError
from puna.messages.worker import Weights
from puna.pool.crash_backoff import CrashBackoff
from puna.pool.loaded_models import LoadRequest
from puna.pool.planner import PlacementOptions

WEIGHTS = Weights(Path("m.gguf"), "sha256:1")
REQUEST = LoadRequest("m:latest", "first version", WEIGHTS, None, None, None, PlacementOptions())


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def crashes(clock):
    return CrashBackoff(lambda: clock.now)


def pause_of(crashes, load_request=REQUEST):
    try:
        crashes.raise_if_backing_off(load_request)
    except BusyError as error:
        return error.retry_after
    return 0


def test_the_pause_begins_at_the_third_crash_and_doubles_up_to_five_minutes(crashes, clock):
    pauses = []
    for _ in range(10):
        crashes.record(REQUEST, "it died")
        pauses.append(pause_of(crashes))
        clock.now += pauses[-1]
        assert pause_of(crashes) == 0
    assert pauses == [0, 0, 5, 10, 20, 40, 80, 160, 300, 300]


def test_crashes_that_are_far_apart_make_no_streak(crashes, clock):
    for _ in range(5):
        clock.now += 900
        crashes.record(REQUEST, "it died")
        assert pause_of(crashes) == 0


def test_only_the_model_and_the_options_that_crashed_are_refused(crashes):
    for _ in range(3):
        crashes.record(REQUEST, "it died")
    assert pause_of(crashes, replace(REQUEST, keep_alive=0)) == 5
    assert pause_of(crashes, replace(REQUEST, model="second version")) == 0
    assert pause_of(crashes, replace(REQUEST, placement=PlacementOptions(layers=0))) == 0
    crashes.forget(Weights(Path("other.gguf"), "sha256:2"))
    assert pause_of(crashes) == 5
    crashes.forget(REQUEST.weights)
    assert pause_of(crashes) == 0
