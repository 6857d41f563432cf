import re

from tests.e2e.harness import has_ended

PATIENCE = 180  # seconds


def nodes_of(server):
    models = server.get("/health")["models"]
    return sorted(replica["node"] for model in models for replica in model.get("replicas", []))


def metric(server, name):
    """Of the first model."""
    return float(re.search(rf"(?m)^{name}{{.*}} (\S+)", server.http.get("/metrics").text)[1])


def all_workers(cluster):
    return [worker for node in "ab" for worker in workers_on(cluster, node)]


def workers_on(cluster, node):
    alive = [each for each in cluster.processes_of(node) if not has_ended(each)]
    return [each for each in alive if "puna.worker.model_main" in each.cmdline()]
