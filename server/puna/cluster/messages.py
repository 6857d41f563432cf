"""What passes between the front and a replica, around the worker's own messages."""

from dataclasses import dataclass
from typing import Any

from puna.errors import PunaError, WorkerDiedError
from puna.messages.generate import TokenCounts
from puna.messages.sizes import Footprint, Split
from puna.messages.worker import Loaded
from puna.pool.estimate import PlacementOptions
from puna.pool.loaded_models import LoadRequest

# A replica with nothing to say says so this often, which tells a long prompt from a lost node.
HEARTBEAT_SECONDS = 2

# What a replica tells the front outside any answer: why its load failed, None while that goes on,
# or what a cancelled request cost.
ReplicaReport = PunaError | TokenCounts | None


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """What each replica of a deployment is to load. Its paths are the front's."""

    application: str
    source: str  # the name of the front's `Source`
    front_node: str
    load_request: LoadRequest
    threads: int | None  # None for all of the node's
    has_gpus: bool
    hang_timeout: float


@dataclass(frozen=True, slots=True)
class Describe:
    """Answered with a `ReplicaInfo`, by the replica itself."""


@dataclass(frozen=True, slots=True)
class ReplicaInfo:
    node: str
    loaded: Loaded
    warnings: list[str]
    max_affordable_context: int
    placement: PlacementOptions | None
    layers: int
    split: Split


@dataclass(frozen=True, slots=True)
class AnswerBatch:
    """The answers to one request that were ready together. A fault is one, as on one machine."""

    answers: list[Any]
    is_last: bool
    footprint: Footprint
    number: int  # among its replica's, as one request's batches may overtake another's


class AbsentError(WorkerDiedError):
    """The replica has left, or has lost its worker, and so never began the request."""


class LostError(WorkerDiedError):
    """The replica or its node went away, which no request is to blame for."""
