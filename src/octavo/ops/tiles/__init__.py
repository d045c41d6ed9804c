"""Tile tables: the launch parameters of every kernel, as data.

An architecture's table is a folder with a JSON file per op. A file lists rules per kernel, and the first rule that
fits a problem gives its tile. What an architecture's table leaves open, the `default` table answers.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

VERSION = 1
Tile = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    """Gives `tile` to problems of at most `max_tokens` tokens whose traits include all of `when`."""

    tile: Tile
    when: Mapping[str, Any]
    max_tokens: int | None

    def fits(self, tokens: int, traits: Mapping[str, Any]) -> bool:
        in_range = self.max_tokens is None or tokens <= self.max_tokens
        return in_range and all(traits.get(name) == value for name, value in self.when.items())


@functools.cache
def load_table(architecture: str) -> Mapping[str, Sequence[Rule]]:
    """The rules per kernel; empty for an architecture that has no table."""
    folder = resources.files(__name__) / architecture
    table = {}
    for file in folder.iterdir() if folder.is_dir() else ():
        stored = json.loads(file.read_text(encoding="utf-8"))
        if stored["version"] != VERSION:
            raise ValueError(f"{file} is a tile table of version {stored['version']}; Octavo reads version {VERSION}")
        for kernel, rules in stored["kernels"].items():
            table[kernel] = [Rule(rule["tile"], rule.get("when", {}), rule.get("max_tokens")) for rule in rules]
    return table


@functools.lru_cache(maxsize=1 << 14)
def look_up(architecture: str, kernel: str, tokens: int, **traits: Any) -> Tile:
    """The tile of `kernel` for a problem. A trait given as a tuple offers alternatives, the preferred one first."""
    rules = [*load_table(architecture).get(kernel, ()), *load_table("default").get(kernel, ())]
    choices = {name: value for name, value in traits.items() if isinstance(value, tuple)}
    for name, values in choices.items():
        for value in values:
            for rule in rules:
                if name in rule.when and rule.fits(tokens, traits | {name: value}):
                    return rule.tile
    for rule in rules:
        if rule.fits(tokens, traits):
            return rule.tile
    raise LookupError(f"no tile for {kernel} at {tokens} tokens with {traits}")


def token_limits(architecture: str) -> list[int]:
    """Every token count after which some kernel's tile changes. Warm-up visits both sides of each."""
    tables = load_table(architecture), load_table("default")
    return sorted(
        {rule.max_tokens for table in tables for rules in table.values() for rule in rules if rule.max_tokens}
    )
