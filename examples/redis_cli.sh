#!/bin/sh
# Sends a request with redis-cli, and prints each of its events as a line of JSON.
#
#   examples/redis_cli.sh 'The capital of France is'
set -eu

namespace=${SPECFLEET_NAMESPACE:-specfleet}
redis() { redis-cli -e -u "${SPECFLEET_REDIS_URL:-redis://localhost:6379}" "$@"; }

fleet=$(redis GET "$namespace:fleet")
[ -n "$fleet" ] || { echo "error: no fleet is running" >&2; exit 1; }

# A request without an id goes by its entry's.
id=$(redis XADD "$namespace:requests" '*' prompt "${1:-The capital of France is}" max_tokens 16)
trap 'redis XADD "$namespace:cancel" "*" id "$id" >/dev/null; exit 130' INT

# Events have the ids 1-0, 2-0 and so on, so counting is enough to keep our place.
n=0
while :; do
  event=$(redis -2 --json XREAD COUNT 1 BLOCK 0 STREAMS "$namespace:results:$id" "$n-0")
  printf '%s\n' "$event"
  case $event in
    *'"type","done"'*) exit 0 ;;
    *'"type","error"'*) exit 1 ;;
  esac
  n=$((n + 1))
done
