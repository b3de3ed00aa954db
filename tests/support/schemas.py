"""Schemas as clients write them, each with instances that it takes, and random ones."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=120.5)


class Owner(BaseModel):
    name: str = Field(min_length=2, max_length=12)
    colour: Colour | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    place: tuple[float, int]
    scores: dict[Annotated[str, Field(pattern="^[a-c]+$")], bool]
    friend: "Owner | None" = None


class Record(BaseModel):
    id: uuid.UUID
    born: datetime.date
    seen: datetime.datetime
    price: decimal.Decimal
    counts: dict[Colour, int] = Field(min_length=1, max_length=2)


def strict(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(**keywords):
    return {"type": "string", **keywords}


def integer(**keywords):
    return {"type": "integer", **keywords}


def number(**keywords):
    return {"type": "number", **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
SUM = {"anyOf": [integer(), *(strict(left={"$ref": "#"}, op={"const": op}) for op in "+-*")]}
OWNER = {"name": "Zo\xeb", "place": [1.5e-07, -3], "scores": {"ab": True}}
PETS = [{"kind": "dog", "weight": 0.001}, {"kind": "cat", "lives": 9}]
RECORD = {
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "born": "2024-02-29",
    "seen": "1999-12-31T23:59:59.5+01:00",
    "price": "-12.50",
    "counts": {"red": 1},
}

IPV6 = ["2001:db8::1", "::", "fe80::1ff:fe23:4567:890a", "1:2:3:4:5::7", "::ffff:192.0.2.1"]
URIS = [
    "https://example.org:80/a%20b?c=d#e",
    "http://localhost:11434",
    "postgres://me:word@db_1/x",
    "file:///etc/hosts",
    "http://[::1]:8080/",
    "data:text/plain;base64,SGk=",
]

# A schema, values that must be accepted, and texts that must not.
CASES = [
    (True, [None, [[], {}], {"a": {"": [1, -2.5e30, "x"]}}], ["", "01", "[1,]", "{1:2}", "NaN"]),
    (text(), ['\0"\\/\n\x7f\xe9\u4e16\U0001f600'], ['"\n"', r'"\x"', r'"\ud83d"', r'"\ude00"']),
    (text(minLength=2, maxLength=3), ["ab", "\U0001f600" * 3], ['"a"', '"abcd"', r'"\n"']),
    (text(pattern="^[A-Z]{2}-\\d+$", maxLength=5), ["AB-1", "AB-12"], ['"AB-"', '"AB-123"']),
    (text(pattern="^(abc)+$", minLength=4, maxLength=8), ["abcabc"], ['"abc"', '"abcabcabc"']),
    (text(pattern="\\.|^z"), ["a.b", "zoo"], ['"xay"', '"oz"']),
    (text(pattern="^[^\\d\\s]\\W\\S.$"), ["\u4e16-\xe9\xe9"], ['"\u0663-aa"', '"a\xe9aa"']),
    (text(pattern="^[\u4e00-\u9fa5\U0001f600]{2}$"), ["\u4e16\U0001f600"], ['"ab"']),
    (text(pattern="^[a-z ]+!$", minLength=3, maxLength=6), ["a the!"], ['"ab the!"', '"a the"']),
    (text(pattern="^.+$"), ["a \xe9"], ['"a\u2028"', '""']),
    (text(pattern=ZOD_EMAIL, format="email"), ["a.b@c.org"], ['"a..b@c.org"']),
    (text(pattern="^\\d\\d:\\d\\d$", format="time"), ["10:30"], ['"10:30:00Z"']),
    (
        text(format="date"),
        ["2000-02-29", "2023-12-31", "0476-09-04"],
        ['"1900-02-29"', '"2023-04-31"'],
    ),
    (text(format="time"), ["23:59:59Z"], ['"24:00:00Z"']),
    (text(format="duration"), ["P1Y2M3DT4H", "PT5S", "P2W"], ['"P"']),
    (text(format="ipv4"), ["192.0.2.255"], ['"1.2.3.256"', '"01.2.3.4"']),
    (text(format="ipv6"), IPV6, ['":::"', '"1:2:3:4::5:6:7:8"']),
    (text(format="email"), ["o'neil@xn--bcher-kva.example"], ['"a@b"', '"a..b@c.org"']),
    (text(format="hostname"), ["a-b.example.org"], ['"-a"']),
    (text(format="uri"), URIS, ['"a b"', '"/a"', '"http://a/\xe9"']),
    (text(format="iri"), ["https://b\xfccher.example/\u4e16"], ['"a b"']),
    (text(format="uri-reference"), ["../a#b", "//example.org/a", "a%20b/c"], ['"a b"']),
    (text(format="password", title="Notes", **{"x-y": 1}), ["any"], ["1"]),
    (integer(minimum=-15, maximum=1200), [-15, 0, 99, 1200], ["-16", "1201", "1.5", "-"]),
    (integer(exclusiveMinimum=90, exclusiveMaximum=130, multipleOf=7), [91, 126], ["84", "133"]),
    (integer(minimum=2**53 + 1, maximum=2**53 + 3), [2**53 + 1], [str(2**53)]),
    (integer(minimum=0.5, maximum=2.5), [1, 2], ["0", "3"]),
    (number(minimum=0.1, maximum=0.3), [0.1, 0.25, 0.3], ["0.09", "0.31"]),
    (number(exclusiveMinimum=0, exclusiveMaximum=1), [0.5], ["0", "1", "0.99999999999999999"]),
    (integer(), [2**64, -(2**127)], ["1" * 40, "01"]),
    (number(), [1e300, 5e-324, 0.00012345678901234567], ["1e309", "1e-1000"]),
    (number(minimum=0), [0, 1e-05, 2.5e17], ["-1", "1e"]),
    (number(multipleOf=0.25, minimum=-1, maximum=3), [-0.75, 2, 2.5], ["0.1"]),
    ({"enum": ["a", "ab", "\xe9", 1, 12, 1.5, None, True]}, ["a", "\xe9", 1, 12, 1.5], ["false"]),
    ({"enum": [{"a": [1, {"b": None}]}, [], [2]]}, [{"a": [1, {"b": None}]}, [], [2]], ["{}"]),
    (text(enum=["a", "bb", "cc", 1], minLength=2, pattern="b"), ["bb"], ['"a"', '"cc"', "1"]),
    ({"const": None}, [None], ["0"]),
    ({"type": ["string", "null"], "maxLength": 1}, ["a", None], ['"ab"', "1"]),
    (array(integer(), minItems=2, maxItems=3), [[1, 2], [1, 2, 3]], ["[1]", "[1,2,3,4]"]),
    (array(False, prefixItems=[text(), integer()]), [[], ["a", 1]], ['["a",1,2]', "[1]"]),
    (array({"not": {}}), [[]], ["[1]"]),
    (strict(a=text(), ab={"type": "boolean"}), [{"a": "", "ab": True}], ['{"a":""}', "{}"]),
    (
        {"properties": {"a": integer(), "no": False}, "additionalProperties": text()},
        [{}, {"a": 1, "ab": "x", "n": "y"}],
        ['{"a":"x"}', '{"no":"x"}', '{"b":1}', '{"a":1,"\\u0061":"x"}'],
    ),
    (
        {"properties": dict.fromkeys("abc", integer()), "required": ["c"], "maxProperties": 2},
        [{"a": 1, "c": 2}],
        ['{"a":1,"b":1,"c":1}'],
    ),
    (
        {"allOf": [{"properties": {"a": integer(minimum=3)}}, strict(a=number(maximum=4))]},
        [{"a": 3}, {"a": 4}],
        ['{"a":2}', '{"a":3.5}', "{}"],
    ),
    ({"oneOf": [integer(maximum=0), integer(minimum=5), text()]}, [0, 5, "a"], ["3"]),
    ({"oneOf": [{"const": i, "title": str(i)} for i in range(300)]}, [0, 299], ["300"]),
    (SUM, [1, {"left": {"left": {"left": 2, "op": "*"}, "op": "-"}, "op": "+"}], ['{"left":1}']),
    (
        {"$defs": {"a/b c": array({"$ref": "#/$defs/a~1b%20c"})}, "$ref": "#/$defs/a~1b%20c"},
        [[[], [[]]]],
        ["[1]", "[" * 33 + "]" * 33],
    ),
    (Owner.model_json_schema(), [{"name": "Al", "colour": "red", "pets": PETS} | OWNER], ["{}"]),
    (Record.model_json_schema(), [RECORD], ["{}"]),
]


def random_pattern(rng, depth=0):
    atoms = ["a", "b", "\xe9", ".", "[ab]", "[^a]", "\\d", "\\w", "\\D", "[a-c\\s]", '"', "\\\\"]
    pieces = [
        (f"({random_pattern(rng, 1)})" if depth == 0 and rng.random() < 0.3 else rng.choice(atoms))
        + rng.choice(["", "", "?", "*", "+", "{2}", "{1,3}", "{2,}", "*?"])
        for _ in range(rng.randint(1, 3))
    ]
    return "".join(pieces) + ("|" + rng.choice(atoms) if rng.random() < 0.2 else "")


def random_schema(rng, depth=0):
    """Its keywords may well contradict each other."""

    def inner():
        return random_schema(rng, depth + 1)

    def some(**keywords):
        return {key: item for key, item in keywords.items() if rng.random() < 0.5}

    def bound():
        return rng.choice([0, 1, -1, 7, -40, 1000, 0.1, -2.5, 1e-9, 1e17])

    kind = rng.randrange(4 if depth >= 3 else 10)
    if kind == 0:
        pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$"])
        return text(**some(minLength=rng.randrange(4), maxLength=rng.randrange(9), pattern=pattern))
    if kind == 1:
        lower = {rng.choice(["minimum", "exclusiveMinimum"]): bound()}
        upper = {rng.choice(["maximum", "exclusiveMaximum"]): bound()}
        step = rng.choice([2, 3, 10, 0.5])
        return rng.choice([integer, number])(**some(**lower, **upper, multipleOf=step))
    if kind == 2:
        return {"enum": rng.sample(["a", "ab", "", 0, 1, 2.5, None, True, [1], {"a": 1}], 3)}
    if kind == 3:
        return {"type": rng.sample(["null", "boolean", "integer", "string"], 2)}
    if kind == 4:
        lengths = some(minItems=rng.randrange(3), maxItems=rng.randrange(5), prefixItems=[inner()])
        return array(inner(), **lengths)
    if kind in (5, 6):
        names = ["a", "ab", "b", "x:y>"]
        return {
            "type": "object",
            "properties": {name: inner() for name in rng.sample(names, 2)},
            **some(
                required=rng.sample(names, 2), additionalProperties=rng.choice([False, inner()])
            ),
        }
    return {["anyOf", "oneOf", "allOf"][kind - 7]: [inner(), inner()]}
