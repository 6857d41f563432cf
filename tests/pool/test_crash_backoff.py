from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from puna.errors import BusyError
from puna.messages.worker import Weights
from puna.pool.estimate import PlacementOptions
from puna.pool.loaded_models import LoadRequest
from puna.pool.loader import CrashBackoff

BOOKING = LoadRequest("m:latest", "first version", Weights(Path("m.gguf"), "sha256:1"), None)


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def crashes(clock):
    return CrashBackoff(lambda: clock.now)


def rest_of(crashes, load_request=BOOKING):
    try:
        crashes.raise_if_backing_off(load_request)
    except BusyError as error:
        return error.retry_after
    return 0


def test_the_rest_begins_at_the_third_crash_and_doubles_up_to_five_minutes(crashes, clock):
    rests = []
    for _ in range(10):
        crashes.note(BOOKING, "it died")
        rests.append(rest_of(crashes))
        clock.now += rests[-1]
        assert rest_of(crashes) == 0
    assert rests == [0, 0, 5, 10, 20, 40, 80, 160, 300, 300]


def test_crashes_that_are_far_apart_make_no_streak(crashes, clock):
    for _ in range(5):
        clock.now += 900
        crashes.note(BOOKING, "it died")
        assert rest_of(crashes) == 0


def test_only_the_model_and_the_options_that_crashed_rest(crashes):
    for _ in range(3):
        crashes.note(BOOKING, "it died")
    assert rest_of(crashes, replace(BOOKING, keep_alive=0)) == 5
    assert rest_of(crashes, replace(BOOKING, model="second version")) == 0
    assert rest_of(crashes, replace(BOOKING, placement=PlacementOptions(layers=0))) == 0
    crashes.forget(Weights(Path("other.gguf"), "sha256:2"))
    assert rest_of(crashes) == 5
    crashes.forget(BOOKING.weights)
    assert rest_of(crashes) == 0
