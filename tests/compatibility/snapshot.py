"""A namespace's keys as JSON, which any version of Redis can be filled from.

It needs a client that gives bytes. Those that are no UTF-8 become lone surrogates.
"""

_DAY_MS = 86_400_000
# Keys that expire sooner are heartbeats and inboxes, which end with their processes.
_LASTING_S = 3600


def take(redis, namespace):
    keys = {}
    for key in sorted(redis.scan_iter(f"{namespace}:*")):
        if (ttl_s := redis.ttl(key)) == -1 or ttl_s > _LASTING_S:
            kind = redis.type(key).decode()
            name = key.decode().removeprefix(f"{namespace}:")
            keys[name] = {"ttl_s": ttl_s, kind: as_text(_READERS[kind](redis, key))}
    return keys


def restore(redis, namespace, keys):
    """As a day later, when every lease has run out. Results keep the time that they had left."""
    for name, stored in keys.items():
        key = f"{namespace}:{name}"
        (kind,) = stored.keys() - {"ttl_s"}
        _WRITERS[kind](redis, key, as_bytes(stored[kind]))
        if stored["ttl_s"] > 0:
            redis.expire(key, stored["ttl_s"])


def events_in(keys, request_id):
    stored = keys.get(f"results:{request_id}")
    return list(stored["stream"]["entries"].values()) if stored else []


def _read_stream(redis, key):
    groups = {}
    for group in redis.xinfo_groups(key):
        pending = redis.xpending_range(key, group["name"], "-", "+", 1000)
        groups[group["name"]] = {
            "last_delivered_id": group["last-delivered-id"],
            "pending": {
                row["message_id"]: {"owner": row["consumer"], "deliveries": row["times_delivered"]}
                for row in pending
            },
        }
    last_id = redis.xinfo_stream(key)["last-generated-id"]
    return {"last_id": last_id, "groups": groups, "entries": dict(redis.xrange(key))}


def _write_stream(redis, key, stream):
    for entry_id, fields in stream[b"entries"].items():
        redis.xadd(key, fields, id=entry_id)
    if stream[b"last_id"] not in (*stream[b"entries"], b"0-0"):  # its last entry was deleted
        redis.xdel(key, redis.xadd(key, {"deleted": 1}, id=stream[b"last_id"]))
    for name, group in stream[b"groups"].items():
        redis.xgroup_create(key, name, group[b"last_delivered_id"], mkstream=True)
        for entry_id, lease in group[b"pending"].items():
            options = {"idle": _DAY_MS, "retrycount": lease[b"deliveries"], "force": True}
            assert redis.xclaim(key, name, lease[b"owner"], 0, [entry_id], **options)


_READERS = {
    "stream": _read_stream,
    "hash": lambda redis, key: redis.hgetall(key),
    "string": lambda redis, key: redis.get(key),
}
_WRITERS = {
    "stream": _write_stream,
    "hash": lambda redis, key, fields: redis.hset(key, mapping=fields),
    "string": lambda redis, key, value: redis.set(key, value),
}


def as_text(value):
    if isinstance(value, dict):
        return {as_text(name): as_text(item) for name, item in value.items()}
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def as_bytes(value):
    if isinstance(value, dict):
        return {as_bytes(name): as_bytes(item) for name, item in value.items()}
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
