"""Renders a conversation into prompt tokens."""

import functools
import inspect
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from octavo.arguments import flag, refusal
from octavo.text import deepseek_v4
from octavo.text.files import read_text
from octavo.text.messages import Message, fold_late_system_messages, normalize
from octavo.text.tokenizer import Tokenizer

# Where a message spells a special token, the prompt is tokenized in two pieces, cut at this mark inside the spelling.
_CUT = uuid.uuid4().hex


def read_template(path: Path) -> str:
    source = read_text(path)
    if "messages" not in source:
        raise ValueError(f"chat_template {path} is not a chat template: it never reads `messages`")
    # Blank lines that an editor left after the last block would end up in every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` replaces the tokenizer's own template."""
        self._tokenizer = tokenizer
        self.source = source
        self.exists = bool(source or tokenizer.pretrained.chat_template)
        # Templates that take a message in parts run them together, unless their format says otherwise.
        self._between_parts = deepseek_v4.between_parts(str(source or tokenizer.pretrained.chat_template)) or ""
        self._special = re.compile("|".join(re.escape(t) for t in tokenizer.special_tokens if len(t) > 1) or "(?!)")
        # transformers takes its own options and the template's variables in one namespace.
        options = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved = {*options, "messages", "conversations"} - {"documents"}
        if source is not None:
            self._check_syntax()

    def render(
        self,
        messages: object,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[str]:
        """The prompt, in pieces to tokenize apart, so that no text but the model's own becomes a special token."""
        if not self.exists:
            raise ValueError("this model has no chat template; name a template file with chat_template")
        if not (tools is None or isinstance(tools, list | tuple)):
            raise refusal("tools", "a list of function schemas", tools)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping):
            raise refusal("chat_template_kwargs", "a dict", variables)
        if reserved := self._reserved.intersection(variables):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        conversation = normalize(messages, self._between_parts)
        if any(message["role"] == "system" for message in conversation[1:]) and not self._takes_late_system_message:
            conversation = fold_late_system_messages(conversation)
        flag("add_generation_prompt", add_generation_prompt)
        flag("continue_final_message", continue_final_message)
        try:
            text = self._apply(
                [self._mark_special_tokens(message) for message in conversation],
                tools=self._mark(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses these messages: {error}") from error
        return text.split(_CUT)

    def _apply(self, conversation: list[Message], **options: Any) -> str:
        pretrained = self._tokenizer.pretrained
        return pretrained.apply_chat_template(conversation, chat_template=self.source, tokenize=False, **options)

    def _mark_special_tokens(self, message: Message) -> Message:
        # Templates parse the model's own markup out of its messages.
        return message if message["role"] == "assistant" else self._mark(message)

    def _mark(self, value: Any) -> Any:
        """`value` with a cut in every special token that its strings spell."""
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + _CUT + token[0][1:], value)
        if isinstance(value, Mapping):
            return {self._mark(key): self._mark(item) for key, item in value.items()}
        return [self._mark(item) for item in value] if isinstance(value, list | tuple) else value

    def _check_syntax(self) -> None:
        try:
            self._apply([{"role": "user", "content": "Hello"}])
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"chat_template has a syntax error in line {error.lineno}: {error.message}") from None
        except Exception:  # it may need other messages or variables; `render` reports what goes wrong with real ones
            return

    @functools.cached_property
    def _takes_late_system_message(self) -> bool:
        turns = [("user", "first"), ("assistant", "second"), ("system", _CUT), ("user", "last")]
        try:
            text = self._apply([{"role": role, "content": content} for role, content in turns])
        except jinja2.TemplateError:
            return False
        return text.find(_CUT) > text.find("second")
