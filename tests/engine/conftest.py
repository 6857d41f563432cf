from dataclasses import dataclass, field, replace
from functools import cache

import pytest

from puna.engine.engine import Engine
from puna.engine.sequence import Sequence
from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.messages.generate import Delta, Finish, Generation, Sampling
from puna.messages.worker import CacheSetup, Weights
from puna.worker.preprocess import Grammars
from puna.worker.startup import open_snapshots
from tests.support.random_gguf import write_random_model
from tests.support.scripted_gguf import EOS

grammars_of = cache(Grammars)


@dataclass
class Outcome:
    text: str = ""
    logprobs: list = field(default_factory=list)
    finish: Finish | None = None
    error: Exception | None = None

    @property
    def tokens(self):
        return self.finish.tokens

    @property
    def scores(self):
        return [entry.logprob for entry in self.logprobs]


class Bench:
    """A real engine in this process."""

    def __init__(
        self,
        model,
        home,
        *,
        cells=2048,
        ceiling=0,
        slots=8,
        threads=1,
        flash_attention=None,
        cache_type="f16",
        ram=0,
        disk=0,
        identity="weights",
        kept_states=0,
        open_draft=lambda _: None,
    ):
        self.context = Context(
            model,
            cells=cells,
            slots=slots,
            batch_size=512,
            threads=threads,
            flash_attention=flash_attention,
            cache_type=cache_type,
            kept_states=kept_states,
        )
        self.snapshots = open_snapshots(
            self.context, Weights(home, identity), CacheSetup(home, ram, disk)
        )
        self.engine = Engine(
            self.context,
            self.snapshots,
            model_name="tiny",
            emit=self._record,
            grant=lambda demand: min(demand.wanted, ceiling),
            open_draft=lambda: open_draft(self.context),
        )
        self.outcomes = []
        self.steps = 0
        self.is_open = True

    def submit(self, prompt, length=12, *, request=None, placed_tiles=(), **sampling):
        sampling = Sampling(**sampling)
        endless = replace(sampling, logit_bias=((EOS, -1e9), *sampling.logit_bias))
        request = {"top_logprobs": 20, **(request or {})}
        generation = Generation(list(prompt), length, endless, **request)
        vocabulary = self.context.model.vocabulary
        matcher = generation.grammar and grammars_of(vocabulary).matcher(generation.grammar)
        reply = Sequence(len(self.outcomes), generation, vocabulary, matcher)
        self.outcomes.append(Outcome())
        self.engine.submit(reply, placed_tiles)
        return self.outcomes[-1]

    def close(self):
        """As a kill would, but for writes that have begun."""
        if self.is_open:
            self.is_open = False
            self.engine.speculator.close()
            self.context.close()
            if self.snapshots.disk:
                self.snapshots.disk.close()

    def drain(self):
        while self.engine.scheduler.has_work:
            self.engine.step()
            self.steps += 1

    def run(self, prompt, length=12, **sampling):
        outcome = self.submit(prompt, length, **sampling)
        self.drain()
        return outcome

    def _record(self, events):
        for request_id, event in events:
            outcome = self.outcomes[request_id]
            if isinstance(event, Delta):
                outcome.text += event.text
                outcome.logprobs += event.logprobs
            elif isinstance(event, Finish):
                outcome.finish = event
            else:
                outcome.error = event


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    start_backend()

    @cache
    def load(architecture, poisoned):
        path = tmp_path_factory.mktemp("model") / "model.gguf"
        return LlamaModel(write_random_model(path, architecture, poisoned=poisoned))

    return load


@pytest.fixture
def new_engine(random_model, tmp_path):
    benches = []

    def new(architecture="llama", *, poisoned=False, home=tmp_path, **setup):
        benches.append(Bench(random_model(architecture, poisoned), home, **setup))
        return benches[-1]

    yield new
    for bench in benches:
        bench.close()


@pytest.fixture
def assert_as_alone(new_engine):
    def check(outcome, tokens, architecture="llama", poisoned=False, **sampling):
        assert outcome.error is None
        cold = new_engine(architecture, poisoned=poisoned)
        alone = cold.run(tokens, outcome.finish.counts.generated, **sampling)
        cold.close()
        assert outcome.tokens == alone.tokens
        assert outcome.scores == pytest.approx(alone.scores, abs=0.01)

    return check
