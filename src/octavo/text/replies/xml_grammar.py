"""The grammar of a call in Qwen3.5's XML form, and what it shares with other forms that write strings bare."""

from collections.abc import Iterator
from typing import Any

from octavo.text.lark import Rules, literal, regex
from octavo.text.replies.tools import TYPES, Schema, as_schema, branches, listed_values, types_of

_CLOSE = literal("\n</parameter>\n")
_ANY = "(?s:.*)"
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}


def text_without(pattern: str) -> str:
    # A negation alone would also match bytes that are not UTF-8.
    return f"/{_ANY}/ & ~/{_ANY}{pattern}{_ANY}/"


_NO_CLOSING_TAG = text_without(r"<\/(parameter>|function>\s*<\/tool_call>)")


def parameter_lists(name: str, parameters: Schema) -> Iterator[list[tuple[str, Any, bool]]]:
    """For each alternative of a tool's schema, each parameter's name and schema, and whether it is optional."""
    for branch in branches(parameters, parameters):
        required = branch.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise ValueError(f"`required` in the parameters of the tool {name!r} must be a list of names")
        properties, needed = dict(as_schema(branch.get("properties"))), set(required)
        for key in required:
            properties.setdefault(key, branch.get("additionalProperties", True))
        yield [(key, own, key not in needed) for key, own in properties.items() if own is not False or key in needed]


def call_rule(rules: Rules, name: str, parameters: Schema) -> str:
    """Parameters come in the schema's order, and only those that it names."""
    bodies = []
    for listed in parameter_lists(name, parameters):
        parts = [
            rules.add(f"{_tag('parameter', key)} {_value_rule(rules, schema, parameters)}") + "?" * optional
            for key, schema, optional in listed
        ]
        bodies.append(" ".join([*parts, literal("</function>\n</tool_call>")]))
    head = _tag("function", name, before="<tool_call>\n")
    return rules.add(f"{head} {rules.any_of(bodies)}")


def _tag(kind: str, name: str, before: str = "") -> str:
    if name != name.strip() or len(name) > 256 or set(name) & set("<>\r\n"):
        raise ValueError(f"this model's tool calls cannot spell the {kind} name {name[:300]!r}")
    return literal(f"{before}<{kind}={name}>\n")


def _value_rule(rules: Rules, schema: Any, root: Schema) -> str:
    options, words, other_types, any_text = [], [], set[str](), False
    for branch in branches(schema, root):
        types = types_of(branch)
        other_types |= types - {"string"}
        if listed_values(branch) is None:
            words += [word for name in sorted(types) for word in _PYTHON_WORDS.get(name, ())]
        if "string" in types and schema is not False:
            string = string_terminal(branch, _NO_CLOSING_TAG)
            any_text |= string == _NO_CLOSING_TAG
            options.append(rules.terminal(f"({string}) {_CLOSE}"))
    # A value that may be any text needs no other rule.
    if other_types and not (any_text and other_types == TYPES - {"string"}):
        typed = rules.json({"allOf": [schema, {"type": sorted(other_types)}]}, root=root)
        options += [f"{value} {_CLOSE}" for value in (typed, *words)]
    return rules.any_of(options)


def string_terminal(schema: Schema, any_text: str) -> str:
    """The bare strings that `schema` allows, among `any_text`."""
    if (values := listed_values(schema)) is not None:
        return " | ".join(literal(value) for value in values if isinstance(value, str))
    conditions = [any_text]
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    if (shortest, longest) != (0, ""):
        if type(shortest) is not int or not (type(longest) is int or longest == ""):
            raise ValueError("minLength and maxLength in a tool's parameters must be integers")
        conditions.append(f"/(?s:.{{{shortest},{longest}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern may match anywhere, unless it is anchored.
        before = "" if pattern.startswith("^") else f"/{_ANY}/"
        after = "" if pattern.endswith("$") else f"/{_ANY}/"
        conditions.append(f"({before} {regex(pattern)} {after})")
    return " & ".join(conditions)
