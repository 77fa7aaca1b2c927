"""What a run is asked to do, checked before anything starts."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from specfleet.bench.record import Kind
from specfleet.bench.workload import Body, Workload
from specfleet.console.files import parse_json
from specfleet_common.errors import FatalError, did_you_mean, quote

MAX_CONCURRENCY = 1024
_NAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.+-]{0,39})=(.*)", re.DOTALL)


@dataclass(frozen=True)
class FleetMode:
    """A way to run the fleet: request fields, and the parts that it has."""

    fields: Mapping[str, str] = field(default_factory=dict)
    # No request can turn these off, so such a mode needs a fleet of its own.
    drafter: bool = True
    lookup: bool = True


FLEET_MODES = {
    "auto": FleetMode(),
    "plain": FleetMode({"speculation": "off", "jump_forward": "off"}),
    "no-jump": FleetMode({"jump_forward": "off"}),
    "jump-only": FleetMode({"speculation": "off"}),
    "no-drafter": FleetMode(drafter=False),
    "no-lookup": FleetMode(lookup=False),
}
TRANSFORMERS_MODES = ("transformers", "transformers-assisted", "transformers-lookup")
MODES = (*FLEET_MODES, *TRANSFORMERS_MODES)
TRANSFORMERS_DTYPES = ("float32", "bfloat16", "float16", "auto")
# Request fields that only say how the fleet goes about its work.
FLEET_FIELDS = ("speculation", "jump_forward", "verification", "json_whitespace", "timeout_s")
_TRANSFORMERS_FIELDS = {
    *("prompt", "messages", "prompt_token_ids", "chat_template_kwargs"),
    *("max_tokens", "ignore_eos", "temperature", "seed", "cache_salt", *FLEET_FIELDS),
}


@dataclass(frozen=True)
class PeerSpec:
    """Where a peer is, and what is added to its requests."""

    url: str
    body: Body
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class RunPlan:
    """The contenders of a run, and the requests that each is sent."""

    workload: Workload
    modes: list[str]
    peers: dict[str, PeerSpec]
    concurrencies: list[int]
    num_requests: int
    num_repeats: int
    prefix_tokens: int | None
    num_drafts: int
    transformers_dtype: str
    timeout_s: float

    def __post_init__(self) -> None:
        if not self.names:
            raise FatalError("nothing to measure: give --modes or --peer")
        if not (self.num_requests or self.prefix_tokens):
            raise FatalError("nothing to measure: --requests 0 needs --prefix")
        if self.prefix_tokens and not self.fleet_modes:
            raise FatalError("--prefix measures the fleet, so --modes needs one of its modes")
        if not self.timeout_s > 0:
            raise FatalError("--timeout-s should be more than 0")
        if self.transformers_dtype not in TRANSFORMERS_DTYPES:
            raise FatalError(
                f"--transformers-dtype should be one of {', '.join(TRANSFORMERS_DTYPES)}"
            )
        if self.transformers_modes:
            self._check_transformers()

    @property
    def names(self) -> list[str]:
        return [*self.modes, *self.peers]

    @property
    def fleet_modes(self) -> dict[str, FleetMode]:
        return {name: FLEET_MODES[name] for name in self.modes if name in FLEET_MODES}

    @property
    def transformers_modes(self) -> list[str]:
        return [name for name in self.modes if name in TRANSFORMERS_MODES]

    def kind_of(self, name: str) -> Kind:
        return "peer" if name in self.peers else "fleet" if name in FLEET_MODES else "transformers"

    def _check_transformers(self) -> None:
        if 1 not in self.concurrencies:
            raise FatalError("transformers takes one request at a time: add 1 to --concurrency")
        used = zip(self.workload.bodies[: self.num_requests], self.workload.cases, strict=False)
        for body, case in used:
            unmet = sorted(body.keys() - _TRANSFORMERS_FIELDS)
            if unmet or body["temperature"]:
                raise FatalError(
                    "transformers is timed on plain greedy requests, and "
                    f"{quote(case.label)} sets {unmet[0] if unmet else 'temperature'}"
                )


def read_modes(text: str) -> list[str]:
    modes = _split(text)
    for mode in modes:
        if mode not in MODES:
            hint = did_you_mean(mode, MODES) or f"; choose from {', '.join(MODES)}"
            raise FatalError(f"--modes: unknown mode {quote(mode)}{hint}")
    return modes


def read_concurrencies(text: str) -> list[int]:
    levels = [int(part) if re.fullmatch("[0-9]{1,9}", part) else 0 for part in _split(text)]
    if not levels or not all(1 <= level <= MAX_CONCURRENCY for level in levels):
        raise FatalError(
            f"--concurrency should be numbers from 1 to {MAX_CONCURRENCY}, as in 1,4,16; "
            f"got {quote(text)}"
        )
    return sorted(set(levels))


def read_peers(urls: list[str], bodies: list[str], keys: list[str]) -> dict[str, PeerSpec]:
    named: dict[str, str] = {}
    for text in urls:
        name, url = _named(text, "--peer", "NAME=URL")
        if name in named or name in MODES:
            raise FatalError(f"--peer: the name {name} is taken")
        if not _is_http(url):
            raise FatalError(f"--peer {name}: the URL should look like http://host:port/v1")
        named[name] = url.rstrip("/")
    shared: Body = {}
    by_peer: dict[str, Body] = {name: {} for name in named}
    for text in bodies:
        if not named:
            raise FatalError("--peer-body needs a --peer")
        if text.lstrip().startswith("{"):
            shared |= _read_object(text)
        else:
            name, value = _named(text, "--peer-body", "JSON or NAME=JSON")
            by_peer[check_name(name, named, "--peer-body")] |= _read_object(value)
    api_keys = {}
    for text in keys:
        name, variable = _named(text, "--peer-key-env", "NAME=VARIABLE")
        if not os.environ.get(variable):  # never quoted: it may be the key, given by mistake
            raise FatalError(f"--peer-key-env {name}: no such environment variable is set")
        api_keys[check_name(name, named, "--peer-key-env")] = os.environ[variable].strip()
    return {n: PeerSpec(url, shared | by_peer[n], api_keys.get(n)) for n, url in named.items()}


def check_name(name: str, names: Iterable[str], flag: str) -> str:
    if name not in (known := list(names)):
        raise FatalError(f"{flag}: {quote(name)} is not among {quote(known)}")
    return name


def _split(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",") if part.strip()))


def _named(text: str, flag: str, shape: str) -> tuple[str, str]:
    if not (match := _NAME.fullmatch(text)):
        raise FatalError(f"{flag} should be {shape}, with a name of letters, digits and _.+-")
    return match[1], match[2]


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_plain = url.isprintable() and not (parts.query or parts.fragment)
        has_address = bool(parts.hostname) and parts.port != 0
        return parts.scheme in ("http", "https") and has_address and is_plain
    except ValueError:
        return False


def _read_object(text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, "--peer-body"), dict):
        raise FatalError("--peer-body should be a JSON object")
    return value
