import os

from hypothesis import HealthCheck, settings

# Each of these has a `make` target of its own.
collect_ignore = ["agents", "frontends", "gpu", "wheel"]

# Tests share the cores, and a compute thread that spins for its partner would hold up all others.
os.environ.setdefault("GOMP_SPINCOUNT", "300")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
