"""One loaded model as a Serve application. Ray's errors are translated here."""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from puna.cluster.messages import AnswerBatch, LostError, ReplicaReport, ReplicaSpec
from puna.cluster.nodes import Cluster, error_summary, start_serve
from puna.cluster.replica import Replica
from puna.cluster.resources import Resources
from puna.cluster.routing import WATCHERS
from puna.cluster.serve_router import ChosenReplicaRouter
from puna.config import Settings
from puna.errors import PunaError
from puna.pool.loaded_models import LoadRequest

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 15
_DRAINING_SECONDS = 600  # A replica that is no longer needed has this long to finish its replies.
_RAY_ERRORS = (RayError, RayServeException, TimeoutError)


class Deployment:
    def __init__(
        self, cluster: Cluster, settings: Settings, load_request: LoadRequest, need: Resources
    ) -> None:
        self.need = need
        self._cluster = cluster
        self._settings = settings
        model = re.sub(r"[^\w.-]+", "-", load_request.name)[-48:]
        self._name = f"{cluster.name}-{model}-{uuid.uuid4().hex[:4]}"
        self._spec = ReplicaSpec(
            self._name,
            cluster.name,
            cluster.own_node,
            load_request,
            settings.replica_cpus,
            has_gpus=bool(need.gpus),
            hang_timeout=settings.hang_timeout,
        )
        self._handle: Any = None

    async def start(self, on_replicas: Callable[[set[str]], None]) -> None:
        """`on_replicas` gets the ids of all loaded replicas, whenever they change."""
        loop = asyncio.get_running_loop()
        WATCHERS[self._name] = lambda listed: loop.call_soon_threadsafe(on_replicas, listed)
        try:
            self._handle = await asyncio.to_thread(self._deploy)
        except (*_RAY_ERRORS, RuntimeError, ValueError) as error:
            raise PunaError(f"Ray Serve did not deploy it: {error_summary(error)}") from None

    async def ask(self, replica: str, request: object) -> AsyncGenerator[AnswerBatch]:
        """Closing the generator early cancels the request. It may raise LostError."""
        response, is_over = self._handle.remote(replica, request), False
        try:
            while not is_over:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    batch: AnswerBatch = await anext(response)
                is_over = batch.is_last
                yield batch
        except TimeoutError:
            raise LostError(f"it was silent for {_SILENCE_SECONDS} s") from None
        except _RAY_ERRORS as error:
            raise LostError(error_summary(error)) from None
        finally:
            if not is_over:
                with suppress(*_RAY_ERRORS):
                    response.cancel()

    async def take_reports(self) -> list[ReplicaReport]:
        """Return what the replicas have reported since the last call."""
        with suppress(*_RAY_ERRORS):
            taking = self._cluster.front_actor.take_reports.remote(self._name)
            reports: list[ReplicaReport] = await asyncio.wait_for(taking, _SILENCE_SECONDS)
            return reports
        return []

    async def failure(self) -> str:
        """Why Serve has given up starting replicas, if it has."""
        with suppress(*_RAY_ERRORS):
            status = await asyncio.wait_for(asyncio.to_thread(serve.status), _SILENCE_SECONDS)
            if not (own := status.applications.get(self._name)):
                return "its application was removed from Ray Serve"
            for deployment in own.deployments.values():
                if deployment.status == "DEPLOY_FAILED":
                    return error_summary(deployment.message)
        return ""

    async def remove(self) -> None:
        """Return once its replicas have saved their prompts and freed their nodes."""
        WATCHERS.pop(self._name, None)
        try:
            if self._handle:
                await self._handle.shutdown_async()
            await asyncio.to_thread(serve.delete, self._name)
        except _RAY_ERRORS as error:
            log.warning("%s may still be in Ray Serve: %s", self._name, error_summary(error))

    def _deploy(self) -> Any:
        settings, need = self._settings, self.need
        deployment = serve.deployment(
            Replica,
            ray_actor_options={"num_cpus": need.cpus, "num_gpus": need.gpus, "memory": need.memory},
            # Without a share of its own, a replica computes on all of its node's cores.
            **({} if settings.replica_cpus or need.gpus else {"max_replicas_per_node": 1}),
            max_ongoing_requests=2**20,  # The pool has the limit, and each engine has a queue.
            autoscaling_config={
                "min_replicas": settings.min_replicas,
                "max_replicas": settings.most_replicas,
                "target_ongoing_requests": settings.slots,
                "look_back_period_s": 12,
                "upscale_delay_s": 2,
                "downscale_delay_s": settings.scale_down_delay,
            },
            request_router_config={"request_router_class": ChosenReplicaRouter},
            health_check_period_s=1,
            health_check_timeout_s=_SILENCE_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=_DRAINING_SECONDS,
            max_constructor_retry_count=3,
            logging_config={"enable_access_log": False},
        )
        start_serve()
        target = serve.RunTarget(deployment.bind(self._spec), self._name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        return handle.options(stream=True)
