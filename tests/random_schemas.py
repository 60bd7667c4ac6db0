"""Seeded random JSON schemas, each with a value that fits it. Every value of one is short, so replies end."""

import math

from mlx_dgemma.text.markers import QUOTE

KEYS = ["a", "ab", "name", "the inner", "é", "x-y", 'q"t', "", "a:b", "$ref", "type"]
SCALARS = ["", "yes", "yes ", "a\nb", 'a"\\', "世界😀", 0, 1, 10, -2.5, 1e-7, True, False, None]
PATTERNS = [
    (r"^\d{3}-[A-Z]$", "123-Q"),
    (r"^\w{1,4}$", "a_1"),
    (r"^\D\W\S$", "a-b"),
    (r"^[^\w\s]{2}$", "+/"),
    (r"^a/b|c$", "xc"),
    (r"o.t", "bout"),
    (r"^(?:ab|[\]&&[]){1,2}$", "ab&"),
]
FORMATS = [("date", "2024-02-29"), ("ipv4", "10.0.0.1"), ("time", "10:00:00Z")]


def random_schema(random, as_object=False):
    maker = _Maker(random)
    schema, value = maker.object(0) if as_object or random.random() < 0.6 else maker.any(0)
    return schema | ({"$defs": maker.definitions} if maker.definitions else {}), value


def in_notation(value, dumps):
    """As the model writes a call's arguments."""
    if isinstance(value, dict):
        keys = [key if key and not set(key) & set('":') else QUOTE + key + QUOTE for key in value]
        return "{" + ",".join(f"{k}:{in_notation(v, dumps)}" for k, v in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(in_notation(item, dumps) for item in value) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dumps(value)


class _Maker:
    def __init__(self, random):
        self.random, self.definitions = random, {}

    def any(self, depth):
        kinds = [self.string, self.integer, self.number, self.choice, self.boolean]
        if depth < 2:
            kinds += [self.object, self.array, self.union, self.tagged, self.reference, self.both]
        return self.random.choice(kinds)(depth + 1)

    def string(self, depth):
        draw = self.random.random()
        if draw < 0.1:
            name, value = self.random.choice(FORMATS)
            return {"type": "string", "format": name, "maxLength": 12}, value
        if draw < 0.5:
            pattern, value = self.random.choice(PATTERNS)
            return {"type": "string", "pattern": pattern, "maxLength": 6}, value
        value = self.random.choice(["", "a", 'é"\n', "😀 x"])
        return {"type": "string", "minLength": self.random.randint(0, len(value)), "maxLength": len(value) + 1}, value

    def integer(self, depth):
        step = self.random.choice([1, 1, 3, 10])
        value = step * self.random.randint(-40, 40)
        return {"type": "integer", "multipleOf": step, **self._bounds(value, self.random.choice([1, 7.5, 200]))}, value

    def number(self, depth):
        value = self.random.randint(-40, 40) / 4
        step = {"multipleOf": 0.25} if self.random.random() < 0.3 else {}
        return {"type": "number", **step, **self._bounds(value, self.random.choice([0.01, 0.25, 1, 30]))}, value

    def _bounds(self, value, width):
        lower, upper = (
            self.random.choice(each) for each in (["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
        )
        return {lower: round(value - width, 2), upper: math.ceil(value + width)}

    def choice(self, depth):
        values = self.random.sample(SCALARS, self.random.randint(1, 4))
        return {"enum": values} if len(values) > 1 else {"const": values[0]}, values[0]

    def boolean(self, depth):
        return {"type": ["boolean", "null"], "description": "Whether."}, self.random.choice([True, False, None])

    def array(self, depth):
        (first, head), (rest, item) = self.any(depth), self.any(depth)
        value = [item] * self.random.randint(0, 2)
        schema = {"type": "array", "items": rest}
        if self.random.random() < 0.3:
            schema, value = schema | {"prefixItems": [first]}, [head, *value]
        return schema | {"minItems": self.random.randint(0, len(value)), "maxItems": len(value) + 1}, value

    def object(self, depth):
        parts = {key: self.any(depth) for key in self.random.sample(KEYS, self.random.randint(0, 3))}
        required = [key for key in parts if self.random.random() < 0.6]
        present = [key for key in parts if key in required or self.random.random() < 0.5]
        self.random.shuffle(present)
        properties = {key: schema for key, (schema, _) in parts.items()}
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return schema, {key: parts[key][1] for key in present}

    def union(self, depth):
        options = [self.any(depth) for _ in range(2)]
        return {"anyOf": [schema for schema, _ in options]}, self.random.choice(options)[1]

    def tagged(self, depth):
        """As pydantic writes a discriminated union."""
        options = []
        for tag in ("cat", "dog"):
            schema, value = self.object(depth)
            schema["properties"]["kind"] = {"const": tag, "type": "string"}
            schema["required"].append("kind")
            options.append(self._define(schema))
        return {"oneOf": options, "discriminator": {"propertyName": "kind"}}, value | {"kind": tag}

    def reference(self, depth):
        schema, value = self.any(depth)
        return self._define(schema), value

    def both(self, depth):
        schema, value = self.object(depth) if self.random.random() < 0.3 else self.integer(depth)
        return {"type": schema["type"], "allOf": [schema, {"maximum": 500}]}, value

    def _define(self, schema):
        self.definitions[name := f"D{len(self.definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}
