"""Token masks for one completion. The thinking is followed here, and only the answer by llguidance."""

import enum
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from octavo.text.grammars.grammar import CACHED_GRAMMARS, Grammar
from octavo.text.grammars.trial import MAX_MASK_SECONDS, new_parser
from octavo.text.grammars.vocabulary import CLOSE, Mask, Vocabulary
from octavo.text.replies.parser import GAP, OPEN_THINKING, Thinking
from octavo.text.stopwatch import Stopwatch
from octavo.text.tokenizer import Tokenizer
from octavo.token_masks import Matcher

# Every request waits for a mask. A grammar may exceed this mean by four times MAX_MASK_SECONDS before it fails.
MEAN_MASK_SECONDS = 0.02
_ALLOWANCE = 4 * MAX_MASK_SECONDS


class Matchers:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._read_vocabulary = functools.cache(lambda: Vocabulary(tokenizer, vocab_size, eos_token_ids))
        self._lock = threading.Lock()
        self._parser = functools.lru_cache(CACHED_GRAMMARS)(new_parser)
        self._end_mask = functools.lru_cache(CACHED_GRAMMARS)(Vocabulary.mask)

    def prepare(self) -> Vocabulary:
        """Indexes the vocabulary, which otherwise the first grammar does. It takes seconds for a large one."""
        with self._lock:
            return self._read_vocabulary()

    def compile(self, grammar: Grammar) -> Callable[[], Matcher]:
        """The slow part, to call outside the engine's loop. The result makes a matcher for each completion."""
        vocabulary = self.prepare()
        parser, ends = self._parser(vocabulary.trie, grammar.source), self._end_mask(vocabulary, grammar.end_token_ids)
        return functools.partial(GrammarMatcher, vocabulary, parser, grammar.thinking, ends)


class _Phase(enum.Enum):
    START = enum.auto()  # may open the thinking
    THINKING = enum.auto()  # with the bytes of the closing tag so far
    GAP = enum.auto()  # with the line ends that may still come
    ANSWER = enum.auto()
    ENDED = enum.auto()


_State = tuple[_Phase, int]
_FIRST_PHASE = {Thinking.POSSIBLE: _Phase.START, Thinking.OPEN: _Phase.THINKING, Thinking.OVER: _Phase.ANSWER}


class GrammarMatcher:
    def __init__(self, vocabulary: Vocabulary, compiled: Any, thinking: Thinking, ends: Mask) -> None:
        self.error: str | None = None
        self._vocabulary, self._compiled, self._ends = vocabulary, compiled, ends
        self._state: _State = (_FIRST_PHASE[thinking], 0)
        self._stopwatch, self._seconds_left = Stopwatch(), _ALLOWANCE

    @functools.cached_property
    def _parser(self) -> Any:
        """Copied at first use, so that a request in the queue holds no memory."""
        return self._compiled.deep_copy()

    def fill(self, masks: Mask, drafts: Sequence[int] = ()) -> int:
        state, legal, consumed = self._state, 0, 0
        masks[0] = self._mask(state)
        for token in drafts:
            if not self._allows(masks[legal], token):
                break
            state = self._step(state, token)
            consumed += state[0] is _Phase.ANSWER
            legal += 1
            masks[legal] = self._mask(state)
        masks[legal + 1 : len(drafts) + 1] = -1
        if consumed and not self.error:
            self._parser.rollback(consumed)
        return legal

    def advance(self, token_ids: Sequence[int]) -> None:
        for token in token_ids:
            self._state = self._step(self._state, token)

    def _allows(self, mask: Mask, token: int) -> bool:
        return 0 <= token < self._vocabulary.size and bool(int(mask[token >> 5]) >> (token & 31) & 1)

    def _mask(self, state: _State) -> Mask:
        (phase, count), vocabulary = state, self._vocabulary
        if phase is _Phase.ENDED or self.error:
            return self._ends
        if phase is _Phase.THINKING:
            return vocabulary.thinking[count]
        self._stopwatch.restart()
        mask = np.frombuffer(self._parser.compute_bitmask(), np.int32)[: vocabulary.words] & vocabulary.text
        self._seconds_left = min(self._seconds_left + MEAN_MASK_SECONDS, _ALLOWANCE) - self._stopwatch.lap()
        if self._parser.is_accepting():
            mask |= self._ends
        if self._parser.is_error() or not mask.any():
            self._fail(self._parser.get_error() or "no token continues it")
        elif self._seconds_left < 0:
            self._fail(f"its tokens take more than {MEAN_MASK_SECONDS:g} s each")
        if self.error:
            return self._ends
        if phase is _Phase.START:
            mask |= vocabulary.opens_thinking
        elif phase is _Phase.GAP:
            mask |= vocabulary.gap[count]
        return mask

    def _step(self, state: _State, token: int) -> _State:
        (phase, count), data = state, self._vocabulary.tokens[token]
        # A stop token with a text of its own may also be a part of the thinking or the answer. It ends either.
        if phase is _Phase.ENDED or self.error or self._allows(self._ends, token):
            return _Phase.ENDED, 0
        if phase is _Phase.THINKING:
            text, closed, after = (CLOSE[:count] + data).partition(CLOSE)
            if closed:
                return _Phase.GAP, max(0, GAP - len(after))
            return _Phase.THINKING, next(n for n in reversed(range(len(CLOSE))) if text.endswith(CLOSE[:n]))
        if phase is _Phase.START and data == OPEN_THINKING.encode():
            return _Phase.THINKING, 0
        if phase is _Phase.GAP and self._allows(self._vocabulary.gap[count], token):
            return _Phase.GAP, count - len(data)
        if not (data and self._parser.consume_token(token)):
            self._fail(self._parser.get_error() or f"it does not allow token {token}")
        return _Phase.ANSWER, 0

    def _fail(self, cause: str) -> None:
        self.error = f"the grammar failed within the reply: {cause.splitlines()[0][:200]}"
