"""DeepSeek-V4's chat format. The expected prompts were compared with those of the publisher's encoder."""

import json
import pickle

import pytest

from octavo.text.boundaries import MessageBoundaries
from octavo.text.chat_template import ChatTemplate
from octavo.text.deepseek_v4 import with_chat_format
from octavo.text.replies import ReplyFormat
from octavo.text.tokenizer import Tokenizer
from tests.support.replies import parse, tool, written_call
from tests.support.tokenizers import byte_level, deepseek
from tests.text.test_replies import parsed, values

BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
TOOLS = [tool("f", s={"type": "string"})]
ARGUMENTS = {"s": 'é "a"\n', "o": [1, {"k": None}]}
CALL = {"id": "1", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}}
WRITTEN = written_call("deepseek_v4", "f", ARGUMENTS)


@pytest.fixture(scope="module")
def tokenizer():
    return pickle.loads(pickle.dumps(with_chat_format(Tokenizer(deepseek()), keep_template=True)))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def prompt(tokenizer, messages, tools=None, **variables):
    return "".join(ChatTemplate(tokenizer).render(messages, tools=tools, chat_template_kwargs=variables))


def token_ids(tokenizer, messages, **options):
    pieces = ChatTemplate(tokenizer).render(messages, **options)
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]


@pytest.mark.parametrize("reply", [said("assistant", "a", reasoning="t"), said("assistant", "t</think>a")])
def test_earlier_thinking_is_dropped_unless_asked_for(tokenizer, reply):
    messages = [said("system", "s"), said("user", "u"), reply, said("user", "v"), said("developer", "w")]
    expected = f"{BOS}s{USER}u{ASSISTANT}%s</think>a{EOS}{USER}v\n\nw{ASSISTANT}<think>"
    assert prompt(tokenizer, messages) == expected % ""
    assert prompt(tokenizer, messages, drop_thinking=False) == expected % "<think>t"


@pytest.mark.parametrize("off", [{"enable_thinking": False}, {"thinking": False}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(tokenizer, off):
    variables = {"reasoning_effort": "max"} | off
    assert prompt(tokenizer, [said("user", "u")], **variables) == f"{BOS}{USER}u{ASSISTANT}</think>"


def test_efforts_open_the_prompt(tokenizer):
    def opening(effort):
        return prompt(tokenizer, [said("system", "s")], reasoning_effort=effort).removeprefix(BOS)

    assert opening("low") == opening(None) == f"s{ASSISTANT}<think>"
    assert opening("high").startswith("Reasoning Effort: Absolute") and "unchecked.\n\ns<" in opening("high")
    assert opening("max").startswith("Reasoning Effort: Beyond") and "undiscovered.\n\ns<" in opening("max")
    with pytest.raises(ValueError, match="reasoning_effort must be one of"):
        opening("HIGH")


def test_a_tool_loop_keeps_its_thinking(tokenizer):
    call = said("assistant", "a", reasoning="t", tool_calls=[CALL])
    text = prompt(
        tokenizer, [said("system", "s"), said("user", "u"), call, said("tool", "r"), said("user", "v")], TOOLS
    )
    system, _, turns = text.partition(USER)
    assert system.startswith(f"{BOS}s\n\n## Tools\n\n") and system.endswith("tool calls.\n")
    schema = {"name": "f", "description": "", "parameters": TOOLS[0]["function"]["parameters"]}
    assert f"Schemas\n\n{json.dumps(schema)}\n\nYou" in system
    results = "<tool_result>r</tool_result>\n\nv"
    assert turns == f"u{ASSISTANT}<think>t</think>a\n\n{WRITTEN}{EOS}{USER}{results}{ASSISTANT}<think>"


def test_no_message_spells_a_turn_and_snapshots_follow_the_messages(tokenizer):
    roles = ["system", "user", "assistant", "user", "assistant", "tool", "assistant", "tool"]
    ids = token_ids(tokenizer, [said(role, "a" if role == "assistant" else f"{USER}b{ASSISTANT}") for role in roles])
    openers = {tokenizer.special_tokens[USER], tokenizer.special_tokens[ASSISTANT]}
    starts = [place for place, token in enumerate(ids) if token in openers]
    boundaries = MessageBoundaries.of(ChatTemplate(tokenizer), tokenizer)
    assert len(starts) == len(roles)
    assert boundaries(ids) == [starts[0], starts[3], starts[7]]
    assert boundaries(token_ids(tokenizer, [said("user", "u")])) == [3]


@pytest.mark.parametrize("thinks", [True, False])
def test_the_parsers_are_chosen_and_start_where_the_prompt_ends(tokenizer, thinks):
    ids = token_ids(tokenizer, [said("user", "<think>")], chat_template_kwargs={"enable_thinking": thinks})
    reply = parse(ReplyFormat.choose(tokenizer).parser(ids, TOOLS), "t</think>" * thinks + f"a\n\n{WRITTEN}")
    assert (reply.reasoning, reply.content, values(reply)) == ("t" * thinks, "a", [("f", ARGUMENTS)])


def test_a_template_or_a_tokenizer_of_the_user_s_own_stays():
    own, other = deepseek(), Tokenizer(byte_level())
    own.chat_template = "{{ messages }}"
    assert with_chat_format(Tokenizer(own), keep_template=True).pretrained.chat_template == own.chat_template
    assert "DSML" in with_chat_format(Tokenizer(own), keep_template=False).pretrained.chat_template
    assert with_chat_format(other, keep_template=False) is other


@pytest.mark.parametrize("markup, expected", [("｜DSML｜", "a\n\nb"), ("<tool_call>", "ab")])
def test_parts_are_paragraphs_under_any_template_of_this_format_and_no_other(tokenizer, markup, expected):
    source, messages = "{% set tag = '" + markup + "' %}{{ messages[0].content }}", [said("user", ["a", "b"])]
    assert ChatTemplate(tokenizer, source).render(messages) == [expected]
    for stored in source, {"default": source}:
        own = byte_level()
        own.chat_template = stored
        assert ChatTemplate(Tokenizer(own)).render(messages) == [expected]


def test_one_block_holds_several_calls_and_odd_values():
    tricky = "a</｜DSML｜parameter>b</｜DSML｜invoke>"
    first = written_call("deepseek_v4", "f", {"s": tricky, "i": 12, "o": ["x"]}).replace(">12<", ">twelve<")
    text = f"{first}\n{written_call('deepseek_v4', 'g', {})}".replace("</｜DSML｜tool_calls>\n<｜DSML｜tool_calls>", "")
    calls = [("f", {"s": tricky, "i": "twelve", "o": ["x"]}), ("g", {})]
    for ending in text, text[:-4], text.replace("\n</｜DSML｜invoke>\n</", "\n</"):
        reply = parsed("deepseek_v4", ending)
        assert (reply.content, values(reply)) == ("", calls)
