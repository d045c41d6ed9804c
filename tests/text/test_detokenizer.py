import random

import pytest

from octavo.text.detokenizer import Detokenizer
from octavo.text.tokenizer import Tokenizer, load_tokenizer
from tests.support import tokenizers

TEXT = "It is 21 °C in Zürich 🌤 and  東京の天気は晴れです。\n\tThe capital , \ufffd of France"


@pytest.fixture(scope="module", params=[tokenizers.byte_level, tokenizers.sentencepiece])
def tokenizer(request):
    return Tokenizer(request.param())


def pieces_of(tokenizer, prompt, completion):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, completion), detokenizer.finish()]


def test_a_prompt_may_end_at_any_token(tokenizer):
    ids = tokenizer.encode(TEXT)
    spans = tokenizer.pretrained(TEXT, return_offsets_mapping=True)["offset_mapping"]
    for cut in range(2, len(ids)):
        # From the first character that the prompt does not hold whole.
        assert "".join(pieces_of(tokenizer, ids[:cut], ids[cut:])) == TEXT[spans[cut][0] :]


def test_a_character_comes_out_whole_with_its_last_byte(tokenizer):
    emoji = tokenizer.encode("a🌤", add_special_tokens=False)[-4:]
    start = tokenizer.encode("The")
    assert pieces_of(tokenizer, start, emoji) == ["", "", "", "🌤", ""]
    assert pieces_of(tokenizer, start + emoji[:2], emoji[2:]) == ["", "🌤", ""]
    assert pieces_of(tokenizer, start, emoji[:3]) == ["", "", "", "\ufffd"]
    assert pieces_of(tokenizer, start, [*emoji[:2], 1, *emoji[2:]]) == ["", "", "", "", "🌤", ""]


def test_a_character_that_only_the_prompt_broke_stays_out(tokenizer):
    prompt = tokenizer.encode("The🌤")[:-2]
    word = tokenizer.encode("The capital")[len(tokenizer.encode("The")) :]
    assert "".join(pieces_of(tokenizer, prompt, word)) == " capital"
    assert pieces_of(tokenizer, prompt, [2]) == ["", ""]


def test_special_tokens_and_padding_ids_give_no_text(tokenizer):
    assert pieces_of(tokenizer, [5], [0, 1, 2, 5000]) == [""] * 5


def test_random_tokens_decode_as_in_transformers():
    pretrained = tokenizers.byte_level()
    tokenizer, generator = Tokenizer(pretrained), random.Random(0)
    for _ in range(200):
        ids = generator.choices(range(len(pretrained)), k=30)
        assert "".join(pieces_of(tokenizer, [1], ids)) == pretrained.decode(ids, skip_special_tokens=True)


def test_a_folder_without_a_sound_tokenizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"has none of tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        load_tokenizer(tmp_path)
