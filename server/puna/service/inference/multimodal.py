"""Puts a request's images into its prompt.

A template sees only text, with a marker for each image. The markers contain a random number that
is drawn after the request has arrived, so no text in the request can pose as a marker.
"""

import asyncio
import re
import secrets
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import compress, count

from puna.catalog.model import Model
from puna.errors import BadRequestError, PromptTooLongError
from puna.messages.conversation import (
    IMAGE_PLACE,
    Conversation,
    Message,
    PromptText,
    question_index,
)
from puna.messages.generate import ImageLayout, LayOutImages, PlacedImage
from puna.pool.worker_client import WorkerClient
from puna.util.images import check_images

_PLACE = re.compile(r"\[img(?:-([0-9]{1,3}))?\]")
_LEFT_OUT = "[An image that you cannot see was left out here.]"


async def with_usable_images(
    conversation: Conversation, model: Model
) -> tuple[Conversation, list[str]]:
    """Refuse an image in the question that the model cannot take, and leave out any earlier one.

    A client sends its history again at every turn, so a refusal of that would never end. The list
    has a warning if any image was left out.
    """
    if not (total := len(_files(conversation))):
        return conversation, []
    messages = conversation.messages
    question = question_index([each.role for each in messages])
    own = [] if question is None else list(messages[question].images)
    earlier = [data for i, each in enumerate(messages) if i != question for data in each.images]
    reason, is_kept = await asyncio.to_thread(_choose_images, earlier, own, model)
    if not reason:
        return conversation, []
    verdicts = iter(is_kept)
    shown = tuple(
        each if index == question else _without_images(each, [next(verdicts) for _ in each.images])
        for index, each in enumerate(messages)
    )
    warning = f"{is_kept.count(False)} of the chat's {total} images were left out ({reason})."
    return replace(conversation, messages=shown), [warning]


def _choose_images(earlier: list[bytes], own: list[bytes], model: Model) -> tuple[str, list[bool]]:
    """Return why some of the earlier images must go, and whether each is kept. The newest stay."""
    if not (reason := _refusal(earlier + own, model)):
        return "", []
    if own_reason := _refusal(own, model):
        raise BadRequestError(own_reason)
    kept = [index for index, data in enumerate(earlier) if not _refusal([data], model)]
    while _refusal([earlier[index] for index in kept] + own, model):
        kept = kept[(len(kept) + 1) // 2 :]
    return reason.removeprefix("images: "), [index in kept for index in range(len(earlier))]


def _refusal(files: list[bytes], model: Model) -> str:
    if files and not model.vision.projector:
        return f"images: {model.name} does not support vision: {model.vision.lack}"
    if model.vision.takes_one_image and len(files) > 1:
        return (
            f"images: the projector of {model.name} numbers its images, so Puna gives it only one"
        )
    try:
        check_images(files)
    except BadRequestError as error:
        return str(error)
    return ""


def _without_images(message: Message, is_kept: list[bool]) -> Message:
    if all(is_kept):
        return message
    marked = _marked(message, [IMAGE_PLACE if each else _LEFT_OUT for each in is_kept])
    return replace(marked, images=tuple(compress(message.images, is_kept)))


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
