"""Formats as patterns, narrow enough for parsers to accept. Any other format forbids nothing."""

_YEAR = "[1-9][0-9]{3}"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?"
_ZONE = f"(Z|[+-]{_MINUTE})"
_N = "[0-9]{1,5}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAYS = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_WORD = "[0-9a-f]{1,4}"
_WORDS = f"({_WORD}(:{_WORD}){{0,2}})?"
_IPV6 = f"({_WORD}(:{_WORD}){{7}}|{_WORDS}::{_WORDS}|({_WORD}:){{4}}:{_WORDS})"
_LABEL = "[A-Za-z0-9](-?[A-Za-z0-9]){0,30}"
_HOST = rf"({_LABEL}\.){{0,3}}[A-Za-z](-?[A-Za-z0-9]){{0,30}}"
_EMAIL = rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@({_LABEL}\.){{1,3}}[A-Za-z]{{2,24}}"
_PATH = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_LOCAL = f"[/?]{_PATH}(#{_PATH})?"
_URI = f"[a-z][a-z0-9+]{{0,15}}://({_HOST}|{_IPV4})(:[1-5]?[0-9]{{1,4}})?({_LOCAL})?"
_REFERENCE = f"{_URI}|[A-Za-z0-9._~-]+({_LOCAL})?|/([A-Za-z0-9._~-]{_PATH})?|#{_PATH}"
_POINTER = "(/([^/~]|~[01])*)*"


def _uuid(version: str, variant: str = "[89ab]") -> str:
    return "-".join(["H{8}", "H{4}", version + "H{3}", variant + "H{3}", "H{12}"]).replace(
        "H", "[0-9a-f]"
    )


def _base64(extra: str) -> str:
    letter = f"[A-Za-z0-9{extra}]"
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    "email idn-email": _EMAIL,
    "hostname idn-hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri iri url": _URI,
    "uri-reference iri-reference": _REFERENCE,
    "json-pointer": _POINTER,
    "uuid": _uuid("H", "H"),
    "byte base64": _base64("+/"),
    "base64url": _base64("_-"),
} | {f"uuid{version}": _uuid(str(version)) for version in range(1, 9)}

FORMATS = {name: f"^({regex})$" for names, regex in _FORMATS.items() for name in names.split()}

INTEGER_FORMATS = {
    f"{sign}int{bits}": (0, 2**bits - 1) if sign else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for bits in (8, 16, 32, 64)
    for sign in ("", "u")
}
