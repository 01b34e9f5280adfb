"""Random JSON Schemas, with the keywords that are easy to enforce and those that are not."""

NAMES = ["a", "b", "name", "é", 'q"uote', "two words"]
VALUES = [None, True, 0, 1, -2.5, "", "x", "猫", [1, "x"], {"a": None}]
PATTERNS = ["^[a-c]{2,4}$", r"^\d\d-\w$", "^(yes|no)$", "^[^a-z]$", "^.$", r"^\s$", r"^(a)\1$", "^(?=a).$"]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "no-such-format"]


def random_schema(random, depth=3):
    def child():
        return random_schema(random, depth - 1)

    def children():
        return [child() for _ in range(random.randint(1, 3))]

    def some(**keywords):
        """Each keyword has a way to make its value, and its chance to be there."""
        return {name: make() for name, (make, chance) in keywords.items() if random.random() < chance}

    def one_of(*values):
        return lambda: random.choice(values)

    def number():
        low = random.choice([-100, -3, 0, 0.5, 7])
        bounds = {
            random.choice(["minimum", "exclusiveMinimum"]): low,
            random.choice(["maximum", "exclusiveMaximum"]): low + random.choice([0, 1, 2.25, 50]),
        }
        kind = {"type": random.choice(["integer", "number"])}
        return kind | (bounds if random.random() < 0.8 else {}) | some(multipleOf=(one_of(2, 5, 0.5), 0.2))

    def string():
        lengths = {"maxLength": random.randint(0, 6)} | some(minLength=(one_of(1, 3), 0.4))
        shape = random.choice(
            [lengths, {"pattern": random.choice(PATTERNS)}, {"format": random.choice(FORMATS)}]
        )
        return {"type": "string"} | shape

    def array():
        return {"type": "array", "items": child(), "maxItems": random.randint(0, 3)} | some(
            minItems=(one_of(1, 2), 0.4),
            prefixItems=(children, 0.2),
            uniqueItems=(one_of(True), 0.05),
            contains=(child, 0.05),
        )

    def record():
        properties = {name: child() for name in random.sample(NAMES, random.randint(0, 3))}
        return {"type": "object", "properties": properties} | some(
            required=(lambda: random.sample(list(properties), random.randint(0, len(properties))), 0.9),
            additionalProperties=(one_of(False, False, False, {"type": "boolean"}), 0.9),
            minProperties=(one_of(1, 2), 0.1),
            maxProperties=(one_of(1, 2), 0.1),
            dependentRequired=(one_of({"a": ["b"]}), 0.05),
            propertyNames=(one_of({"maxLength": 1}), 0.05),
        )

    def combined():
        keyword = random.choice(["anyOf", "anyOf", "oneOf", "allOf", "not", "if"])
        return {"not": {"not": child()}, "if": {"if": child(), "then": child()}}.get(
            keyword, {keyword: children()}
        )

    def simple():
        kinds = [{"type": "boolean"}, {"type": ["null", "boolean"]}, {"const": random.choice(VALUES)}]
        return random.choice([*kinds, {"enum": random.sample(VALUES, 3)}])

    nested = [array, array, record, record, record, combined] if depth > 1 else []
    return random.choice([number, string, simple, *nested])()
