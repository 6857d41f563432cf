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
from puna.messages.base import Call
from puna.messages.generate import CompileGrammar, Generation
from puna.pool.loaded_models import LoadedModel, LoadedModels
from puna.pool.loader import Loader
from puna.pool.memory import cache_setup
from puna.pool.processes import Processes
from puna.store.blobs import Blobs
from puna.util import machine

_BATCHES_PER_SECOND = 200  # One front can keep up with this many from all of a model's replicas.


class Replica:
    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]  # Serve awaits it.
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("puna").setLevel(logging.INFO)
        self._spec = spec
        self._id: str = serve.get_replica_context().replica_id.unique_id
        own = ray.get_runtime_context().get_node_id()
        self._node = next(node for node in list_nodes() if node.id == own)
        self._paths: dict[Path, Path] = {}  # It maps the front's paths to this node's.
        self._numbers = itertools.count()
        self._open_requests = 0
        self._is_loading = True
        try:
            self._front = ray.get_actor(spec.front_actor, namespace=NAMESPACE)
        except ValueError:
            self._leave()
            raise
        self._watching = asyncio.create_task(self._watch_front())
        try:
            self._loaded_model = await self._load()
        except Exception as error:
            cause = as_puna_error(error)
            named = type(cause)(f"on the node {self._node.name}: {cause}")
            await self._front.report.remote(spec.application, named)
            raise
        finally:
            self._is_loading = False
        self._worker = self._loaded_model.worker
        self._worker.child.label += f" on {self._node.name}"
        self._worker.on_token_counts = partial(self._front.report.remote, spec.application)

    async def __call__(self, replica: str, request: Call[object]) -> AsyncGenerator[AnswerBatch]:
        """Serve cancels this when the front does, which cancels the request in the worker."""
        if replica != self._id or not self._worker.child.is_alive:
            death = self._worker.child.death if replica == self._id else "Ray cannot reach it"
            yield self._batch([AbsentError(death or "its worker has died")], True)
        elif isinstance(request, Describe):
            yield self._batch([self._info()], True)
        else:
            preparing = asyncio.create_task(self._prepare(request))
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
        spec, node = self._spec, self._node
        settings = load_settings().model_copy(update={"hang_timeout": spec.hang_timeout})
        if node.total.gpus and not spec.has_gpus:  # Ray has promised the GPUs to others.
            settings = settings.model_copy(update={"llm_library": "cpu"})
        self._copies = FileCopies(settings.home, Blobs(settings.models / "blobs"))
        load_request = spec.load_request
        threads = min(spec.threads or max(1, int(node.total.cpus)), machine.usable_cores())
        engine = replace(load_request.engine, threads=threads, cache=cache_setup(settings))
        loader = Loader(settings, LoadedModels(), LoadedModels(), Processes(settings))
        weights, warnings = replace(load_request.weights, draft=None), []
        weights = await asyncio.to_thread(with_paths, weights, self._fetch)
        try:
            if engine.speculates:
                draft = await asyncio.to_thread(with_paths, load_request.weights.draft, self._fetch)
                weights = replace(weights, draft=draft)
        except PunaError as error:
            warnings.append(f"This model runs without its draft on {node.name}: {error}")
        # The lease is never released: the front handles keep_alive.
        lease = await loader.load_model(replace(load_request, weights=weights, engine=engine))
        lease.loaded_model.warnings += warnings
        return lease.loaded_model

    async def _prepare(self, request: Call[object]) -> Call[object]:
        try:
            request = with_paths(request, self._existing_copy)
        except KeyError:  # An adapter is fetched by the first request that uses it.
            request = await asyncio.to_thread(with_paths, request, self._fetch)
        if isinstance(request, Generation) and request.grammar:
            # The front may have had another replica compile it.
            await self._worker.call(CompileGrammar(request.grammar))
        return request

    async def _next_batch(self, inbox: Inbox[object]) -> AnswerBatch:
        answers: list[object] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                answers = await inbox.take_all()
        return self._batch(answers, bool(answers) and inbox.is_complete)

    def _gathering_seconds(self) -> float:
        """Pace the batches: Serve has no backpressure, and each costs far more than its tokens."""
        streams = min(self._open_requests, self._spec.load_request.engine.slots)
        replicas: int = serve.get_replica_context().world_size
        return streams * replicas / _BATCHES_PER_SECOND

    def _batch(self, answers: list[object], is_last: bool) -> AnswerBatch:
        return AnswerBatch(answers, is_last, self._worker.footprint, next(self._numbers))

    def _info(self) -> ReplicaInfo:
        loaded = self._loaded_model
        return ReplicaInfo(
            self._node.name,
            self._worker.loaded,
            loaded.warnings,
            loaded.max_affordable_context,
            loaded.placement,
        )

    def _existing_copy(self, path: Path) -> Path:
        """Raise KeyError if there is no copy, as after a model was deleted and created again."""
        if not self._paths[path].exists():
            del self._paths[path]
        return self._paths[path]

    def _fetch(self, path: Path) -> Path:
        """Return this node's path for a file of the front's. This blocks while it is copied."""
        if self._node.id == self._spec.front_node:
            self._paths[path] = path
        elif path not in self._paths:
            try:
                parts = ray.get(self._front.describe.remote(path))
                self._paths[path] = self._copies.get(parts, partial(read_part, self._front))
            except (RayError, OSError) as error:
                raise PunaError(f"{path} could not be copied: {error_summary(error)}") from None
        return self._paths[path]

    async def _watch_front(self) -> None:
        """Leave when the front is gone, as Serve would keep a killed front's models for ever."""
        while True:
            try:
                if self._is_loading:
                    await self._front.report.remote(self._spec.application, None)
                else:
                    await self._front.ping.remote()
            except ActorDiedError:
                await asyncio.to_thread(self._leave)
                return
            except RayError:
                pass  # The front may be out of reach only for a moment.
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _leave(self) -> None:
        serve.delete(self._spec.application, _blocking=False)
