"""`puna` on a pseudo-terminal, as a person at a keyboard meets it."""

import codecs
import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

CTRL_C, CTRL_D, CTRL_G, UP = "\x03", "\x04", "\x07", "\x1b[A"
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]|\r")
# Opening a terminal makes it a session leader's own, so that Ctrl-C becomes a signal.
_START = (
    "import os, signal; os.close(os.open(os.ttyname(0), os.O_RDWR));"
    "signal.signal(signal.SIGINT, signal.default_int_handler);"
    "from puna.cli import main; main()"
)


@contextmanager
def on_terminal(arguments, environment, columns=100):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    inherited = {k: v for k, v in environment.items() if k not in ("COLUMNS", "NO_COLOR")}
    process = subprocess.Popen(
        [sys.executable, "-c", _START, *arguments],
        env=inherited | {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        os.close(ours)
        process.wait()


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self._process = descriptor, process
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._seen = 0
        self.raw = ""

    @property
    def text(self):
        return _ESCAPE.sub("", self.raw)

    def press(self, keys):
        os.write(self._descriptor, keys.encode())

    def expect(self, wanted):
        """Gives what was printed since the last call, up to `wanted`."""
        while (at := self.text.find(wanted, self._seen)) < 0:
            assert self._read(), f"no {wanted!r} in {self.text[self._seen :][-2000:]!r}"
        printed, self._seen = self.text[self._seen : at], at + len(wanted)
        return printed

    def prompt(self):
        return self.expect("Send a message")

    def enter(self, keys):
        """Gives what was printed before the next prompt."""
        self.press(keys + "\r")
        self.expect("\n")
        return self.prompt()

    def exit_code(self):
        while self._read():
            pass
        return self._process.wait(5)

    def _read(self, seconds=30):
        if not select.select([self._descriptor], [], [], seconds)[0]:
            return False
        try:
            data = os.read(self._descriptor, 65536)
        except OSError:  # how Linux says that the other side has closed
            return False
        self.raw += self._decoder.decode(data)
        return bool(data)
