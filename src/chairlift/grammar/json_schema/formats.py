"""Formats as patterns, after the RFCs that JSON Schema names. Any other format forbids nothing."""

_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"  # no calendar has a year 0
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"(({_YEAR})-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_PART = r"(\.[0-9]{1,30})?"
_TIME = f"({_MINUTE}:[0-5][0-9]{_PART}([Zz]|[+-]{_MINUTE})|23:59:60{_PART}([Zz]|[+-]00:00))"
_N = "[0-9]{1,30}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAYS = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_HEX = "[0-9A-Fa-f]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_WIDE = r"\u{a0}-\u{10ffff}"  # what the international forms add
_POINTER = "(/([^/~]|~[01])*)*"


def _ipv6() -> str:
    """Eight words, of which `::` stands for one or more, and an IPv4 address for the last two."""
    word = f"{_HEX}{{1,4}}"

    def shortened(most: int) -> str:
        return f"(({word}:){{0,{most - 1}}}{word})?::" if most else "::"

    starts = [f"({word}:){{6}}", *(f"{shortened(5 - n)}({word}:){{{n}}}" for n in range(6))]
    return f"(({'|'.join(starts)})({word}:{word}|{_IPV4})|{shortened(6)}{word}|{shortened(7)})"


def _host(more: str = "") -> str:
    end = f"[A-Za-z0-9{more}]"
    label = f"{end}([A-Za-z0-9{more}-]{{0,61}}{end})?"
    return rf"{label}(\.{label})*"


def _email(more: str = "") -> str:
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{more}-]+"
    quoted = rf'"([ !#-\[\]-~{more}]|\\[ -~])*"'
    return rf"({atom}(\.{atom})*|{quoted})@({_host(more)}|\[({_IPV4}|IPv6:{_ipv6()})\])"


def _uri(more: str = "", relative: bool = False) -> str:
    def letter(also: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={also}{more}-]|%{_HEX}{{2}})"

    path = f"(/{letter(':@/')}*)?"
    host = rf"(\[{_ipv6()}\]|{letter('')}*)"
    rooted = f"//({letter(':')}*@)?{host}(:[0-9]*)?{path}|/({letter(':@')}+{path})?"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    start = f"{scheme}({rooted}|{letter(':@')}+{path})?"
    if relative:
        start = f"({start}|{rooted}|{letter('@')}+{path})?"
    return rf"{start}(\?{letter(':@/?')}*)?(#{letter(':@/?')}*)?"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return "-".join(["H{8}", "H{4}", version + "H{3}", variant + "H{3}", "H{12}"]).replace(
        "H", _HEX
    )


def _base64(extra: str) -> str:
    letter = f"[A-Za-z0-9{extra}]"
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    "email": _email(),
    "idn-email": _email(_WIDE),
    "hostname": _host(),
    "idn-hostname": _host(_WIDE),
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "uri url": _uri(),
    "iri": _uri(_WIDE),
    "uri-reference": _uri(relative=True),
    "iri-reference": _uri(_WIDE, relative=True),
    "json-pointer": _POINTER,
    "uuid": _uuid(_HEX, _HEX),
    "byte base64": _base64("+/"),
    "base64url": _base64("_-"),
} | {f"uuid{version}": _uuid(str(version)) for version in range(1, 9)}

FORMATS = {name: f"^({regex})$" for names, regex in _FORMATS.items() for name in names.split()}
LONGEST_OF = {"hostname": 253, "idn-hostname": 253}  # characters

INTEGER_FORMATS = {
    name: {"minimum": least, "maximum": least + 2**bits - 1}
    for bits in (8, 16, 32, 64)
    for name, least in ((f"int{bits}", -(2 ** (bits - 1))), (f"uint{bits}", 0))
}
