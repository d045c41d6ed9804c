import functools
import gc
import json
import pickle
import random
import re
import sys
import time

import numpy as np
import pytest

from octavo import SamplingParams
from octavo.structured_outputs import MAX_CHOICES, MAX_REGEX_CHARACTERS, MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH
from octavo.text import lark
from octavo.text.grammars import Grammars, Matchers, ToolChoice
from octavo.text.replies import ReplyFormat, dsml_calls, xml_grammar
from octavo.text.replies.format import CALL_FORMS
from octavo.text.tokenizer import Tokenizer
from tests.support.processes import ROOT
from tests.support.replies import parse, tool, written_call
from tests.support.tokenizers import byte_level, sentencepiece

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SIZE, EOS = 397, 2  # beyond the tokenizers, and no multiple of 32
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n\n", ">{", "k>\n", '"}', "\n</parameter>\n"]
TURN = "<|im_start|>assistant\n"
OPEN, CLOSED = TURN + "<think>\n", TURN + "<think>\n\n</think>\n\n"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "unit": {"enum": ["°C", "°F", None]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}/\\d$"},
        "wet": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "route": {"$ref": "#/$defs/stop"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"next": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 1}},
            "additionalProperties": False,
        }
    },
}
TOOLS = [{"type": "function", "function": {"name": "get", "parameters": SCHEMA}}, {"function": {"name": "get_time"}}]


class Model:
    """Draws at random under the masks."""

    def __init__(self, pretrained, form=None):
        self.tokenizer = Tokenizer(pretrained)
        self.format = ReplyFormat(self.tokenizer, True, CALL_FORMS.get(form))
        self.grammars = Grammars(self.format, frozenset({EOS}))
        self.matchers = Matchers(self.tokenizer, SIZE, frozenset({EOS}))
        self.bytes = [self.tokenizer.token_bytes(token) for token in range(SIZE)]
        # Tokens that close something are likelier, so that walks end.
        self.weights = [40 if re.search(rb'["}\]]|</', data) or not data else 1 for data in self.bytes]

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def compile(self, structured_outputs=None, prompt=CLOSED, stops=(), chat=True, tool_choice=None):
        params = SamplingParams(structured_outputs=structured_outputs)
        grammar = self.grammars.compile(params, self.ids(prompt), stops, chat=chat, tool_choice=tool_choice)
        return self.matchers.compile(pickle.loads(pickle.dumps(grammar)))

    def walk(self, following, rng):
        tokens = []
        while EOS not in tokens:
            assert len(tokens) < 3000, self.text(tokens[:200])
            options = allowed(following)[0]
            tokens += rng.choices(options, [self.weights[token] for token in options])
            following.advance(tokens[-1:])
        assert following.error is None
        return tokens

    def text(self, tokens):
        return b"".join(self.bytes[token] for token in tokens).decode(errors="replace")

    def accepts(self, following, text):
        tokens = [*self.ids(text), EOS]
        return following.fill(np.empty((len(tokens) + 1, -(-SIZE // 32)), np.int32), tokens) == len(tokens)


@functools.cache
def model_of(form=None):
    pretrained = byte_level()
    pretrained.add_tokens(ADDED + ["</｜DSML｜parameter>\n"] * (form == "deepseek_v4"))
    return Model(pretrained, form)


def allowed(following, drafts=()):
    masks = np.full((len(drafts) + 1, -(-SIZE // 32)), 0x55555555, np.int32)
    following.fill(masks, drafts)
    return [np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist() for row in masks]


PATTERN = r'(é|東京|"/\\)+\d{2,3}( [a-f]+\n)?'
CHOICES = ["yes", "yes, but", 'a "b"\n\\', "🌤", "/a|b/", ""]
KINDS = {
    "json": (SCHEMA, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "json_object": (True, lambda text: isinstance(json.loads(text), dict)),
    "regex": (PATTERN, lambda text: re.fullmatch(PATTERN, text)),
    "choice": (CHOICES, lambda text: text in CHOICES),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_every_walk_under_the_masks_is_valid(kind, family):
    model, rng = model_of() if family == "byte_level" else Model(sentencepiece()), random.Random(0)
    wanted, is_valid = KINDS[kind]
    start, texts = model.compile({kind: wanted}), set()
    for _ in range(20):
        tokens = model.walk(start(), rng)
        assert all(model.bytes[token] for token in tokens[:-1])  # neither special nor padding
        text = model.text(tokens)
        assert is_valid(text), text
        texts.add(text)
    assert len(texts) > 1


def test_what_is_valid_is_allowed_and_white_space_is_bounded():
    model = model_of()
    following = model.compile({"json": json.dumps(SCHEMA)})()
    value = {"city": "Zürich", "days": 12, "unit": None, "route": {"next": [{}]}}
    for style in ({}, {"indent": 4}, {"separators": ",:"}):
        assert model.accepts(following, json.dumps(value, ensure_ascii=False, **style))
    for text in ('{"city": "a", "days": 15}', '{"city": "a"}', '{"city": "a",\n\n\n"days": 1}'):
        assert not model.accepts(following, text)
    assert all(model.accepts(model.compile({"choice": CHOICES})(), choice) for choice in CHOICES)


@pytest.mark.parametrize("prompt", [OPEN, TURN])
def test_the_grammar_starts_where_the_parser_ends_the_thinking(prompt):
    model, rng = model_of(), random.Random(1)
    start, thoughts = model.compile({"json": SCHEMA}, prompt), 0
    for _ in range(20):
        following = start()
        first = model.ids("<think>") if prompt == TURN and rng.random() < 0.7 else []
        following.advance(first)
        reply = parse(model.format.parser(model.ids(prompt)), [model.text(first + model.walk(following, rng))])
        jsonschema.validate(json.loads(reply.content), SCHEMA)
        thoughts += bool(reply.reasoning)
    assert thoughts > 5


def test_the_end_of_the_thinking_and_the_answer_in_one_step():
    model = model_of()
    start = model.compile({"json_object": True}, OPEN)
    [close], [brace], [quote] = model.ids("</think>"), model.ids("{"), model.ids('"')
    following = start()
    thinking, gap, inside = allowed(following, [close, brace])
    assert set(thinking) == {token for token, data in enumerate(model.bytes) if data not in (b"", b"\xff")}
    assert {model.bytes[token] for token in gap} == {b"{", b"\n", b"\n\n"}
    assert quote in inside and brace not in inside
    following.advance([close, brace])
    assert allowed(following) == [inside]
    # The tag may be spelled in pieces, but no piece runs on into the answer.
    following = start()
    following.advance(model.ids("a <</thin"))
    assert model.accepts(following, "k>\n\n{}") and not model.accepts(following, "k>\n\n\n{}")
    assert model.ids(">{")[0] not in allowed(following, model.ids("k"))[1]


def test_a_prompt_without_a_template_starts_the_answer_at_once():
    model = model_of()
    following = model.compile({"json_object": True}, "What is <think> for?", chat=False)()
    assert allowed(following) == [model.ids("{")]


def test_drafts_get_the_masks_of_single_steps_and_leave_no_trace():
    model, rng = model_of(), random.Random(2)
    start = model.compile({"json": SCHEMA}, OPEN)
    for _ in range(8):
        tokens, plain, expected = [*model.walk(start(), rng), EOS, EOS], start(), []
        for token in tokens:
            expected += allowed(plain)
            plain.advance([token])
        following, at = start(), 0
        while at < len(tokens) - 1:
            drafts = tokens[at:-1][: rng.randrange(6)]
            assert allowed(following, drafts) == expected[at : at + len(drafts) + 1]
            accepted = rng.randint(0, len(drafts))
            wrong = rng.choice([-1, SIZE, *set(range(SIZE)) - set(expected[at + accepted])])
            rows = allowed(following, [*drafts[:accepted], wrong, EOS])
            assert rows[:-2] == expected[at : at + accepted + 1] and len(rows[-2]) == len(rows[-1]) >= SIZE
            following.advance(tokens[at : at + accepted + 1])
            at += accepted + 1
        assert following.error is None


def test_stop_tokens_are_allowed_where_the_answer_may_end():
    model = model_of()
    [a], [dot] = model.ids("a"), model.ids(".")
    following = model.compile({"regex": "a{1,2}"}, stops=[1, dot])()
    ends = sorted([1, EOS, dot])
    assert allowed(following, [a, a, EOS, EOS]) == [[a], sorted([*ends, a]), ends, ends, ends]
    assert allowed(following, [a, 1])[2] == ends


def test_a_failure_within_the_reply_leaves_only_the_end():
    model = model_of()
    start = model.compile({"regex": "a{1,2}"})
    following = start()
    following.advance(model.ids("b"))
    assert following.error and allowed(following, [EOS]) == [[EOS], [EOS]]
    assert model.accepts(start(), "aa")


@pytest.mark.parametrize("form", ["qwen3_xml", "hermes", "llama3_json", "deepseek_v4"])
class TestToolChoice:
    def calls(self, model, choice, walks):
        start, rng = model.compile(prompt=OPEN, tool_choice=choice), random.Random(3)
        for _ in range(walks):
            text = model.text(model.walk(start(), rng))
            reply = parse(model.format.parser(model.ids(OPEN), TOOLS), [text])
            assert reply.calls and not reply.content, text
            for name, arguments, complete in reply.calls:
                assert complete, text
                jsonschema.validate(json.loads(arguments), SCHEMA if name == "get" else {"const": {}})
            yield tuple(name for name, _, _ in reply.calls)

    def test_required(self, form):
        model = model_of(form)
        walked = set(self.calls(model, ToolChoice(TOOLS), 15))
        # Where a quote ends the name, the walks' taste for closing tokens rarely reaches the longer one.
        assert ("get",) in walked and (("get_time",) in walked or form == "deepseek_v4")
        arguments = {"city": "a<b\n", "days": 3, "unit": "°C", "code": "AB/1", "wet": True, "note": None, "route": {}}
        call = written_call(form, "get", arguments)
        following = model.compile(tool_choice=ToolChoice(TOOLS))()
        assert model.accepts(following, call) and not model.accepts(following, "Hello")
        assert model.accepts(following, written_call(form, "get_time", {}))
        both = f"{call}\n{call}".replace("</｜DSML｜tool_calls>\n<｜DSML｜tool_calls>\n", "")  # one block holds them
        assert model.accepts(following, both) == (form != "llama3_json")
        assert not model.accepts(model.compile(tool_choice=ToolChoice(TOOLS, parallel=False))(), both)

    def test_by_name(self, form):
        assert set(self.calls(model_of(form), ToolChoice(TOOLS, name="get"), 25)) == {("get",)}

    def test_a_call_or_a_structured_answer(self, form):
        model, choice = model_of(form), ToolChoice(TOOLS, required=False)
        assert model.grammars.compile(SamplingParams(), [1], chat=True, tool_choice=choice) is None
        following = model.compile({"json": SCHEMA}, tool_choice=choice)()
        assert model.accepts(following, '{"city": "Lima", "days": 1}')
        assert model.accepts(following, written_call(form, "get", {"city": "Lima", "days": 1}))
        assert not model.accepts(following, "{}")


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    model, tools = model_of("qwen3_xml"), [tool("f", ["a"], a={"type": "array", "uniqueItems": True})]
    assert model.accepts(model.compile(tool_choice=ToolChoice(tools))(), written_call("qwen3_xml", "f", {"a": [1]}))
    tools[0]["function"]["strict"] = True
    with pytest.raises(ValueError, match=r"tool_choice.*uniqueItems"):
        model.compile(tool_choice=ToolChoice(tools))


@pytest.mark.parametrize(
    ("form", "choice", "cause"),
    [
        (None, ToolChoice(TOOLS), "no known form"),
        ("hermes", ToolChoice([]), "no tools"),
        ("hermes", ToolChoice(TOOLS, name="put"), "no tool named 'put'"),
        ("qwen3_xml", ToolChoice([tool("f", **{"a>": {}})]), "cannot spell"),
        ("qwen3_xml", ToolChoice([tool("f", a={"type": "string", "maxLength": "1})/"})]), "must be integers"),
    ],
)
def test_a_tool_choice_that_cannot_be_met(form, choice, cause):
    with pytest.raises(ValueError, match=f"tool_choice.*{cause}"):
        model_of(form).compile(tool_choice=choice)


@pytest.fixture
def slow_down(monkeypatch):
    """On a clock that otherwise stands still, makes each call of a function take `seconds`."""
    spent = []
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))

    def patch(owner, name, seconds, collecting=False):
        original = getattr(owner, name)

        def slow(*args, **options):
            if collecting:
                gc.collect()
            spent.append(seconds)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, slow)
        return spent

    gc.disable()  # so that the only collections are those that a test asks for
    yield patch
    gc.enable()


def test_writing_a_grammar_has_a_deadline(slow_down):
    model = model_of("qwen3_xml")
    slow_down(lark.Rules, "add", lark.MAX_WRITING_SECONDS / 4)
    with pytest.raises(ValueError, match=r"tool_choice.*to write"):
        model.compile(tool_choice=ToolChoice(TOOLS))


@pytest.mark.parametrize(("form", "writer"), [("qwen3_xml", xml_grammar), ("deepseek_v4", dsml_calls)])
def test_the_deadline_holds_among_the_alternatives_of_one_parameter(form, writer, slow_down):
    model, parameters = model_of(form), {"properties": {"a": {"anyOf": [{"const": str(n)} for n in range(100)]}}}
    spent = slow_down(writer, "string_terminal", 0.4 * lark.MAX_WRITING_SECONDS)
    with pytest.raises(ValueError, match="to write"):
        model.compile(tool_choice=ToolChoice([{"function": {"name": "f", "parameters": parameters}}]))
    assert len(spent) == 3


def test_collecting_garbage_does_not_count_as_writing(slow_down):
    model = model_of()
    spent = slow_down(lark.Rules, "terminal", 1.5 * lark.MAX_WRITING_SECONDS, collecting=True)
    assert model.accepts(model.compile({"regex": "a"})(), "a") and spent


@pytest.mark.parametrize("collecting", [False, True])
def test_a_slow_mask_fails_the_reply_unless_garbage_was_collected(collecting, slow_down):
    model = model_of()
    following = model.compile({"regex": "a"})()
    slow_down(np, "frombuffer", 1.5, collecting)
    assert allowed(following) == [model.ids("a") if collecting else [EOS]]
    assert following.error is None if collecting else "take more than" in following.error


def test_a_quick_mask_does_not_use_up_the_excuse(slow_down):
    model = model_of()
    following = model.compile({"regex": "a"})()
    gc.collect()
    allowed(following)
    slow_down(np, "frombuffer", 1.5, collecting=True)
    assert allowed(following) == [model.ids("a")] and following.error is None


@pytest.mark.parametrize(("seconds", "collecting", "fails_at"), [(0.11, False, 11), (0.11, True, 12), (60, True, 2)])
def test_slow_masks_add_up_and_collections_excuse_only_one(seconds, collecting, fails_at, slow_down):
    model = model_of()
    following = model.compile({"regex": "a"})()
    slow_down(np, "frombuffer", seconds, collecting)
    assert [allowed(following) for _ in range(fails_at)] == [[model.ids("a")]] * (fails_at - 1) + [[[EOS]]]
    assert "take more than" in following.error


def test_the_time_between_masks_does_not_count(slow_down):
    model = model_of()
    following = model.compile({"regex": "aa"})()
    spent = slow_down(following, "advance", 60)
    following.advance(model.ids("a"))
    assert allowed(following) == [model.ids("a")] and spent


def nested(depth, width=1):
    return functools.reduce(lambda inner, _: {"anyOf": [inner] * width}, range(depth), {})


CHAIN = {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(15000)} | {"15000": {}}, "$ref": "#/$defs/0"}
REFUSED = [
    ({"json": "{"}, "not valid JSON"),
    ({"json": "[" * 100_000}, "nested more than"),
    ({"json": nested(MAX_SCHEMA_DEPTH // 2)}, "nested more than"),
    ({"json": nested(40, width=2)}, "keys and values"),
    ({"json": {"title": "a" * MAX_SCHEMA_CHARACTERS}}, "longer than"),
    ({"json": {"const": float("nan")}}, "a JSON value"),
    ({"json": {"const": "\ud800"}}, "a JSON value"),
    ({"json": {"const": 10**5000}}, "digits"),
    ({"json": {"type": "text"}}, "text"),
    ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
    ({"json": {"$ref": "other.json"}}, "other.json"),
    ({"json": {"$ref": "#"}}, "no text matches"),
    ({"json": CHAIN}, "nested too deeply"),  # overflows the compiler's stack
    ({"regex": r"(?i)" + r"[\s\S]" * 1300}, "more than 1 s"),
    ({"json": {"patternProperties": {"a?" * 5000: {}}}}, "longer than 8192 characters each"),
    ({"regex": "(?=a)a"}, "look-around"),
    ({"regex": "a" * (MAX_REGEX_CHARACTERS + 1)}, "a string of 1 to"),
    ({"choice": "ab"}, "a list"),
    ({"choice": ["a"] * (MAX_CHOICES + 1)}, "a list"),
]


@pytest.mark.parametrize(("wanted", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusals_name_their_cause(wanted, cause):
    with pytest.raises(ValueError, match=f"structured_outputs.*{cause}") as refused:
        model_of().compile(wanted)
    assert len(str(refused.value)) < 500 and "rule_" not in str(refused.value)


def test_the_deepest_schema_that_is_allowed_compiles():
    depth = MAX_SCHEMA_DEPTH - 1
    schema = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {"const": 1})
    assert model_of().accepts(model_of().compile({"json": schema})(), "[" * depth + "1" + "]" * depth)


def test_params_keep_a_private_copy_and_refuse_min_tokens():
    schema = {"enum": [1]}
    params = SamplingParams(structured_outputs={"json": schema, "regex": None})
    schema["enum"].append(2)
    assert params.structured_outputs == {"json": {"enum": [1]}}
    with pytest.raises(ValueError, match="min_tokens"):
        SamplingParams(structured_outputs={"regex": "a"}, min_tokens=1)


def test_without_llguidance_only_grammars_are_refused(monkeypatch):
    model = model_of()
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert model.grammars.compile(SamplingParams(), [1], chat=False) is None
    with pytest.raises(ValueError, match="pip install llguidance"):
        model.compile({"json_object": True})
    for path in (ROOT / "src").rglob("*.py"):
        assert not re.search("^(import|from) llguidance", path.read_text(encoding="utf-8"), re.MULTILINE), path
