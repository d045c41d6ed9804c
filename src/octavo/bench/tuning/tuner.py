"""Runs trials: finds the kernels that each one launches, compiles their candidates, checks them and races them."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.bench.tuning.candidates import Lookup, candidates
from octavo.bench.tuning.race import Timer, race, timer
from octavo.bench.tuning.trials import Case, Trial
from octavo.log import logger
from octavo.ops.backends import Backend
from octavo.ops.tiles import Table, Tile
from octavo.ops.tiles.rules import Rule
from octavo.progress import Report
from octavo.runner.compilation import dry_run

CHECKED_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class TrialBackend(Backend):
    """Takes its tiles from `given`, never from the user's file, and notes what the ops look up."""

    given: Table = field(kw_only=True)
    lookups: dict[str, Lookup] = field(default_factory=dict, kw_only=True)

    def table(self, device: torch.device) -> Table:
        return self.given

    def tile(self, kernel: str, device: torch.device, tokens: int, **traits: Any) -> Tile:
        self.lookups.setdefault(kernel, Lookup(kernel, tokens, traits))
        return super().tile(kernel, device, tokens, **traits)


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    lookup: Lookup
    rule: Rule  # with the winner, which may be the shipped tile
    shipped: Tile
    shipped_seconds: float  # both are geometric means over the trial's cases
    seconds: float
    tried: int
    dropped: int  # candidates that did not build, did not fit or were wrong


@dataclass
class Tuner:
    backend_name: str
    table: Table  # gains each winner
    device: torch.device

    def compile(self, trials: Sequence[Trial], report: Report) -> None:
        def launch_all() -> None:
            for done, trial in enumerate(trials):
                report(done, len(trials))
                for make in trial.cases:
                    case = make()
                    for lookup in self._lookups(trial, case):
                        for tile in candidates(lookup, self.table)[1:]:
                            with contextlib.suppress(Exception):
                                case.runs[0](self._backend({lookup.kernel: tile}))

        # What fails here fails again in its trial, which says why. The rest has reached Triton's cache by then.
        with contextlib.suppress(Exception):
            dry_run(launch_all)

    def run(self, trial: Trial) -> Iterator[Outcome]:
        cases = [make() for make in trial.cases]
        expected = []
        for case in cases:
            case.reset()
            expected.append([result.clone() for result in case.runs[0](replace(self._backend({}), name="reference"))])
        if fault := self._fault(trial, cases, expected, self._backend({})):
            logger.warning("%s is not tuned from %d tokens: the shipped tile %s", trial.name, trial.min_tokens, fault)
            return
        for lookup in self._lookups(trial, cases[0]):
            shipped, *others = candidates(lookup, self.table)
            sound = [shipped]
            for tile in others:
                if fault := self._fault(trial, cases, expected, self._backend({lookup.kernel: tile})):
                    logger.info("%s, %d tokens: the tile %s %s", trial.name, lookup.tokens, tile, fault)
                else:
                    sound.append(tile)
            winner, *timings = race([self._timers(cases, self._backend({lookup.kernel: tile})) for tile in sound])
            rule = Rule(sound[winner], lookup.when, trial.min_tokens, trial.max_tokens)
            if winner:
                self.table = self.table.under({lookup.kernel: [rule]})
            before, after = map(statistics.geometric_mean, timings)
            yield Outcome(trial, lookup, rule, shipped, before, after, len(others), len(others) + 1 - len(sound))

    def _backend(self, overrides: dict[str, Tile]) -> TrialBackend:
        return TrialBackend(self.backend_name, overrides=overrides, given=self.table)

    def _lookups(self, trial: Trial, case: Case) -> list[Lookup]:
        backend = self._backend({})
        case.runs[0](backend)
        return [lookup for kernel, lookup in backend.lookups.items() if kernel.startswith(trial.kernels)]

    def _timers(self, cases: Sequence[Case], backend: Backend) -> list[Timer]:
        for case in cases:
            case.reset()
        return [timer([partial(run, backend) for run in case.runs], self.device) for case in cases]

    def _fault(
        self, trial: Trial, cases: Sequence[Case], expected: Sequence[Sequence[Tensor]], backend: Backend
    ) -> str | None:
        """Why `backend` must not be timed, or None."""
        for case, exact in zip(cases, expected, strict=True):
            case.reset()
            try:
                results = case.runs[0](backend)
            except Exception as error:  # Triton's errors share no base class with a launcher's
                cause = str(error).strip().splitlines() or [type(error).__name__]
                return f"does not build or fit ({cause[-1][:200]})"
            worst = float(torch.stack([_worst_row(*pair) for pair in zip(results, exact, strict=True)]).max())
            # The next candidate gets this memory, and must not find the right answer in it.
            for result in results:
                result.fill_(torch.nan)
            case.reset()
            if not worst <= trial.error_limit:
                return f"is wrong (a row errs by {worst:.2%}, above {trial.error_limit:.0%})"
        return None


def _worst_row(actual: Tensor, exact: Tensor) -> Tensor:
    """The largest relative L2 error of any row, or NaN. One figure for all would hide a bad edge."""
    errors = [
        (ours.float() - theirs).norm(dim=1) / theirs.float().norm(dim=1)
        for ours, theirs in zip(*(x.flatten(1).split(CHECKED_ROWS_AT_ONCE) for x in (actual, exact)), strict=True)
    ]
    return torch.cat(errors).max()
