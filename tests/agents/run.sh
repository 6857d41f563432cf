#!/bin/sh
# Installs the agents under .venv/agents, then runs them on Puna, cut off from the network.
#   tests/agents/run.sh PYTHON [ARGUMENTS OF PYTEST]
set -eu
python=$1
shift
here=$(dirname "$0")
installs=$here/../../.venv/agents
uv=$installs/uv/bin/uv

[ -x "$uv" ] || "$python" -m pip install --quiet --target "$installs/uv" uv
# aider runs on fewer versions of Python than Puna does.
"$uv" venv --quiet --allow-existing --no-project --python '>=3.10,<3.13' "$installs/aider"
"$uv" pip install --quiet --python "$installs/aider" aider-chat==0.86.2
if ! cmp -s "$here/package.json" "$installs/package.json" || ! npm ls --prefix "$installs" >/dev/null; then
    cp "$here/package.json" "$installs"
    npm install --prefix "$installs" --loglevel error --no-audit --no-fund --no-package-lock >/dev/null
fi

exec "$here/../../scripts/loopback-only" "$python" -m pytest "$here" "$@"
