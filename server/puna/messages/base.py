"""The base classes that say what a message is for, and how it is answered."""

from typing import ClassVar, Generic, TypeVar

AnswerT_co = TypeVar("AnswerT_co", covariant=True)


class Call(Generic[AnswerT_co]):
    """A request to a child process. Its parameter is the type of its answer, or of each answer."""

    __slots__ = ()


class Inference(Call[AnswerT_co]):
    """A call that keeps the model busy, so it counts as load for /health and between replicas."""

    __slots__ = ()


class RunnerSetup:
    """Says which kind of job a model is loaded for. `worker.main.RUNNERS` maps it to runners."""

    __slots__ = ()
    has_slots: ClassVar[bool] = False  # Without slots, no request has to queue for one.
