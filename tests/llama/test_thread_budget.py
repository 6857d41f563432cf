"""The count of compute threads follows the cores that other programs leave."""

import time

import pytest

from puna.llama.thread_budget import ThreadBudget, spare_seconds


class Machine:
    def __init__(self, threads):
        self.now = self._spare = 1000.0
        self._thread_budget = ThreadBudget(threads, lambda: self._spare)

    def compute(self, seconds, *, spare_cores, step=0.05):
        """Gives the last batch's threads."""
        for _ in range(round(seconds / step)):
            threads = self._thread_budget.threads_at(self.now)
            self.now += step
            self._spare += step * spare_cores
            self._thread_budget.note_work_until(self.now)
        return threads


@pytest.mark.parametrize(
    ("most", "spare_cores", "threads"),
    [(2, 2, 2), (2, 1.7, 2), (2, 1.33, 1), (2, 0.2, 1), (8, 5, 5), (8, 14, 8), (1, 0.5, 1)],
)
def test_it_settles_on_the_cores_that_are_spare(most, spare_cores, threads):
    assert Machine(most).compute(1, spare_cores=spare_cores) == threads


def test_threads_come_back_when_the_other_program_ends_and_the_log_says_so_once(capsys):
    machine = Machine(4)
    assert [machine.compute(2, spare_cores=cores) for cores in (2, 4, 1, 4)] == [2, 4, 1, 4]
    assert capsys.readouterr().err == "using 2 of 4 threads, while other processes are busy\n"


def test_work_after_a_pause_starts_with_all_threads():
    machine = Machine(4)
    assert machine.compute(1, spare_cores=1) == 1
    machine.now += 0.5
    assert machine.compute(0.05, spare_cores=1) == 4


def test_a_client_that_works_between_batches_costs_no_thread():
    machine = Machine(2)
    for _ in range(100):
        assert machine.compute(0.02, spare_cores=2, step=0.02) == 2
        machine.now += 0.01  # with no core spare


def test_long_batches_are_not_taken_for_pauses():
    assert Machine(4).compute(90, spare_cores=3, step=30) == 3


def test_a_machine_that_tells_nothing_keeps_all_its_cores(monkeypatch):
    def refuse(**_):
        raise FileNotFoundError

    monkeypatch.setattr("psutil.cpu_times", refuse)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr(time, "process_time", lambda: 0)
    monkeypatch.setattr(time, "monotonic", lambda: 10)
    assert spare_seconds() == 30
