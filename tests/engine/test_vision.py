"""Images in a real engine, against llama.cpp's own helper for them."""

import ctypes
import threading
from functools import cache

import numpy as np
import pytest

from puna.engine.costs import WidthCosts
from puna.engine.speculation import speculator
from puna.engine.vision import ImagePreprocessor
from puna.errors import BadRequestError
from puna.llama.context import Context
from puna.llama.draft_context import DraftContext
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.projector import Projector, lib, mtmd
from puna.messages.generate import PlacedImage
from puna.util.images import read_pixels
from tests.engine.conftest import Bench
from tests.support.attachments import PROJECTORS, image_file, write_projector, write_seeing_model
from tests.support.random_gguf import prompt
from tests.support.scripted_gguf import EOS

PLENTY = 2**30
# With M-RoPE the first has 576 cells, so that a whole block of a snapshot lies inside it.
CAT, DOG = image_file(1, (128, 72)), image_file(2, (40, 24))
KINDS = [*PROJECTORS.items(), ("idefics3", "jamba")]


def turn(seed):
    return [*prompt(seed, 30), EOS, 5]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    start_backend()

    @cache
    def load(kind, architecture):
        folder = tmp_path_factory.mktemp("vision")
        model = LlamaModel(write_seeing_model(folder / "model.gguf", architecture))
        path = write_projector(folder / "projector.gguf", kind)
        with pytest.MonkeyPatch.context() as patch:  # Small images keep these tests quick.
            patch.setattr("puna.llama.projector._MIN_IMAGE_TOKENS", {})
            return model, Projector(path, model, threads=1, batch_size=512)

    return load


@pytest.mark.parametrize(("max_pixels", "tokens"), [(None, 1024), (4096, 16)])
def test_qwen_vl_scales_an_image_up_if_its_projector_allows(load, tmp_path, max_pixels, tokens):
    model, _ = load("qwen2vl_merger", "qwen2vl")
    path = write_projector(tmp_path / "projector.gguf", "qwen2vl_merger", max_pixels=max_pixels)
    parts = Projector(path, model, threads=1, batch_size=512).cut((16, 16))
    assert [part.length for part in parts if not isinstance(part, list)] == [tokens]


class Viewer(Bench):
    """A prompt is a list of parts: lists of tokens, and image files."""

    def __init__(self, model, projector, home, **setup):
        super().__init__(model, home, **setup)
        self.vision = ImagePreprocessor(self, 512)
        self.cut, self.projector = projector.cut, projector
        self.encoded, self.gate = 0, threading.Event()
        self.gate.set()

    def encode(self, tile):
        self.gate.wait()
        self.encoded += 1
        return self.projector.encode(tile)

    def show(self, *parts, **request):
        tokens, images = [], []
        for part in parts:
            if isinstance(part, bytes):
                images.append(PlacedImage(len(tokens), self.vision.lay_out(part), part))
            tokens += images[-1].layout.tokens if isinstance(part, bytes) else part
        self.length = len(tokens)
        request |= {"images": tuple(images), "draft_limit": 3}
        placed_tiles = self.vision.placed_tiles(images)
        return self.submit(tokens, 4, request=request, placed_tiles=placed_tiles, repeat_last_n=64)

    def ask(self, *parts, **request):
        outcome = self.show(*parts, **request)
        self.drain()
        assert outcome.error is None
        return outcome

    def expect(self, outcome, *parts):
        """The reply that llama.cpp gives from an empty cache, token for token."""
        model = self.context.model
        context = Context(model, cells=2048, slots=1, batch_size=512, threads=1)
        position = lib.llama_pos(0)
        for part in parts:
            self._feed(context, part, position)
        for token, score in zip(outcome.tokens, outcome.scores, strict=True):
            logits = context.logits(-1)
            assert score == pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=0.01)
            self._feed(context, [token], position)
        context.close()

    def _feed(self, context, part, position):
        if isinstance(part, bytes):
            pixels = read_pixels(part)
            for each in self.cut(pixels.size, pixels.tobytes()):
                self._feed(context, each, position)
        elif isinstance(part, list):
            run = {"slot": 0, "position": position.value, "tokens": part, "outputs": 1}
            context.compute([type("Run", (), run)])
            position.value += len(part)
        else:
            pointers = self.projector.pointer, context.pointer, part.pointer
            after = ctypes.byref(position)
            assert not mtmd.mtmd_helper_eval_chunk_single(*pointers, position, 0, 512, False, after)


@pytest.fixture
def new_viewer(load, tmp_path):
    viewers = []

    def new(kind=KINDS[0], **setup):
        viewers.append(Viewer(*load(*kind), tmp_path, **setup))
        return viewers[-1]

    yield new
    for viewer in viewers:
        viewer.gate.set()
        viewer.close()


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_follow_up_pays_nothing_for_its_images_even_after_a_restart(new_viewer, kind):
    chat = [prompt(0, 200), CAT, prompt(1, 3), DOG, turn(2)]
    viewer = new_viewer(kind, ram=PLENTY, disk=PLENTY, cells=1024, ceiling=4096)
    viewer.expect(viewer.ask(*chat, chunk_limit=50), *chat)
    seen, encoded = viewer.length - 1, viewer.encoded

    chat.append(turn(3))
    second = viewer.ask(*chat)
    assert (second.finish.counts.cached >= seen, viewer.encoded) == (True, encoded)
    viewer.expect(second, *chat)
    viewer.engine.cache.flush()
    viewer.close()

    chat.append(turn(4))
    viewer = new_viewer(kind, ram=PLENTY, disk=PLENTY)
    third = viewer.ask(*chat)
    assert third.finish.counts.cached > seen
    assert (third.finish.counts.cached_from, viewer.encoded) == ("disk", 0)
    viewer.expect(third, *chat)


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_prompts_that_part_at_or_after_an_image_each_get_their_own_reply(new_viewer, kind):
    viewer = new_viewer(kind, ram=PLENTY, slots=2)
    twin = image_file(3, (40, 24))
    prompts = [
        [prompt(0, 30), DOG, prompt(1, 5)],
        [prompt(0, 30), twin, prompt(1, 5)],
        [prompt(0, 30), DOG, prompt(2, 5), twin, [7]],
        [DOG, prompt(1, 5)],
        [prompt(0, 30), twin, prompt(3, 40)],
    ]
    outcomes = [viewer.show(*parts) for parts in prompts]
    viewer.drain()
    for outcome, parts in zip(outcomes, prompts, strict=True):
        viewer.expect(outcome, *parts)
    assert outcomes[0].scores != pytest.approx(outcomes[1].scores, abs=0.01)
    tiles = sum(not isinstance(part, list) for part in viewer.cut((40, 24)))
    assert viewer.encoded == 2 * tiles


def test_a_short_prompt_with_an_image_reaches_the_disk(new_viewer):
    for encoded in (1, 0):
        viewer = new_viewer(KINDS[2], disk=PLENTY)
        viewer.ask([5], DOG, [7])
        assert viewer.encoded == encoded
        viewer.engine.cache.flush()
        viewer.close()


def test_text_goes_on_while_an_image_is_being_encoded(new_viewer):
    viewer = new_viewer()
    viewer.gate.clear()
    seeing, reading = viewer.show(prompt(0, 9), DOG, [7]), viewer.submit(prompt(1, 9))
    while not reading.finish:
        viewer.engine.step()
    assert (seeing.finish, viewer.encoded) == (None, 0)
    viewer.gate.set()
    viewer.drain()
    viewer.expect(seeing, prompt(0, 9), DOG, [7])


def test_a_request_that_leaves_inside_an_image_leaves_a_sound_cache(new_viewer):
    viewer = new_viewer(KINDS[2], ram=PLENTY, disk=PLENTY)
    parts = [prompt(0, 20), CAT, [7]]
    viewer.show(*parts, chunk_limit=100)
    while viewer.engine.scheduler.kv_slots.used < 300:
        viewer.engine.step()
    viewer.engine.cache.flush()
    viewer.engine.cancel(0)
    again = viewer.ask(*parts)
    assert 20 <= again.finish.counts.cached < 100
    viewer.expect(again, *parts)


def test_a_private_request_leaves_no_embeddings(new_viewer):
    viewer = new_viewer(KINDS[1])
    for _ in range(2):
        viewer.ask([5], DOG, [7], cache_use="off")
    assert viewer.encoded == 2


def test_an_image_that_needs_a_wider_batch_is_refused_by_name(load):
    with pytest.raises(BadRequestError, match=r"batch of 64 tokens.*num_batch"):
        ImagePreprocessor(load(*KINDS[1])[1], 32).lay_out(DOG)


@pytest.mark.parametrize("kind", KINDS[:3], ids="-".join)
def test_images_of_extreme_shapes_are_read(new_viewer, kind):
    viewer = new_viewer(kind, cells=4096)
    for size in [(1, 1), (30, 1), (10, 300)]:
        assert viewer.ask([5], image_file(0, size), [7]).finish


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_draft_model_changes_no_reply_about_an_image(new_viewer, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(speculator._Round, "should_go_on", lambda self, *_, **__: self.length < 2)
    monkeypatch.setattr(WidthCosts, "of", lambda *_: 1)
    draft = LlamaModel(write_seeing_model(tmp_path / "draft.gguf", "llama"))
    viewer = new_viewer(kind, open_draft=lambda main: DraftContext(draft, main, is_heads=False))
    chat = [prompt(0, 5), DOG, turn(1)]
    outcome = viewer.ask(*chat)
    assert outcome.finish.counts.drafted
    viewer.expect(outcome, *chat)
