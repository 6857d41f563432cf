"""The state of one `puna run`: a model, the user's preferences, and the conversation so far."""

from dataclasses import dataclass, field
from typing import Any

from puna.cli.client import ApiClient, JsonReply
from puna.cli.display import show_reply
from puna.cli.input_files import attach
from puna.cli.progress import spinner
from puna.cli.terminal import print_warnings


@dataclass(slots=True, kw_only=True)
class Preferences:
    format: str | dict[str, Any] | None
    think: bool | str | None  # None leaves it to the server.
    keep_alive: float | None
    hides_thinking: bool
    is_verbose: bool
    wraps_words: bool
    truncate: bool | None
    dimensions: int | None
    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)


class Session:
    def __init__(self, client: ApiClient, model: str, preferences: Preferences) -> None:
        self.client = client
        self.model = model
        self.preferences = preferences
        self.show_info = client.call("/api/show", model=model)
        self.messages: list[JsonReply] = []

    @property
    def stored_messages(self) -> list[JsonReply]:
        """The server puts these in front of every chat."""
        return self.show_info.get("messages") or []

    def can(self, capability: str) -> bool:
        return capability in (self.show_info.get("capabilities") or [])

    @property
    def takes_files(self) -> bool:
        return self.can("vision") or self.can("audio")

    def load(self) -> None:
        with spinner():
            reply = self.client.call("/api/generate", stream=False, **self._common_fields())
        print_warnings(reply)

    def switch_to(self, model: str) -> None:
        """Starts a new conversation. If the model cannot be loaded, nothing changes."""
        other = Session(self.client, model, self.preferences)
        other.load()
        self.model, self.show_info, self.messages = other.model, other.show_info, []

    def save_as(self, name: str) -> None:
        messages = self.stored_messages + self.messages
        self.client.call(
            "/api/create",
            model=name,
            system=self.preferences.system or None,
            parameters=self.preferences.options or None,
            messages=messages or None,
            stream=False,
            **{"from": self.model},
        )
        self.show_info = self.client.call("/api/show", model=self.model)
        if len(self.stored_messages) == len(messages):  # The model was saved over itself.
            self.messages = []

    def encode(self, path: str, **body: object) -> JsonReply:
        """Calls /api/embed or /api/rerank."""
        body |= {"keep_alive": self.preferences.keep_alive, "truncate": self.preferences.truncate}
        return self.client.call(path, model=self.model, **body)

    def generate(self, text: str) -> None:
        prompt, images = attach(text) if self.takes_files else (text, None)
        self._stream("/api/generate", prompt=prompt, images=images)

    def chat(self, text: str) -> None:
        """As in Ollama, Ctrl-C keeps the question and drops the partial answer."""
        content, images = attach(text) if self.takes_files else (text, None)
        question = {"role": "user", "content": content, "images": images}
        system = self.preferences.system
        first: list[JsonReply] = [{"role": "system", "content": system}] if system else []
        try:
            answer = self._stream("/api/chat", messages=[*first, *self.messages, question])
        except KeyboardInterrupt:
            self.messages.append(question)
            raise
        self.messages += [question, answer]

    def _common_fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "options": self.preferences.options or None,
            "think": self.preferences.think,
            "keep_alive": self.preferences.keep_alive,
        }

    def _stream(self, path: str, **body: object) -> JsonReply:
        return show_reply(
            self.client.stream(
                path, format=self.preferences.format, **self._common_fields(), **body
            ),
            wraps_words=self.preferences.wraps_words,
            hides_thinking=self.preferences.hides_thinking,
            is_verbose=self.preferences.is_verbose,
        )
