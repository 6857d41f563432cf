"""Puts a request's images into its prompt.

A template sees only text, with a marker for each image. The markers contain a random number that
is drawn after the request has arrived, so no text in the request can pose as a marker.
"""

import asyncio
import re
import secrets
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count

from puna.catalog.model import Model
from puna.errors import BadRequestError, PromptTooLongError
from puna.messages.conversation import IMAGE_PLACE, Conversation, Message, PromptText
from puna.messages.generate import ImageLayout, LayOutImages, PlacedImage
from puna.pool.worker_client import WorkerClient
from puna.util.images import check_images

_PLACE = re.compile(r"\[img(?:-([0-9]{1,3}))?\]")


async def check_prompt_images(conversation: Conversation, model: Model) -> None:
    """Refuse what can be refused before the model is loaded."""
    files = _files(conversation)
    if not files:
        return
    if not model.vision.projector:
        raise BadRequestError(f"images: {model.name} does not support vision: {model.vision.lack}")
    if model.vision.takes_one_image and len(files) > 1:
        raise BadRequestError(
            f"images: the projector of {model.name} numbers its images, so Puna gives it only one"
        )
    await asyncio.to_thread(check_images, files)


@dataclass(slots=True)
class PromptImages:
    """The images of one request: `measure` them, `mark` their places, then `split` and `splice`."""

    _layouts: dict[bytes, ImageLayout] = field(default_factory=dict)
    _last_marked_images: list[bytes] = field(default_factory=list)
    _secret: str = ""

    def __bool__(self) -> bool:
        return bool(self._layouts)

    async def measure(self, conversation: Conversation, worker: WorkerClient) -> None:
        if files := _files(conversation):
            self._layouts = dict(zip(files, await worker.call(LayOutImages(files)), strict=True))
            self._secret = str(secrets.randbits(128))  # No template filter changes digits.

    def mark(self, conversation: Conversation) -> Conversation:
        """Return the conversation with markers in place of its images."""
        if not self._layouts:
            return conversation
        self._last_marked_images, numbers = _files(conversation), count()
        messages = (
            _marked(each, [f"[{self._secret}-{next(numbers)}]" for _ in each.images])
            for each in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))

    def split(self, prompt: PromptText) -> tuple[list[PromptText], list[int]]:
        """Return the texts around the markers, and the number of the image at each marker."""
        parts = re.split(rf"\[{self._secret}-([0-9]+)\]", prompt.text)
        return [replace(prompt, text=text) for text in parts[::2]], list(map(int, parts[1::2]))

    def splice(
        self, pieces: list[list[int]], numbers: list[int]
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Join the tokens of the texts from `split`, with the images' tokens between them."""
        tokens, *later = pieces
        placed = []
        for number, piece in zip(numbers, later, strict=True):
            data = self._last_marked_images[number]
            placed.append(PlacedImage(len(tokens), self._layouts[data], data))
            tokens += self._layouts[data].tokens + piece
        return tokens, tuple(placed)

    def readable(self, prompt: PromptText) -> PromptText:
        """Return the prompt with [img-N] for each marker."""
        return replace(prompt, text=prompt.text.replace(self._secret, "img"))

    def warnings(self, numbers: list[int]) -> list[str]:
        total = len(self._last_marked_images)
        lost = total - len(set(numbers))
        return [f"The template left out {lost} of the {total} images."] if lost else []


class _CrowdedOutError(PromptTooLongError):
    """It is reported as a prompt that is too long, so that agents shorten their history."""

    def __init__(self, taken: int, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.args = (
            f"images: they take {taken} of the prompt's {tokens} tokens, which exceeds the context "
            f"length (num_ctx) of {limit}; raise num_ctx, or send fewer or smaller images",
        )


def refuse_to_cut(images: tuple[PlacedImage, ...], length: int, num_ctx: int) -> None:
    """Cutting tokens blindly would leave a part of an image."""
    if taken := sum(len(image.layout.tokens) for image in images):
        raise _CrowdedOutError(taken, length, num_ctx)


def _files(conversation: Conversation) -> list[bytes]:
    return [data for message in conversation.messages for data in message.images]


def _marked(message: Message, markers: list[str]) -> Message:
    """Each image goes to its place, else its [img-N], else the next [img], else the start."""
    if not markers:
        return message
    if IMAGE_PLACE in message.content:
        texts = message.content.split(IMAGE_PLACE)
        loose = len(markers) + 1 - len(texts)  # Truncation removed the places of the first images.
        places = ["".join(markers[:loose]), *markers[loose:]]
        return replace(message, content="".join(map(str.__add__, places, texts)), images=())
    named = {int(match[1]) for match in _PLACE.finditer(message.content) if match[1]}
    numbered = {number: marker for number, marker in enumerate(markers) if number in named}
    unnamed = deque(marker for number, marker in enumerate(markers) if number not in named)

    def fill(place: re.Match[str]) -> str:
        if place[1]:
            return numbered.pop(int(place[1]), place[0])
        return unnamed.popleft() if unnamed else place[0]

    content = _PLACE.sub(fill, message.content)
    return replace(message, content="".join(unnamed) + content, images=())
