"""The string formats that are enforced, as regexes. Any other format is an annotation, as it is to validators.

Each is the part of its standard that parsers accept too: there is no year 0, no leap second and no port past 65535.
llguidance's own formats are looser than the standards, and allow 2021-02-29.
"""

_HEX = "[0-9a-fA-F]"

_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY_OF_ANY_YEAR = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY_OF_ANY_YEAR}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{_CLOCK})"

# The counts of digits keep a duration within Python's timedelta.
_SECONDS = "[0-9]{1,9}S"
_MINUTES = f"[0-9]{{1,7}}M({_SECONDS})?"
_TIME_SPAN = f"T([0-9]{{1,5}}H({_MINUTES})?|{_MINUTES}|{_SECONDS})"
_DAYS = "[0-9]{1,8}D"
_MONTHS = f"[0-9]{{1,6}}M({_DAYS})?"
_DURATION = f"P(([0-9]{{1,5}}Y({_MONTHS})?|{_MONTHS}|{_DAYS})({_TIME_SPAN})?|{_TIME_SPAN}|[0-9]{{1,7}}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{_SHORTENED_IPV6}|::([fF]{{4}}:)?{_IPV4})"
_IPV4_INTERFACE = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def _ipv4_network(prefix: int) -> str:
    """The bits after the prefix are zero."""
    steps = [1 << max(0, min(8, end - prefix)) for end in (8, 16, 24, 32)]
    octets = [_OCTET if step == 1 else f"({'|'.join(map(str, range(0, 256, step)))})" for step in steps]
    return r"\.".join(octets) + f"/{prefix}"


def _ipv6_network(prefix: int) -> str:
    """The bits after the prefix are zero, and stand in a closing `::`."""
    whole, bits = divmod(prefix, 16)
    zeros, spare_bits = divmod(16 - bits, 4)
    digits = "".join(f"{digit:x}{digit:X}" for digit in range(0, 16, 1 << spare_bits))
    partial = f"|({_GROUP}:){{{whole}}}({_HEX}{{0,{3 - zeros}}}[{digits}]0{{{zeros}}}|0)" if bits else ""
    return f"({_groups(whole)}{partial})::/{prefix}"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([*map(_ipv6_network, range(113)), f"{_IPV6}/128"])

# No two hyphens in a row: `xn--` starts Punycode, which a regex cannot check.
_LABEL_END = "(-?[0-9A-Za-z])*"
_HOSTNAME = rf"([0-9A-Za-z]{_LABEL_END}\.)*[A-Za-z]{_LABEL_END}"
_SHORT_LABELS = r"[^.]{1,63}(\.[^.]{1,63})*"
_WORD = r"[-0-9A-Za-z!#$%&'*+/=?^_`{|}~]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@([0-9A-Za-z]{_LABEL_END}\.)+[A-Za-z]{{2,}}"
_SHORT_EMAIL = r"[^@]{1,64}@[^.]{1,63}(\.[^.]{1,63})*"

_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_NOT_ASCII = "\u00a0-\ud7ff"


def _uri(more_letters: str = "", may_be_relative: bool = False) -> str:
    plain = rf"([-0-9A-Za-z._~!$&'()*+,;={more_letters}]|%{_HEX}{{2}})"
    path, first = f"(/({plain}|[:@])*)*", f"({plain}|[:@])+"
    name = rf"([-0-9A-Za-z_]+\.)*[A-Za-z][-0-9A-Za-z_]*|{_IPV4}|\[{_IPV6}\]"
    with_host = f"//(({plain}|:)+@)?({name})(:{_PORT})?{path}"
    absolute = f"[A-Za-z][-+.0-9A-Za-z]*:({with_host}|(///|/)?{first}{path})"
    start = f"({absolute}|{with_host}|/({first}{path})?|{plain}+{path})?" if may_be_relative else absolute
    return rf"{start}(\?({plain}|[:@/?])*)?(#({plain}|[:@/?])*)?"


_VARIABLE = r"[0-9A-Za-z_]+(\.[0-9A-Za-z_]+)*(\*|:[1-9][0-9]{0,3})?"
_URI_TEMPLATE = rf"([-!#$&()*+,./0-9:;=?@A-Z\[\]_a-z~]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_POINTER = "(/([^/~]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _regex(depth: int) -> str:
    """The syntax that Python and JavaScript share, with groups nested up to `depth` deep."""
    escape = r"\\[dDwWsSnrt$()*+./?\[\\\]^{|}]"
    ranges = "|".join(["a-[b-z]", "A-[B-Z]", *(f"{low}-[{low}-9]" for low in range(10))])
    members = rf"\[\^?([^-\[\]\\^&~|\x00-\x1f]|\\-|{escape}|{ranges})+-?\]"
    counts = "|".join(["[0-9]{1,2},?", "[0-9],[1-9][0-9]{1,2}", *(f"{low},[{low}-9]" for low in range(10))])
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    atom = rf"[^$()*+?\[\\\]^{{|}}\x00-\x1f]|{escape}|{members}{group}"
    return rf"(({atom})(([*+?]|\{{({counts})\}})\??)?|[$^|]|\\b)*"


# A string has a format if it matches all of the format's regexes, from end to end.
_FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_DATE,),
    "time": (_TIME,),
    "date-time": (f"{_DATE}T{_TIME}",),
    "duration": (_DURATION,),
    **dict.fromkeys(("email", "idn-email"), (_EMAIL, _SHORT_EMAIL, ".{1,254}")),
    **dict.fromkeys(("hostname", "idn-hostname"), (_HOSTNAME, _SHORT_LABELS, ".{1,253}")),
    "ipv4": (_IPV4,),
    "ipv6": (_IPV6,),
    "uri": (_uri(),),
    "uri-reference": (_uri(may_be_relative=True),),
    "iri": (_uri(_NOT_ASCII),),
    "iri-reference": (_uri(_NOT_ASCII, may_be_relative=True),),
    "uri-template": (_URI_TEMPLATE,),
    "json-pointer": (_POINTER,),
    "relative-json-pointer": (f"(0|[1-9][0-9]*)(#|{_POINTER})",),
    "regex": (_regex(depth=3),),
    "uuid": (_uuid(_HEX, _HEX),),
    # The rest are pydantic's, and `byte` is OpenAPI's.
    **{f"uuid{version}": (_uuid(version, "[89abAB]"),) for version in "1345678"},
    **dict.fromkeys(("base64", "byte"), (_base64("[0-9A-Za-z+/]"),)),
    "base64url": (_base64("[-0-9A-Za-z_]"),),
    "fraction": (r"-?[0-9]{1,99}(/[1-9][0-9]{0,98}|\.[0-9]{1,99})?",),
    "ipvanyaddress": (f"{_IPV4}|{_IPV6}",),
    "ipv4interface": (_IPV4_INTERFACE,),
    "ipv6interface": (_IPV6_INTERFACE,),
    "ipvanyinterface": (f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",),
    "ipv4network": (_IPV4_NETWORK,),
    "ipv6network": (_IPV6_NETWORK,),
    "ipvanynetwork": (f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",),
}
FORMAT_PATTERNS = {name: [f"^({regex})$" for regex in regexes] for name, regexes in _FORMATS.items()}
