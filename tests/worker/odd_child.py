"""A child whose one loop calls whatever it is sent, and so can be made slow or be made to hang."""

import time

from puna.worker.channel import Cancel, Parent


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


if __name__ == "__main__":
    parent = Parent()
    for request_id, request in parent.requests():
        if not isinstance(request, Cancel):
            parent.answer(request_id, request)
