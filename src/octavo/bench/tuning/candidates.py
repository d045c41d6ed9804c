"""The tiles worth trying. `candidates.json` lists them per kernel, as changes to the shipped tile.

An entry is a rule whose tile has a list of values per field, and stands for every combination. With `base_tokens` it
changes the tile shipped for that many tokens, which is how a range tries the kernel of another.
"""

import functools
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from octavo.ops import tiles
from octavo.ops.tiles import Table, Tile
from octavo.ops.tiles.rules import Rule


class Lookup(NamedTuple):
    """What an op asks the tile table."""

    kernel: str
    tokens: int
    traits: Mapping[str, Any]

    @property
    def when(self) -> dict[str, Any]:
        return {name: value[0] if isinstance(value, tuple) else value for name, value in self.traits.items()}

    def tile(self, table: Table) -> Tile:
        return tiles.look_up(table, self.kernel, self.tokens, **self.traits)


@functools.cache
def entries() -> Mapping[str, list[dict[str, Any]]]:
    return json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))


def candidates(lookup: Lookup, table: Table) -> list[Tile]:
    """Distinct tiles, the shipped one first."""
    found = [lookup.tile(table)]
    for entry in entries().get(lookup.kernel, ()):
        rule = Rule.from_json(entry)
        base = lookup._replace(tokens=entry.get("base_tokens", lookup.tokens)).tile(table)
        if rule.fits(lookup.tokens, lookup.when) and rule.tile.keys() <= base.keys():
            for values in itertools.product(*rule.tile.values()):
                if (tile := {**base, **dict(zip(rule.tile, values, strict=True))}) not in found:
                    found.append(tile)
    return found
