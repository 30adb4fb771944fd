"""Each kind of keyword in JSON Schema: a schema, valid values, and invalid ones."""

from schemas import CAT, DOG, INTEGER, NULL, NUMBER, record, text


def array(items=True, **more):
    return {"type": "array", "items": items, **more}


def formatted(name, valid, invalid):
    return text(format=name), valid, invalid


def tagged(tag, **properties):
    return record(kind={"const": tag}, **properties)


A, B = record(["a"], a=INTEGER), record(["b"], b=text())
SHUT = {"additionalProperties": False}
ONE = {"const": 1}
TREE = {"$id": "https://example.com/tree", "properties": {"next": {"$ref": "#"}, "n": INTEGER}}

# The grammar itself refuses the invalid values of these.
EXACT = [
    (True, [1, "a", None, [[]], {"a": {}}, 1e308, 5e-324, -(10**40)], []),
    ({"type": ["integer", "null"]}, [0, -7, None], [1.5, "1", True]),
    ({"enum": [1, "1", [1], {"a": False}]}, [1, "1", [1], {"a": False}], [True, [2], {"a": 0}]),
    ({"const": None}, [None], [0, False]),
    # numbers
    (NUMBER | {"minimum": 0}, [0, 6.022e23, 1.6e-19, 10**25, 0.1], [-1e-9, -1]),
    (NUMBER | {"exclusiveMinimum": 0}, [1e-20, 5e-324, 1e300], [0, 0.0]),
    (NUMBER | {"exclusiveMaximum": 1}, [0.9999999999999999, -1e30], [1, 1.0]),
    (NUMBER | {"minimum": 1e20, "maximum": 2.5e20}, [1e20, 2.5e20, 2 * 10**20], [2.6e20, 9e19]),
    (NUMBER | {"minimum": 0, "maximum": 1e-30}, [0, 3e-31], [2e-30]),
    (INTEGER | {"minimum": 0.5, "maximum": 2**64}, [1, 2**64], [0, 2**64 + 1]),
    (INTEGER | {"format": "uint64"}, [2**64 - 1], [-1, 2**64]),
    ({"multipleOf": 0.25}, [0.5, 0.75, 1, 1.0, -2.5, "a"], [0.3]),
    ({"multipleOf": 0.01, "maximum": 0.99}, [0.9, 0.07, -19.99], [0.001, 1]),
    ({"multipleOf": 0.15, "minimum": -1}, [0.3, 0.45, -0.9, 3], [0.2, -1.05]),
    ({"multipleOf": 7, "minimum": 1}, [7, 7 * 10**20], [0, 8]),
    ({"multipleOf": 10**6}, [0, 987_000_000], [1_500_000]),
    ({"multipleOf": 2**30, "minimum": 1, "maximum": 2**35}, [2**33], [2**33 + 2]),
    (NUMBER | {"not": INTEGER}, [1234.5, -0.5, 1e-7], [3, 3.0, 1e20]),
    (NUMBER | {"not": {"enum": [0, 2.5]}}, [1e-40, 2.4, 1e40], [0, 2.5]),
    # strings
    (text(minLength=2, maxLength=2), ["💩é", '"\n'], ["💩", "abc"]),
    (text(pattern=r"^\w+\s\w+$"), ["Zoë Müller", "東京\u3000都"], ["a-b c", "a b\n"]),
    (text(pattern=r"^\d+$"), ["42"], ["٤٢", ""]),
    (text(pattern=r"^\p{Lu}\cJ$"), ["É\n"], ["é\n"]),
    (text(pattern=r"^(?=.*\d)(?!.*x)[^y]+$"), ['1"\\', "1\t\x01\n"], ['"\\', "1x", "1y"]),
    (text(pattern=r'^(?!")(?=.*\\)'), ['a"\\'], ['"\\', 'a"']),
    (text(pattern=r"\bn\b"), ["n", "a\nn"], ["\n", "an"]),
    (text(pattern="^((?!ab).)*$"), ["", "a long text"], ["a crab"]),
    (text() | {"not": {"enum": ['"', "a"]}}, ['""', "\\"], ['"', "a"]),
    formatted("date", ["0800-12-25", "2000-02-29"], ["1900-02-29", "2024-1-01"]),
    formatted("time", ["23:59:60Z", "08:30:06.283185z"], ["22:59:60Z", "08:30:06"]),
    formatted("date-time", ["1963-06-19t08:30:06-08:00"], ["1963-06-19 08:30:06Z"]),
    formatted("duration", ["PT100000S", "P4DT12H"], ["P", "PT1D"]),
    formatted("email", ["o'hara@a.b.c.d.ie", '"a b"@[127.0.0.1]'], ["a..b@c.de", "é@a.de"]),
    formatted("idn-email", ["실례@실례.테스트"], ["실례"]),
    formatted("hostname", ["xn--4gbwdl.a.b.c.d", "3com"], ["-a", "a" * 64, "a." * 127 + "a"]),
    formatted("ipv4", ["0.0.0.255"], ["1.1.1.256", "01.1.1.1"]),
    formatted("ipv6", ["::", "FE80::1:2:3:4:5", "::ffff:1.2.3.4", "1:2:3:4:5:6:7::"], ["1::2::3"]),
    formatted("uri", ["mailto:a@b.c", "urn:a:1", "HTTP://u:p@[::1]:65535#x"], ["//a", "a:b c"]),
    formatted("uri-reference", ["", "../a?b", "//a/b"], ["\\a", "#a#b"]),
    formatted("iri", ["https://例え.jp/パス"], ["パス"]),
    formatted("uuid", ["2EB8AA08-AA98-11EA-b4aa-73B441D16380"], ["2eb8aa08"]),
    formatted("json-pointer", ["", "/a~1b/"], ["a", "/~2"]),
    formatted("colour", ["anything"], [1]),
    ({"oneOf": [text(format="date"), text(format="uuid")]}, ["2024-01-01"], ["2024"]),
    # arrays
    (array(INTEGER, minItems=1, maxItems=2), [[1], [1, 1]], [[], [1, 2, 3], ["a"]]),
    (array(False, prefixItems=[NULL, text()]), [[], [None], [None, "a"]], [["a"], [None, "a", 1]]),
    ({"items": [NULL], "additionalItems": INTEGER}, [[None, 1]], [[None, None]]),
    ({"contains": ONE}, [[2, 3, 1], [1, 1], "a"], [[], [2]]),
    ({"contains": ONE, "minContains": 2, "maxContains": 3}, [[0, 1, 0, 1]], [[1], [1] * 4]),
    ({"contains": ONE, "minContains": 0, "maxContains": 1}, [[], [0, 1]], [[1, 0, 1]]),
    ({"contains": ONE, "minItems": 3, "maxItems": 4}, [[0, 0, 0, 1]], [[0, 1], [0] * 4 + [1]]),
    ({"allOf": [{"contains": ONE}, {"contains": NULL}]}, [[None, 0, 1]], [[1], [None]]),
    ({"contains": ONE, "prefixItems": [NULL]}, [[None, 2, 1]], [[1], [None]]),
    (array({"enum": [*"abc"]}, uniqueItems=True, minItems=2), [[*"cab"]], [[*"aa"], [*"abca"]]),
    ({"not": array(INTEGER)}, [[1, 2, None], 3], [[], [1, 2]]),
    ({"not": {"const": [1, 2]}}, [[2, 1], [1], [1, 2, 3], {}], [[1, 2]]),
    ({"allOf": [{"prefixItems": [ONE]}], "unevaluatedItems": NULL}, [[1, None]], [[1, 1]]),
    ({"contains": ONE, "unevaluatedItems": NULL}, [[None, 1]], [[1, 2]]),
    # objects
    (A | SHUT, [{"a": 1}], [{}, {"a": "1"}, {"a": 1, "b": 1}]),
    (A | {"additionalProperties": NULL}, [{"a": 1, '"': None}], [{"a": 1, "b": 1}]),
    (A | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": 1}]),
    ({"minProperties": 2, "maxProperties": 2}, [{"ab": 1, "aa": 1}], [{"a": 1}]),
    (
        {"patternProperties": {"^a": INTEGER, "z$": {"minimum": 5}}} | SHUT,
        [{"az": 5, "a": 1, "z": "x"}],
        [{"az": 4}, {"az": 5.5}, {"b": 1}],
    ),
    ({"propertyNames": {"maxLength": 2}}, [{"東京": 1}], [{"abc": 1}]),
    (CAT | {"dependentRequired": {"name": ["lives"]}}, [{"lives": 1}, {}], [{"name": "a"}]),
    (CAT | {"dependentSchemas": {"name": A}}, [{"name": "a", "a": 1}], [{"name": "a"}]),
    (
        {"anyOf": [A, B], "unevaluatedProperties": False},
        [{"a": 1}, {"a": 1, "b": "x"}],
        [{"a": 1, "c": 1}],
    ),
    (
        {"allOf": [{"patternProperties": {"^a": ONE}}], "unevaluatedProperties": False},
        [{"ab": 1}],
        [{"b": 1}],
    ),
    # logic
    ({"allOf": [A, B]}, [{"a": 1, "b": "x"}], [{"a": 1}]),
    ({"anyOf": [A, B]}, [{"b": "x"}, {"a": 1, "b": "x"}, {"a": None, "b": "x"}], [{}]),
    ({"oneOf": [INTEGER, {"minimum": 2}]}, [1, 99.5, "a"], [3, 1.5]),
    ({"oneOf": [CAT, DOG]}, [{"name": "a"}], [{"name": "a", "bark": "b"}]),
    ({"oneOf": [CAT | SHUT, record(name=text()) | SHUT]}, [{"lives": 1}], [{"name": "a"}, {}]),
    ({"oneOf": [tagged(1, x=NULL), tagged(2, x=ONE)]}, [{"x": 1}, {"kind": 1}], [{}]),
    ({"not": {"oneOf": [INTEGER, {"minimum": 2}]}}, [3, 1.5], [1, 2.5]),
    (
        record(**dict.fromkeys("abcdefghij", INTEGER))
        | {"not": {"properties": dict.fromkeys("abcdefghij", ONE)}},
        [{"a": 1, "j": 2}],
        [{"a": 1}],
    ),
    ({"if": {"maximum": 0}, "then": ONE, "else": {"multipleOf": 2}}, [4], [0, 3]),
    (TREE, [{"next": {"next": {"n": 1}}}], [{"next": {"n": "1"}}]),
    ({"$defs": {"a/b": NULL}, "items": {"$ref": "#/$defs/a~1b"}}, [[None]], [[1]]),
    ({"$defs": {"n": NUMBER}, "$ref": "#/$defs/n", "maximum": 1}, [1], [2, "a"]),
    (
        {"$defs": {"n": NULL | {"$dynamicAnchor": "n"}}, "items": {"$dynamicRef": "#n"}},
        [[None]],
        [[1]],
    ),
    (
        {
            "$id": "https://example.com/a/root",
            "$defs": {
                "n": NULL,
                "inner": {"$id": "b/inner", "$defs": {"n": ONE}, "$ref": "#/$defs/n"},
            },
            "items": {"$ref": "https://example.com/a/b/inner"},
        },
        [[1]],
        [[None]],
    ),
    # OpenAPI
    (text(nullable=True, enum=["a"]), ["a", None], ["b"]),
    ({"allOf": [A], "nullable": True}, [None, {"a": 1}], [{}]),
    (text(nullable=False), ["a"], [None]),
]

# And for these it takes validation, which names the rule.
CHECKED = [
    (
        "uniqueItems",
        array(uniqueItems=True),
        [[1, True, [1], [True]]],
        [[1, 1.0], [[1], [True], [1]]],
    ),
    ("uniqueItems", array(A, uniqueItems=True), [[{"a": 2}, {"a": 1}]], [[{"a": 1}] * 2]),
    ("uniqueItems", {"prefixItems": [True, True], "uniqueItems": True}, [[2, 1]], [[1, 1]]),
    ("multipleOf", {"multipleOf": 2**30}, [2**60], [2**30 + 1]),
    ("pattern", text(pattern=r"^(\w+) \1$"), ["bye bye"], ["bye now"]),
    ("pattern", text(pattern=r"^(?<q>['\"]).*\k<q>$"), ["'a'"], ["'a\""]),
    ("pattern", text(pattern=r"^.+(?<!\.exe)$"), ["a.txt"], ["a.exe"]),
    ("pattern", text(pattern=r"^(\d+(,|$))+$"), ["1,2,3,4,5,6"], []),
    ("pattern", text(pattern=r"^(\w{1,50}\s?){1,200}$"), ["a few words"], ["a " * 201]),
    ("pattern", text(pattern="(?m)^b$"), ["a\nb\nc"], ["abc"]),
    ("pattern", record(x=text(pattern=r"(.)\1")), [{"x": "hello"}], [{"x": "helo"}]),
    ("not", INTEGER | {"not": {"multipleOf": 3}}, [1], [3]),
    ("not", {"not": {"uniqueItems": True}}, [[1, 1]], [[1, 2]]),
    ("not", {"not": {"propertyNames": {"maxLength": 1}}}, [{"ab": 1}], [{"a": 1}]),
    (
        "type",
        {"patternProperties": {r"(.)\1": NULL}, "additionalProperties": True},
        [{"aa": None, "ab": 1}],
        [{"aa": 1}],
    ),
    ("contains", {"contains": ONE, "maxItems": 5000}, [[0, 1]], [[0]]),
]
