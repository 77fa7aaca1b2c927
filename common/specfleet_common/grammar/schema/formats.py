"""The string formats that are enforced, in the keywords that llguidance takes.

Its own dates, times and host names admit invalid values, such as second 60 of any minute.
"""

from typing import Any

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
_DAY += "|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"

_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]+)?"
_TIME = f"{_MINUTE}:[0-5][0-9]{_FRACTION}(?:[zZ]|[+-]{_MINUTE})"
_LEAP_SECOND = f"23:59:60{_FRACTION}(?:[zZ]|[+-]00:00)"

# A label that starts with xn-- must be valid Punycode, which no pattern can check.
_END = "[a-zA-Z0-9-]{{0,{}}}[a-zA-Z0-9]"
_LABEL = (
    f"(?:[a-wyzA-WYZ0-9](?:{_END.format(61)})?"
    f"|[xX](?:[a-mo-zA-MO-Z0-9]|[a-mo-zA-MO-Z0-9-]{_END.format(60)})?"
    f"|[xX][nN](?:-?[a-zA-Z0-9]|[a-zA-Z0-9]{_END.format(59)}|-[a-zA-Z0-9]{_END.format(58)})?)"
)

FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^(?:{_TIME}|{_LEAP_SECOND})$"},
    "date-time": {"pattern": f"^(?:{_DATE}[tT]{_TIME}|{_YEAR}-(?:06-30|12-31)[tT]{_LEAP_SECOND})$"},
    "hostname": {"pattern": rf"^{_LABEL}(?:\.{_LABEL})*$", "maxLength": 253},
    **{name: {"format": name} for name in ("duration", "email", "ipv4", "ipv6", "uuid", "uri")},
}

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_NAME = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_PLAIN = f"(?:[a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_STEP = f"(?:{_PLAIN}|[:@])"


def _groups(count: int) -> str:
    """Gives up to so many groups of an IPv6 address."""
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{count - 1}}})?" if count else ""


# The formats that are left to llguidance above, for strings that stand outside its JSON.
FORMAT_PATTERNS = {
    "duration": f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_NAME}(?:\.{_NAME})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        "[a-zA-Z][a-zA-Z0-9+.-]*:"
        f"(?://(?:(?:{_PLAIN}|:)*@)?{_PLAIN}*(?::[0-9]*)?(?:/{_STEP}*)*|/?(?:{_STEP}+(?:/{_STEP}*)*)?)"
        rf"(?:\?(?:{_STEP}|[/?])*)?(?:#(?:{_STEP}|[/?])*)?"
    ),
}
