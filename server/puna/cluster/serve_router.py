"""Serve's request-routing hook. It runs in the front, on a thread of Serve's.

It tells the front which replicas there are, and takes each request to the one that the front
chose. The choice is not made here, as the front must also reach each replica for /slots.
"""

import time

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from puna.cluster.routing import announce

_WAIT_SECONDS = 2


class ChosenReplicaRouter(RequestRouter):  # type: ignore[misc]
    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        announce(self.app_name, {replica.replica_id.unique_id for replica in replicas})

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        """Prefer the chosen replica, but after a wait let another answer that it is absent.

        Serve would otherwise try a dead replica for ever, and keep the next requests waiting.
        """
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.args[0]
        chosen = [each for each in candidate_replicas if each.replica_id.unique_id == wanted]
        is_late = time.time() - pending_request.created_at > _WAIT_SECONDS
        return [chosen, candidate_replicas if is_late or not chosen else []]
