"""Lark rules for a simplified JSON schema, which take the keys of an object in any order.

llguidance's own rules hold keys to the schema's order. A model that begins with a later key then cannot go back, and
puts the skipped value somewhere else: `{"a":12,"b":30}` becomes `{"a":122013}`.
"""

import json

from rwkv7.chat.grammar.lark import json_rule, literal, one_of
from rwkv7.chat.grammar.schema_keywords import Schema
from rwkv7.chat.grammar.schema_simplifier import MAX_REQUIRED, NOTHING

# Every grammar that holds these rules has these too.
SHARED_RULES = "\n".join(
    [
        "COMMA: /, ?/",
        "COLON: /: ?/",
        r'STRING: /"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"/',
        f"any_value: {json_rule({})}",
        f"any_object: {json_rule({'type': 'object'})}",
        *(f"any_{kind}: {json_rule({'type': kind})}" for kind in ("string", "number", "integer", "boolean", "null")),
    ]
)


def json_rules(name: str, schema: Schema) -> str:
    """The rule `name` for a schema from `simplify`, and those that it needs, whose names begin with it."""
    writer = _RuleWriter(name)
    root = {key: value for key, value in schema.items() if key != "$defs"}
    rules = [f"{name}: {writer.symbol(root)}"]
    rules += [f"{name}_def{key}: {writer.symbol(node)}" for key, node in schema.get("$defs", {}).items()]
    return "\n".join(rules + writer.rules)


class _RuleWriter:
    def __init__(self, prefix: str) -> None:
        self.rules: list[str] = []
        self._prefix = prefix

    def symbol(self, node: Schema) -> str:
        """The name of a rule or a terminal for `node`."""
        match node:
            case {"$ref": reference}:
                return f"{self._prefix}_def{reference.rpartition('/')[2]}"
            case {"anyOf": branches}:
                return self._rule(" | ".join(map(self.symbol, branches)))
            case {"enum": values}:
                return self._terminal(one_of(spelling for value in values for spelling in _spellings(value)))
            case {"type": "object"}:
                return self._object(node)
            case {"type": "array"}:
                return self._array(node)
            case {"type": kind}:
                return f"any_{kind}" if len(node) == 1 else self._rule(json_rule(node))
        return "any_value"

    def _object(self, node: Schema) -> str:
        """Write an object's rules. Their parameter has a bit for each key written so far, the required ones first."""
        properties, required = node["properties"], node["required"]
        names = [name for name in dict.fromkeys([*required, *properties]) if properties[name] != NOTHING]
        members = [f"{literal(_json(name))} COLON {self.symbol(properties[name])}" for name in names]
        if node["additionalProperties"] != NOTHING:
            key = self._terminal(f"STRING & ~({one_of(map(_json, properties))})") if properties else "STRING"
            members.append(f"{key} COLON {self.symbol(node['additionalProperties'])}")
        if not members:
            return self._rule('"{" "}"')
        tracked = min(len(names), MAX_REQUIRED)
        if not tracked:
            return self._rule(f'"{{" ({members[0]} (COMMA {members[0]})*)? "}}"')

        member, rest = f"{self._new_name()}_member", f"{self._new_name()}_rest"
        choices = [f"{members[bit]} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit in range(tracked)]
        choices += [f"{untracked} {rest}::_" for untracked in members[tracked:]]
        has_required = f" %if is_ones([0:{len(required)}])" if required else ""
        has_keys_left = f" %if not(is_ones([0:{tracked}]))" if len(members) == tracked else ""
        self.rules.append(f"{member}::_: " + "\n  | ".join(choices))
        self.rules.append(f'{rest}::_: "}}"{has_required}\n  | COMMA {member}::_{has_keys_left}')
        return self._rule(f'"{{" {member}::0x0' + ("" if required else ' | "{" "}"'))

    def _array(self, node: Schema) -> str:
        least, most = node["minItems"], node.get("maxItems")
        prefix = node["prefixItems"][:most]
        items = ""  # the items from some position on, built from the end
        if most is None or most > len(prefix):
            item = self.symbol(node["items"])
            fewest_more = max(least - len(prefix) - 1, 0)
            most_more = "" if most is None else most - len(prefix) - 1
            items = item if most_more == 0 else f"{item} (COMMA {item}){{{fewest_more},{most_more}}}"
        for position in reversed(range(len(prefix))):
            optional = "?" if position + 1 >= least else ""
            following = f" (COMMA {self._rule(items)}){optional}" if items else ""
            items = self.symbol(prefix[position]) + following
        if items and not least:
            items = f"({items})?"
        return self._rule(f'"[" {items} "]"')

    def _rule(self, body: str) -> str:
        name = self._new_name()
        self.rules.append(f"{name}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = self._new_name().upper()
        self.rules.append(f"{name}: {body}")
        return name

    def _new_name(self) -> str:
        return f"{self._prefix}_{len(self.rules)}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spellings(value: object) -> list[str]:
    if isinstance(value, float) and value.is_integer():
        return [_json(value), _json(int(value))]
    return [_json(value)]
