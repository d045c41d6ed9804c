"""Writes grammars in llguidance's dialect of Lark. Users' text enters only quoted."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.text.stopwatch import Stopwatch

MAX_GRAMMAR_CHARACTERS = 4 << 20
MAX_WRITING_SECONDS = 1.0  # of processor time
# White space is bounded, since a model that is refused what it wants to say may otherwise fill its reply with it.
_JSON_SPACE = r"[ \t]{1,2}|\n[ \t]{0,60}"
# Forcing looks ahead through a fixed text, however long, to allow only its usual tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ROOT = "octavo-root"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


class Rules:
    """Each method adds a definition, and returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0
        self._stopwatch, self._seconds = Stopwatch(), 0.0
        self.lenient = False  # whether schemas added from now on may have keywords that are not enforced

    def add(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def any_of(self, bodies: Sequence[str]) -> str:
        if not bodies:
            raise ValueError("a schema allows no value")
        return self.add(" | ".join(dict.fromkeys(bodies)))

    def json(self, schema: Mapping[str, Any], root: Mapping[str, Any] | None = None) -> str:
        """`root` is the document that the references in `schema` point into, if that is not `schema` itself."""
        if root is not None and '"$ref"' in json.dumps(schema):
            schema = {**_rebase(schema), "$defs": {_ROOT: _rebase(root)}}
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": self.lenient}
        return self.add("%json " + json.dumps({**schema, "x-guidance": options}))

    def source(self, start: str) -> str:
        definitions = (f"{name}: {body}" for (_, body), name in self._names.items())
        return "\n".join([_OPTIONS, f"start: {start}", *definitions])

    def _define(self, kind: str, body: str) -> str:
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"the grammar is longer than {MAX_GRAMMAR_CHARACTERS} characters")
        self._seconds += self._stopwatch.lap()
        if self._seconds > MAX_WRITING_SECONDS:
            raise ValueError(f"its grammar takes more than {MAX_WRITING_SECONDS:g} s to write")
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")


def _rebase(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_rebase(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _rebase(item) for key, item in schema.items() if not (key == "$id" and isinstance(item, str))}
    if isinstance(reference := schema.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = f"#/$defs/{_ROOT}{reference[1:]}"
    return moved
