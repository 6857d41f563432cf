#!/bin/sh
# Installs the frontends under .venv/frontends, then tests Puna with them, cut off from the network.
#   tests/frontends/run.sh PYTHON [ARGUMENTS OF PYTEST]
set -eu
python=$1
shift
here=$(dirname "$0")
installs=$here/../../.venv/frontends
uv=$installs/uv/bin/uv

[ -x "$uv" ] || "$python" -m pip install --quiet --target "$installs/uv" uv
"$uv" pip install --quiet --python "$python" --target "$installs/clients" -r "$here/clients.txt"
# Open WebUI runs on fewer versions of Python than Puna does.
"$uv" venv --quiet --allow-existing --no-project --python '>=3.11,<3.13' "$installs/open-webui"
"$uv" pip install --quiet --python "$installs/open-webui" -r "$here/open-webui.txt" \
    --excludes "$here/open-webui-unused.txt"
[ "$(npm ls --prefix "$installs" --parseable ollama@0.6.4)" ] ||
    npm install --prefix "$installs" --silent --no-audit --no-package-lock ollama@0.6.4

exec "$here/../../scripts/loopback-only" "$python" -m pytest "$here" "$@"
