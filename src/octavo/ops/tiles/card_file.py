"""The table of one card, as `octavo tune` writes it. Users copy, edit and keep such files, so nothing is trusted."""

import json
import math
import os
import re
import reprlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from octavo import arguments
from octavo.ops.hardware import Hardware
from octavo.ops.tiles.rules import VERSION, Rule, Rules, Table, Tile

VARIABLE = "OCTAVO_TILE_TABLE"
# A model adds about 20 KB.
MAX_BYTES = 4 << 20

_SIDES = [1 << power for power in range(3, 11)]
_SENSIBLE: dict[str, Container[int]] = {
    **dict.fromkeys(("n", "k", "rows", "columns", "keys", "chunk", "channels"), _SIDES),
    "m": (*_SIDES, 192),
    "tokens": (1, 2, 4, *_SIDES),
    "height": (0, 1, 2, 4, 8, 16),
    "warps": (1, 2, 4, 8, 16),
    "warpgroups": (1, 2, 3),
    "stages": range(1, 17),
    "programs": range(1, 33),
}


def file_name(card: Hardware) -> str:
    return "-".join(re.findall("[a-z0-9]+", (card.name or card.architecture).lower())) + ".json"


def user_file(card: Hardware) -> Path | None:
    """Where this user's table is kept. None if the environment turns it off."""
    if (named := os.environ.get(VARIABLE)) is not None:
        return Path(named) if named else None
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's own can raise)
    return Path(cache, "octavo", "tiles", file_name(card))


def read(path: Path, card: Hardware, shipped: Table) -> Rules:
    """The rules in `path`, which must be for `card` and have the form of those in `shipped`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _parse(json.loads(text), card, shipped)
    except (OSError, ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(
            f"cannot use the tile table {path}: {cause}. Delete the file, or set {VARIABLE} to another or to nothing;"
            " 'octavo tune MODEL' then writes a new one"
        ) from None


def write(path: Path, card: Hardware, rules: Rules) -> None:
    """Replaces `path` in one step, so that no reader sees half a table. A rule takes one line."""
    header = json.dumps({"version": VERSION, "card": card.name, "architecture": card.architecture}, indent=2)
    kernels = ",\n".join(
        f'    "{kernel}": [\n' + ",\n".join(f"      {json.dumps(rule.to_json())}" for rule in own) + "\n    ]"
        for kernel, own in sorted(rules.items())
        if own
    )
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(f'{header[:-2]},\n  "kernels": {{\n{kernels}\n  }}\n}}\n', encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"cannot write the tile table {path}: {error.strerror}") from None


def _parse(stored: Any, card: Hardware, shipped: Table) -> Rules:
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError("it is not a JSON object with a version")
    if stored["version"] != VERSION:
        raise ValueError(f"its version is {reprlib.repr(stored['version'])}, and this Octavo reads version {VERSION}")
    for field, ours in ("architecture", card.architecture), ("card", card.name):
        if stored.get(field) != ours:
            raise ValueError(f"its {field} is {reprlib.repr(stored.get(field))}, and this one is {ours!r}")
    kernels = stored.get("kernels")
    if not isinstance(kernels, dict) or not all(isinstance(rules, list) for rules in kernels.values()):
        raise ValueError("'kernels' must hold a list of rules for each kernel")
    parsed: dict[str, list[Rule]] = {kernel: [] for kernel in kernels}
    for kernel, rules in kernels.items():
        if kernel not in shipped.rules:
            raise ValueError(f"there is no kernel {reprlib.repr(kernel)}")
        for number, rule in enumerate(rules, 1):
            try:
                parsed[kernel].append(_parse_rule(rule, shipped.rules[kernel]))
            except ValueError as error:
                raise ValueError(f"in rule {number} of {kernel}, {error}") from None
    return parsed


def _parse_rule(stored: Any, shipped: Sequence[Rule]) -> Rule:
    if not isinstance(stored, dict) or not isinstance(stored.get("tile"), dict):
        raise ValueError("the tile is missing")
    if unknown := stored.keys() - {"when", "min_tokens", "max_tokens", "tile"}:
        raise ValueError(f"{reprlib.repr(min(unknown))} is no field of a rule")
    rule = Rule.from_json(stored)
    if not isinstance(rule.when, dict) or not all(isinstance(value, int | str) for value in rule.when.values()):
        raise arguments.refusal("when", "an object of numbers, strings and booleans", rule.when)
    arguments.integer("min_tokens", rule.min_tokens, 0)
    if rule.max_tokens is not None:
        arguments.integer("max_tokens", rule.max_tokens, max(rule.min_tokens, 1))
    kind = rule.tile.get("kernel")
    replaced = [tile for tile in _replaced_tiles(rule, shipped) if tile.get("kernel") == kind]
    if not replaced:
        raise ValueError(f"the tile's kernel cannot be {reprlib.repr(kind)}")
    if missing := min((tile.keys() - rule.tile.keys() for tile in replaced), key=len):
        raise ValueError(f"the tile lacks {', '.join(sorted(missing))}")
    for name, value in rule.tile.items():
        _check_field(name, value, [other.tile[name] for other in shipped if name in other.tile])
    return rule


def _replaced_tiles(rule: Rule, shipped: Sequence[Rule]) -> list[Tile]:
    """The shipped tiles that problems with the rule's traits can get. They show which fields the kernel reads."""
    tiles, answered = [], -1.0  # up to this many tokens, earlier rules leave nothing open
    for other in shipped:
        last = other.max_tokens or math.inf
        if last > answered and all(rule.when.get(name, value) == value for name, value in other.when.items()):
            tiles.append(other.tile)
            answered = last if other.fits(0, rule.when) else answered
    return tiles


def _check_field(name: str, value: Any, shipped: Sequence[Any]) -> None:
    if not shipped:
        raise ValueError(f"{reprlib.repr(name)} is no field of the tile")
    if type(value) is not type(shipped[0]):
        sensible = False
    elif isinstance(value, str) or name == "fold":  # a table may cost speed, but never accuracy
        sensible = value in shipped
    else:
        sensible = isinstance(value, bool) or value in shipped or value in _SENSIBLE.get(name, range(1, 1025))
    if not sensible:
        raise ValueError(f"the tile's {name} cannot be {reprlib.repr(value)}")
