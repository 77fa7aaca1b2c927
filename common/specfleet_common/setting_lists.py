"""Settings that hold several items, as one text that a flag or a variable can carry."""

import re
from typing import Annotated

from pydantic import BeforeValidator


def _as_items(value: object) -> object:
    """Takes a file's list, or its mapping, for the text that a flag or a variable would have."""
    if isinstance(value, dict):
        value = [f"{name}={'' if item is None else item}" for name, item in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) else value


Listed = Annotated[str | None, BeforeValidator(_as_items)]


def split_list(text: str | None) -> list[str]:
    """Gives the items of a setting that has several, which commas or lines separate."""
    items = (item.strip() for item in re.split(r"[,\n]", text or ""))
    return list(dict.fromkeys(filter(None, items)))


def read_keys(text: str | None) -> dict[str, str]:
    """Reads `TENANT=KEY` items. Its errors go by their places, and never show a key."""
    tenants: dict[str, str] = {}
    for place, item in enumerate(split_list(text), 1):
        if not (found := re.fullmatch(r"([\w.@ -]{0,255}[\w.@-])\s*=\s*([^=\s]\S*)", item)):
            raise ValueError(f"item {place} should be TENANT=KEY")
        if tenants.setdefault(found[2], found[1]) != found[1]:
            raise ValueError(f"item {place} gives an earlier item's key to another tenant")
    if text is not None and not tenants:
        raise ValueError("holds no key, which would leave the gateway open")
    return tenants
