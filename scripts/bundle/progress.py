"""Says how far a build is, as pip shows nothing of one."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from scripts.bundle.workshop import LOG

_REPORT_SECONDS = 10


@contextmanager
def reporting() -> Iterator[None]:
    LOG.parent.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")
    done = threading.Event()
    threading.Thread(target=_report, args=(done,), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _report(done: threading.Event) -> None:
    started = time.monotonic()
    while not done.wait(_REPORT_SECONDS):
        steps = re.findall(r"(?m)^\[(\d+)/(\d+)\]", LOG.read_text(errors="replace"))
        doing = "downloading, configuring or installing"
        if steps and steps[-1][0] != steps[-1][1]:
            doing = "compiled {} of {}".format(*steps[-1])
        print(f"  {time.monotonic() - started:4.0f} s: {doing}", flush=True)
