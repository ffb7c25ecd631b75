"""wring's tokens are those of Hugging Face's `tokenizers`."""

import json

import pytest
from batches import assert_mentions, read, refusal
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizing import FAMILIES, prose, sequences, special, tokenizer_of, train

TOKENS = "input_ids:int64:-1,-1"
STARTS = ["", " ", "  ", "\n", "▁", "<|user|>", "<|end|> \n", " </s>", "7"]


@pytest.fixture
def record(tmp_path):
    """record(tokenizer, text) saves both, the text as JSON, which keeps its carriage returns."""

    def write(tokenizer, text="some text"):
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.to_str()
        (tmp_path / "tokenizer.json").write_text(tokenizer)
        (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
        return tmp_path / "text.jsonl"

    return write


def rows_of(path, **options):
    return read(path, TOKENS, model=".", **options).joined("inputs/input_ids").tolist()


def assert_same_tokens(record, tokenizer, words, saved=None):
    text = prose(0, words)
    path = record(saved or tokenizer, text)
    assert rows_of(path, sequence_length=64) == sequences(tokenizer, text, 64)
    for seed, start in enumerate(STARTS):
        text = start + "the" + prose(seed, 10)
        assert rows_of(record(saved or tokenizer, text)) == [tokenizer.encode(text).ids]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(record, family):
    assert_same_tokens(record, tokenizer_of(family), 50_000)  # long enough to be cut in passages


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
OTHERS = {
    **{
        f"{behavior}-{invert}": {"pieces": pre.Split(Regex(r"[\s\d]|e\."), behavior, invert)}
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
    **{form: {"normalizer": getattr(normalizers, form)()} for form in ("NFD", "NFKC", "NFKD")},
    **{
        scheme: {"pieces": pre.Metaspace(prepend_scheme=scheme, split=True)}
        for scheme in ("always", "first", "never")
    },
    "runs of digits": {"bytewise": pre.Sequence([pre.Digits(False), pre.ByteLevel()])},
    "replace": {"normalizer": normalizers.Replace(Regex(r"\s{2,}"), " ")},
    "fused unknowns": {"byte_fallback": False},
    "unknowns": {"byte_fallback": False, "fuse_unk": False},
    "no unknown": {"byte_fallback": False, "unk_token": None},
    "spaces in stripped spaces": {
        "added": [special("<mask>", lstrip=True, rstrip=True), AddedToken("\n", normalized=False)]
    },
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_options_of_those_parts(record, name):
    assert_same_tokens(record, train(**OTHERS[name]), 3000)


def test_older_spellings_and_keys_that_change_no_token(record):
    file = json.loads(tokenizer_of("mistral").to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    file["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    del file["model"]["type"], file["model"]["ignore_merges"]
    file["added_tokens"][-1]["id"] = 5000
    tokenizer = Tokenizer.from_str(json.dumps(file))
    file["truncation"] = {"max_length": 8, "strategy": "LongestFirst", "stride": 0}
    assert_same_tokens(record, tokenizer, 3000, saved="\ufeff" + json.dumps(file))


def test_a_closing_token_ends_every_sequence(record):
    tokenizer = train(template="<s> $A </s>")
    text = prose(0, 300).replace("<s>", "")
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    rows = rows_of(record(tokenizer, text), sequence_length=32)
    tokenizer.enable_truncation(32)
    assert rows[0] == tokenizer.encode(text).ids
    assert rows == [[1, *tokens[at - 30 : at], 2] for at in range(30, len(tokens) + 1, 30)]


def split_by(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        ("version", "2.0", "version 2.0"),
        ("novelty", 1, "this key"),
        ("model.type", "Unigram", "'Unigram'"),
        ("model.dropout", 0.1, "at random"),
        ("model.end_of_word_suffix", "</w>", "parts of words"),
        ("model.novelty", True, "this key"),
        ("model.merges", [["a", "nowhere"]], "the vocabulary lacks"),
        ("normalizer", {"type": "Precompiled"}, "'Precompiled'"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "Strip"}]}, "[0]: wring"),
        ("pre_tokenizer", {"type": "Whitespace"}, "'Whitespace'"),
        ("pre_tokenizer", split_by(r"\w+"), r"`\w`"),
        ("pre_tokenizer", split_by(r"\p{Han}"), r"`\p{Han}`"),
        ("pre_tokenizer", split_by(r"\p{N}{1,3}+"), "`}+`"),
        ("pre_tokenizer", split_by(r"\s+$"), "`$`"),
        ("pre_tokenizer", split_by("[a-z&&[^e]]"), "`&&`"),
        ("pre_tokenizer", split_by("(?m:.)"), "`(?m:`"),
        ("pre_tokenizer", split_by("a*"), "the empty string"),
        ("pre_tokenizer", split_by("(a"), "parenthesis"),
        ("post_processor", {"type": "RobertaProcessing"}, "'RobertaProcessing'"),
        ("added_tokens", [{"content": "a", "single_word": True}], "[0].single_word"),
    ],
)
def test_what_is_not_honoured_is_named(record, place, value, named):
    part = file = json.loads(tokenizer_of("gpt2").to_str())
    *outer, key = place.split(".")
    for name in outer:
        part = part[name]
    part[key] = value
    message = refusal(record(json.dumps(file)), TOKENS, model=".")
    assert_mentions(message, f"tokenizer.json: {place}", named)


def test_a_file_that_did_not_arrive_whole(record):
    half = record(tokenizer_of("gpt2").to_str()[:5000])
    assert_mentions(refusal(half, TOKENS, model="."), "tokenizer.json", "download it again")
    pointer = record("version https://git-lfs.github.com/spec/v1\n")
    assert_mentions(refusal(pointer, TOKENS, model="."), "tokenizer.json", "git lfs pull")
    (pointer.parent / "tokenizer.json").unlink()
    assert_mentions(refusal(pointer, TOKENS, model="."), "no ./tokenizer.json", "save_pretrained")
