from dataclasses import dataclass, field, replace
from functools import cache

import pytest

from puna.engine.loop import Engine
from puna.engine.reply import Reply
from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import Model
from puna.types import Delta, Finish, Generation, Sampling
from tests.random_gguf import write_random_model
from tests.scripted_gguf import EOS


@dataclass
class Outcome:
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

    def __init__(self, model, *, cells=2048, ceiling=0, slots=8, flash_attention=None):
        self.context = Context(
            model,
            cells=cells,
            slots=slots,
            batch_size=512,
            threads=1,
            flash_attention=flash_attention,
        )
        self.engine = Engine(
            self.context, emit=self._record, grant=lambda d: min(d.wanted, ceiling)
        )
        self.outcomes = []
        self.steps = 0

    def submit(self, prompt, length=12, **sampling):
        sampling = Sampling(**sampling)
        endless = replace(sampling, logit_bias=((EOS, -1e9), *sampling.logit_bias))
        request = Generation(list(prompt), length, endless, top_logprobs=20)
        self.engine.submit(Reply(len(self.outcomes), request, self.context.model.vocabulary))
        self.outcomes.append(Outcome())
        return self.outcomes[-1]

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
        return Model(write_random_model(path, architecture, poisoned=poisoned))

    return load


@pytest.fixture
def new_engine(random_model):
    benches = []

    def new(architecture="llama", *, poisoned=False, **setup):
        benches.append(Bench(random_model(architecture, poisoned), **setup))
        return benches[-1]

    yield new
    for bench in benches:
        bench.context.close()
