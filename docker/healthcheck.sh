#!/bin/sh
# Asks /health at OLLAMA_HOST. Python would take a core from the replies each time that it started.
set -eu

address=$(printf %s "${OLLAMA_HOST:-}" | tr -d "\"'[:space:]")
case $address in
http://*) usual=80 ;;
https://*) usual=443 ;;
*) usual=11434 ;;
esac
port=$usual
address=${address#*://}
address=${address%%/*}
case $address in
\[*\]) host=$address ;;
\[*) host=${address%:*} port=${address##*:} ;;
*:*:*) host="[$address]" ;;
*:*) host=${address%:*} port=${address##*:} ;;
*) host=$address ;;
esac
# The server takes the default for a port that it cannot read.
case $port in
"" | *[!0-9]*) port=$usual ;;
esac
[ "$port" -le 65535 ] 2>/dev/null || port=$usual
case $host in
"" | 0.0.0.0 | "[::]") host=127.0.0.1 ;;
esac
exec curl --fail --silent --show-error --noproxy '*' "http://$host:$port/health"
