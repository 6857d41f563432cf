"""`puna top`: a live view on a terminal, and otherwise one snapshot."""

import asyncio
import os
import signal
import sys
import textwrap
import threading
import time

from prompt_toolkit import Application
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import FormattedTextControl, Layout, Window

from puna.cli import top_view
from puna.cli.client import ApiClient, JsonReply
from puna.cli.top_view import Line
from puna.errors import NotFoundError, PunaError

_POLL_SECONDS = 1
_STALE_SECONDS = 4
_STYLES = {"title": "bold", "heading": "reverse", "note": "italic", "alert": "bold ansired"}


def show_activity(client: ApiClient, *, once: bool) -> None:
    activity = _fetch(client)  # A wrong address or key is an error, as in any other command.
    has_screen = sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    if has_screen and not once:
        _LiveView(client, activity).run()
        return
    print(top_view.summary(activity))
    for line in top_view.lines(activity):
        print(line.text)


def _fetch(client: ApiClient) -> JsonReply:
    try:
        return client.get("/api/activity")
    except NotFoundError:
        raise PunaError("the server has no /api/activity; it is Ollama, or an older Puna") from None


class _LiveView:
    """A thread polls the server, so that keys and resizing work while the server is silent."""

    def __init__(self, client: ApiClient, activity: JsonReply) -> None:
        self._client = client
        self._latest: JsonReply | PunaError = activity
        self._answered_at = time.monotonic()
        keys = KeyBindings()
        for key in ("q", "Q", "c-c", "c-d", "<sigint>"):
            keys.add(key)(lambda _: self._quit())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        self._app: Application[None] = Application(
            Layout(Window(FormattedTextControl(self._screen, show_cursor=False))),
            key_bindings=keys,
            full_screen=True,
            refresh_interval=_POLL_SECONDS,
        )

    def run(self) -> None:
        self._app.run(pre_run=self._start)

    def _start(self) -> None:
        # Without a handler, the terminal would be left raw and on its other screen.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._quit)
        threading.Thread(target=self._poll, daemon=True).start()

    def _quit(self) -> None:
        if not self._app.is_done:
            self._app.exit()

    def _poll(self) -> None:
        time.sleep(_POLL_SECONDS)
        while self._app.is_running:
            try:
                self._latest = _fetch(self._client)
            except PunaError as error:
                self._latest = error
            self._answered_at = time.monotonic()
            self._app.invalidate()
            time.sleep(_POLL_SECONDS)

    def _screen(self) -> StyleAndTextTuples:
        height, width = self._app.output.get_size()
        fragments: StyleAndTextTuples = []
        for line in self._lines(width, height)[:height]:
            text = top_view.fitted(line.text, width)
            text = text.ljust(width) if line.kind == "heading" else text
            fragments += [(_STYLES.get(line.kind, ""), text), ("", "\n")]
        return fragments[:-1]

    def _lines(self, width: int, height: int) -> list[Line]:
        latest, silence = self._latest, time.monotonic() - self._answered_at
        if isinstance(latest, PunaError):
            cause = textwrap.wrap(str(latest), max(1, width))
            return [Line("puna top: trying again (q quits)", "alert"), Line(""), *map(Line, cause)]
        title = Line(f"puna top: {top_view.summary(latest)} (q quits)", "title")
        if silence > _STALE_SECONDS:
            title = Line(f"puna top: no answer for {int(silence)} s (q quits)", "alert")
        return [title, *top_view.lines(latest, width, height - 1)]
