"""Joins the playground's files into one response, under a policy that allows nothing else."""

import hashlib
from base64 import b64encode
from functools import cache
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse

# They share one scope, and each uses only those before it.
_SCRIPTS = ("gateway.js", "settings.js", "answer.js", "chat.js")


def playground_response() -> HTMLResponse:
    """Gives the whole page. With no file to fetch, it works under any prefix of a proxy."""
    page, policy = _assemble()
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }
    return HTMLResponse(page, headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    style = _read("page.css")
    script = "\n".join(map(_read, _SCRIPTS))
    policy = (
        "default-src 'none'",
        f"script-src {_hash_source(script)}",
        f"style-src {_hash_source(style)}",
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no text can be parsed as markup
    )
    return Template(_read("page.html")).substitute(style=style, script=script), "; ".join(policy)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
