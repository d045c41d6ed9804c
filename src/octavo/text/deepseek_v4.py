"""DeepSeek-V4 is published with a program in place of a chat template. This gives its tokenizer a template."""

import json
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from octavo.text.tokenizer import Tokenizer

_CALL_TAG = "｜DSML｜"
# Whether each must be special. The published tokenizer has the roles as plain words, so a message could spell a turn.
_MARKUP = {
    "<｜User｜>": True,
    "<｜Assistant｜>": True,
    "<｜latest_reminder｜>": True,
    "<think>": False,
    "</think>": False,
    _CALL_TAG: False,
}


def between_parts(template: str) -> str | None:
    """The publisher's encoder makes a paragraph of each part of a message. None for a template of another format.

    Converters and users write templates of their own for this format, and all that they share is its markup.
    """
    return "\n\n" if _CALL_TAG in template else None


def with_chat_format(tokenizer: Tokenizer, *, keep_template: bool) -> Tokenizer:
    """No token changes its id. A tokenizer that lacks the format's tokens is returned as it is."""
    old = tokenizer.pretrained
    if old.backend_tokenizer.token_to_id("<｜User｜>") is None:
        return tokenizer
    stored = json.loads(old.backend_tokenizer.to_str())
    for token in stored["added_tokens"]:
        if token["content"] in _MARKUP:
            token.update(special=_MARKUP[token["content"]], normalized=False)
    template = (keep_template and old.chat_template) or Path(__file__).with_suffix(".jinja").read_text("utf-8")
    named = {name: getattr(old, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named))
