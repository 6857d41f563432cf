"""Workers on other machines, through Ray Serve. Only `puna serve --ray` imports this.

In the front, `loader` gives the pool a worker whose link, `replica_set`, leads to a Serve
`deployment`. On each node, a `replica` loads an ordinary worker and passes messages to it.
"""

import os

# Ray reads these as it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Every child process execs at once.
