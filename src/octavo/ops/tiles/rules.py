"""Rules, and tables made of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

VERSION = 1
Tile = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    """Gives `tile` to problems of `min_tokens` to `max_tokens` tokens whose traits include all of `when`."""

    tile: Tile
    when: Mapping[str, Any]
    min_tokens: int = 0
    max_tokens: int | None = None

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Rule":
        return Rule(stored["tile"], stored.get("when", {}), stored.get("min_tokens", 0), stored.get("max_tokens"))

    def to_json(self) -> dict[str, Any]:
        fields = {"when": self.when, "min_tokens": self.min_tokens, "max_tokens": self.max_tokens, "tile": self.tile}
        return {name: value for name, value in fields.items() if value}

    def fits(self, tokens: int, traits: Mapping[str, Any]) -> bool:
        in_range = self.min_tokens <= tokens and (self.max_tokens is None or tokens <= self.max_tokens)
        return in_range and all(traits.get(name) == value for name, value in self.when.items())

    def overlaps(self, other: "Rule") -> bool:
        """Whether both are for the same traits and share a token count."""
        first = max(self.min_tokens, other.min_tokens)
        return self.when == other.when and self.fits(first, self.when) and other.fits(first, self.when)


Rules = Mapping[str, Sequence[Rule]]  # by kernel


@dataclass(frozen=True, eq=False)
class Table:
    """The rules of each kernel. The first that fits a problem gives its tile."""

    rules: Rules

    def under(self, preferred: Rules) -> "Table":
        kernels = {*self.rules, *preferred}
        return Table({kernel: [*preferred.get(kernel, ()), *self.rules.get(kernel, ())] for kernel in kernels})
