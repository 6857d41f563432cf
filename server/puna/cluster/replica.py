"""What Serve runs on a node: an ordinary worker, loaded as the pool of one machine would."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError

from puna.cluster.file_copies import FileCopies, with_paths
from puna.cluster.front_actor import NAMESPACE, read_part
from puna.cluster.messages import (
    HEARTBEAT_SECONDS,
    AbsentError,
    AnswerBatch,
    Describe,
    ReplicaInfo,
    ReplicaSpec,
)
from puna.cluster.nodes import error_summary, list_nodes
from puna.config import load_settings
from puna.errors import PunaError
from puna.ipc.channel import as_puna_error
from puna.ipc.link import Inbox
from puna.messages.generate import Generation
from puna.pool.loaded_models import LoadedModel, LoadedModels
from puna.pool.loader import Loader
from puna.pool.memory import cache_setup
from puna.pool.processes import Processes
from puna.store.blobs import Blobs
from puna.util import machine

_BATCHES_PER_SECOND = 200  # from all of a model's replicas, which one front can keep up with


class Replica:
    async def __init__(self, order: ReplicaSpec) -> None:  # type: ignore[misc]  # Serve awaits it
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("puna").setLevel(logging.INFO)
        self._order = order
        self._id: str = serve.get_replica_context().replica_id.unique_id
        own = ray.get_runtime_context().get_node_id()
        self._node = next(node for node in list_nodes() if node.id == own)
        self._paths: dict[Path, Path] = {}  # from the front's to this node's
        self._numbers = itertools.count()
        self._open_requests = 0
        self._is_loading = True
        try:
            self._source = ray.get_actor(order.source, namespace=NAMESPACE)
        except ValueError:
            self._leave()
            raise
        self._attending = asyncio.create_task(self._attend_front())
        try:
            self._resident = await self._load()
        except Exception as error:
            fault = as_puna_error(error)
            named = type(fault)(f"on the node {self._node.name}: {fault}")
            await self._source.report.remote(order.application, named)
            raise
        finally:
            self._is_loading = False
        self._worker = self._resident.worker
        self._worker.child.label += f" on {self._node.name}"
        self._worker.on_token_counts = partial(self._source.report.remote, order.application)

    async def __call__(self, replica: str, request: object) -> AsyncGenerator[AnswerBatch]:
        """Serve cancels this when the front does, which cancels the request in the worker."""
        if replica != self._id or not self._worker.child.is_alive:
            death = self._worker.child.death if replica == self._id else "Ray cannot reach it"
            yield self._batch([AbsentError(death or "its worker has died")], True)
        elif isinstance(request, Describe):
            yield self._batch([self._description()], True)
        else:
            preparing = asyncio.create_task(self._prepared(request))
            self._open_requests += 1
            try:
                while not (await asyncio.wait([preparing], timeout=HEARTBEAT_SECONDS))[0]:
                    yield self._batch([], False)
                with self._worker.child.open(preparing.result()) as inbox:
                    while not (batch := await self._next_batch(inbox)).is_last:
                        yield batch
                        await asyncio.sleep(self._gathering_seconds())
            except PunaError as error:
                batch = self._batch([error], True)
            finally:
                self._open_requests -= 1
                preparing.cancel()
            yield batch

    async def check_health(self) -> None:
        if not self._worker.child.is_alive:
            raise PunaError(self._worker.child.death)

    async def __del__(self) -> None:
        """Serve awaits this once the last request has ended, and the worker saves its prompts."""
        if worker := getattr(self, "_worker", None):
            worker.stop("its replica was removed")
            await worker.child.life

    async def _load(self) -> LoadedModel:
        order, node = self._order, self._node
        settings = load_settings().model_copy(update={"hang_timeout": order.hang_timeout})
        if node.total.gpus and not order.has_gpus:  # Ray has promised them to others
            settings = settings.model_copy(update={"llm_library": "cpu"})
        self._copies = FileCopies(settings.home, Blobs(settings.models / "blobs"))
        load_request = order.load_request
        assert load_request.engine
        threads = min(order.threads or max(1, int(node.total.cpus)), machine.usable_cores())
        engine = replace(load_request.engine, threads=threads, cache=cache_setup(settings))
        loader = Loader(settings, LoadedModels(), LoadedModels(), Processes(settings))
        weights = await asyncio.to_thread(with_paths, load_request.weights, self._fetched)
        # The lease is never released: keep_alive is the front's affair.
        return (
            await loader.load_model(replace(load_request, weights=weights, engine=engine))
        ).loaded_model

    async def _prepared(self, request: object) -> object:
        try:
            request = with_paths(request, self._at_hand)
        except KeyError:  # such as an adapter, which comes with the requests that use it
            request = await asyncio.to_thread(with_paths, request, self._fetched)
        if isinstance(request, Generation) and request.grammar:
            await self._worker.child.call(request.grammar)  # another replica may have compiled it
        return request

    async def _next_batch(self, inbox: Inbox) -> AnswerBatch:
        answers = []
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                answers = await inbox.take_all()
        return self._batch(answers, bool(answers) and inbox.is_complete)

    def _gathering_seconds(self) -> float:
        """Serve never slows a stream's sender, and a batch costs far more than a token in it."""
        assert self._order.load_request.engine
        streams = min(self._open_requests, self._order.load_request.engine.slots)
        replicas: int = serve.get_replica_context().world_size
        return streams * replicas / _BATCHES_PER_SECOND

    def _batch(self, answers: list[object], is_last: bool) -> AnswerBatch:
        return AnswerBatch(answers, is_last, self._worker.footprint, next(self._numbers))

    def _description(self) -> ReplicaInfo:
        loaded_model, setup = self._resident, self._worker.load.engine
        assert setup
        return ReplicaInfo(
            self._node.name,
            self._worker.loaded,
            loaded_model.warnings,
            loaded_model.max_affordable_context,
            loaded_model.placement,
            loaded_model.layers,
            setup.split,
        )

    def _at_hand(self, path: Path) -> Path:
        """Raises KeyError if it is not. A copy goes with its model, which may be created again."""
        if not self._paths[path].exists():
            del self._paths[path]
        return self._paths[path]

    def _fetched(self, path: Path) -> Path:
        """Blocks."""
        if self._node.id == self._order.front_node:
            self._paths[path] = path
        elif path not in self._paths:
            try:
                parts = ray.get(self._source.describe.remote(path))
                self._paths[path] = self._copies.get(parts, partial(read_part, self._source))
            except (RayError, OSError) as error:
                raise PunaError(f"{path} could not be copied: {error_summary(error)}") from None
        return self._paths[path]

    async def _attend_front(self) -> None:
        """Serve would keep a killed front's models for ever."""
        while True:
            try:
                if self._is_loading:
                    await self._source.report.remote(self._order.application, None)
                else:
                    await self._source.ping.remote()
            except ActorDiedError:
                await asyncio.to_thread(self._leave)
                return
            except RayError:
                pass  # out of reach, which may pass
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _leave(self) -> None:
        serve.delete(self._order.application, _blocking=False)
