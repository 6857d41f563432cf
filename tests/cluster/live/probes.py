from tests.e2e.harness import has_ended

PATIENCE = 180  # seconds


def nodes_of(server):
    models = server.get("/health")["models"]
    return sorted(replica["node"] for model in models for replica in model.get("replicas", []))


def workers_on(cluster, node):
    alive = [each for each in cluster.processes_of(node) if not has_ended(each)]
    return [each for each in alive if "puna.worker.model_main" in each.cmdline()]
