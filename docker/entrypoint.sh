#!/bin/sh
# The image's `puna` and `ollama`. As root, it runs the server as the owner of the store.
# A compose file that replaces the entrypoint still comes through here when it says `ollama serve`.
set -eu

PUNA=/opt/puna/bin/puna
PLAIN_USER=1000:1000

# A setting's path, as the server reads it.
path_in() {
    path=$(printf %s "$1" | sed "s/^[\"'[:space:]]*//; s/[\"'[:space:]]*\$//")
    case $path in
    \~ | \~/*) printf %s "$HOME${path#?}" ;;
    *) printf %s "$path" ;;
    esac
}

warn() {
    case ${PUNA_LOG_FORMAT:-} in
    *[Jj][Ss][Oo][Nn]*)
        printf '{"time": "%s", "level": "warning", "logger": "entrypoint", "message": "%s"}\n' \
            "$(date --utc --iso-8601=seconds)" "$1" ;;
    *) echo "$(date '+%F %T') WARNING $1" ;;
    esac >&2
}

nearest_existing() {
    if [ -e "$1" ]; then echo "$1"; else nearest_existing "$(dirname "$1")"; fi
}

# Docker makes a new volume root's. One that Ollama has used is root's too, and has files.
is_new() {
    [ ! -e "$HOME/.ollama/id_ed25519" ] &&
        [ -z "$(find -H "$store" ! -type d -print -quit 2>/dev/null)" ]
}

store_owner() {
    found=$(stat --dereference --format %u:%g "$(nearest_existing "$store")")
    if [ "${found%:*}" = 0 ] && is_new; then echo "$PLAIN_USER"; else echo "$found"; fi
}

# Gives a folder to the owner, unless it is another user's. If that fails, as on a read-only
# volume, the server names the fault when it needs to write there.
claim() {
    mkdir -p "$1" 2>/dev/null || return 0
    [ "$(stat --dereference --format %u "$1")" != 0 ] || chown "$owner" "$1" 2>/dev/null || true
}

# A secret is often root's alone. The owner gets a copy, in memory.
share_key_file() {
    file=$(path_in "${PUNA_API_KEY_FILE:-}")
    if [ -f "$file" ] && [ -r "$file" ] && ! $as_owner test -r "$file"; then
        PUNA_API_KEY_FILE=$(mktemp /dev/shm/puna-key.XXXXXX)
        cat "$file" >"$PUNA_API_KEY_FILE"
        chown "$owner" "$PUNA_API_KEY_FILE"
    fi
}

case ${1:-} in
serve | start) ;;
*) exec "$PUNA" "$@" ;;
esac

# Both are on the models' volume, so that they outlast the container.
export PUNA_HOME="${PUNA_HOME:-$HOME/.ollama/puna}"
home=$(path_in "$PUNA_HOME")
export CUDA_CACHE_PATH="${CUDA_CACHE_PATH:-$home/cuda}"
[ "$(id -u)" = 0 ] || exec "$PUNA" "$@"

store=$(path_in "${OLLAMA_MODELS:-}")
store=${store:-$HOME/.ollama/models}
owner=$(store_owner)
if [ "${owner%:*}" = 0 ]; then
    warn "running as root, which owns the store. Give the volume to another user to change that"
    exec "$PUNA" "$@"
fi

# Groups from group_add are kept, and those of the GPUs' device files added, as they open a GPU.
others=$({ id -G && stat --format %g /dev/dri/render* 2>/dev/null; } | tr ' ' '\n' | sed /^0$/d)
groups=$(echo "${owner#*:}" $others | tr ' ' ,)
as_owner="setpriv --reuid ${owner%:*} --regid ${owner#*:} --groups $groups --no-new-privs"
if $as_owner true 2>/dev/null; then
    for folder in "$HOME/.ollama" "$store" "$store/blobs" "$store/manifests" "$home"; do
        claim "$folder"
    done
    if $as_owner test -x "$(nearest_existing "$store")"; then
        share_key_file
        exec $as_owner "$PUNA" "$@"
    fi
fi
warn "running as root, as this container cannot reach the store as user ${owner%:*}"
exec "$PUNA" "$@"
