"""Turns a completion's tokens into text as they arrive, in constant time per token."""

import codecs
from collections.abc import Sequence

from octavo.text.tokenizer import Tokenizer


class Detokenizer:
    """A character comes out once it is whole. One that the prompt began comes out if the completion finishes it."""

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # An unfinished character has three bytes at most.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt_token_ids[-3:])))
        self._prompt_bytes_pending = len(self._decoder.getstate()[0]) > 0

    def add(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        if data and self._prompt_bytes_pending:
            self._prompt_bytes_pending = False
            if not 0x80 <= data[0] < 0xC0:  # starts a character of its own
                self._decoder.reset()
        return self._decoder.decode(data)

    def finish(self) -> str:
        """U+FFFD if the completion ends inside a character, as the tokenizer's own decoding gives."""
        return "" if self._prompt_bytes_pending else self._decoder.decode(b"", final=True)
