import re

import psutil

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
    return list(filter(_is_worker, cluster.processes_of(node)))


def _is_worker(process):
    try:
        return "puna.worker.main" in process.cmdline()
    except psutil.NoSuchProcess:  # or a zombie
        return False
