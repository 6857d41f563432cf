"""Which servers run which workloads on each model, and the ratios that Puna must reach."""

from dataclasses import dataclass

from bench import contestants, real_size
from bench.contestants import Contestant
from bench.workloads import EMBED, SMALL_WORKLOADS, Workload


@dataclass(frozen=True, slots=True)
class Stage:
    """Servers that are up together on one model."""

    model: str
    line_up: tuple[Contestant, ...]
    workloads: tuple[Workload, ...]
    shows_footprint: bool = False  # Its load times and memory are reported.


def _real_size(model: str, single: float, prefill: float, crowd: float) -> Stage:
    workloads = (
        Workload("single", single, real_size.single, turns=3),
        Workload("prefill", prefill, real_size.prefill),
        Workload("crowd", crowd, real_size.crowd),
    )
    line_up = contestants.TRAINED_LINE_UP if model == "1.7B" else contestants.SHAPED_LINE_UP
    return Stage(model, line_up, workloads, shows_footprint=True)


_DRAFT = Workload("draft", 1.5, real_size.draft, turns=2)
_DEEP = Workload("deep", 1, real_size.deep, is_long=True, turns=3)

STAGES = (
    _real_size("1.7B", single=1, prefill=2, crowd=1.3),
    Stage("1.7B", contestants.DRAFT_LINE_UP, (_DRAFT,)),
    _real_size("dense", single=1.05, prefill=2, crowd=1.5),
    Stage("dense", contestants.DEEP_LINE_UP, (_DEEP,)),
    _real_size("hybrid", single=1.05, prefill=1.7, crowd=1.5),
    Stage("hybrid", contestants.REPEAT_LINE_UP, (Workload("repeat", 1.5, real_size.repeat),)),
    _real_size("moe", single=1, prefill=1.2, crowd=1),
    Stage("small", contestants.SMALL_LINE_UP, SMALL_WORKLOADS, shows_footprint=True),
    Stage("embedder", contestants.EMBED_LINE_UP, (EMBED,)),
)
