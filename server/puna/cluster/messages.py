"""What passes between the front and a replica, around the worker's own messages."""

from dataclasses import dataclass
from typing import Any

from puna.errors import PunaError, WorkerDiedError
from puna.messages.base import Call
from puna.messages.generate import TokenCounts
from puna.messages.sizes import Footprint
from puna.messages.worker import Loaded
from puna.pool.loaded_models import LoadRequest
from puna.pool.planner import PlacementOptions

# A replica with no answer yet sends an empty batch this often, so that it is not taken for lost.
HEARTBEAT_SECONDS = 2

# What a replica tells the front outside any answer: why its load failed, None while that goes on,
# or what a cancelled request cost.
ReplicaReport = PunaError | TokenCounts | None


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """What each replica of a deployment is to load. Its paths are the front's."""

    application: str
    front_actor: str  # This is the name of the `FrontActor`.
    front_node: str
    load_request: LoadRequest
    threads: int | None  # None means all of the node's cores.
    has_gpus: bool
    hang_timeout: float


@dataclass(frozen=True, slots=True)
class ReplicaInfo:
    node: str
    loaded: Loaded
    warnings: list[str]
    max_affordable_context: int
    placement: PlacementOptions | None


class Describe(Call[ReplicaInfo]):
    """The replica answers this itself, and does not pass it to its worker."""


@dataclass(frozen=True, slots=True)
class AnswerBatch:
    """The answers to one request that were ready together. An error is an answer too."""

    answers: list[Any]
    is_last: bool
    footprint: Footprint
    number: int  # It orders a replica's batches, as one request's may overtake another's.


class AbsentError(WorkerDiedError):
    """The replica has left, or has lost its worker, and so never began the request."""


class LostError(WorkerDiedError):
    """The replica or its node went away, which no request is to blame for."""
