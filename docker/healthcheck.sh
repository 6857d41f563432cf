#!/bin/sh
# Asks /health at OLLAMA_HOST. Python would take a core from the replies each time that it started.
set -eu

address=$(printf %s "${OLLAMA_HOST:-}" | tr -d "\"' ")
case $address in
http://*) port=80 ;;
https://*) port=443 ;;
*) port=11434 ;;
esac
address=${address#*://}
address=${address%%/*}
case $address in
\[*\]) host=$address ;;
\[*) host=${address%:*} port=${address##*:} ;;
*:*:*) host="[$address]" ;;
*:*) host=${address%:*} port=${address##*:} ;;
*) host=$address ;;
esac
case $host in
"" | 0.0.0.0 | "[::]") host=127.0.0.1 ;;
esac
exec curl --fail --silent --show-error --noproxy '*' "http://$host:$port/health"
