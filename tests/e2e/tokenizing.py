"""Seeded text, and small tokenizers trained on it, each put together as a family's own is."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

SAMPLES = (
    "the a of model weights THE Model don't I'LL we've it'\u017f 'Tis naïve café cafe\u0301 "
    "Straße HTTPServer camelCase модель Жизнь μοντέλο نموذج وَزْن מודל मॉडल क़िला "
    "模型的权重。 モデル ｶﾞ "
    "모델 \u1106\u1169 แบบจำลอง Tiếng e\u0302\u0323 ﬁn Å \u212b 👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f "
    "\U0001d518 7 42 2024 1234567 3.14 ٣٤٥ ½ Ⅷ ² "
    "... ?! — “so” ▁ ▁▁x x=[1,2]; f(x){ }//c </a> a_b->c \\n "
    "#!/bin/sh ==== \0 \x1b[0m \x7f \xad \ufeff \ufffd \U0010ffff "
    "<s> </s> <|end|> <|end <|end|>of <|user|> <tag> <mask>"
)
WORDS = SAMPLES.split(" ")
GAPS = [" "] * 12 + ["", "", "  ", "    ", "\n", "\n\n", "\n\n\n", "\t", "\r\n", " \n ", "\n    "]
GAPS += list("\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000")

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CAPITALS, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}*{SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}+{SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def prose(seed, words):
    """Many scripts, code, special tokens and odd whitespace."""
    dice = random.Random(seed)
    return "".join(dice.choice(WORDS) + dice.choice(GAPS) for _ in range(words))


def split_bytes(words, behavior="isolated", invert=False):
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(words), behavior, invert), spell])


def special(text, **options):
    return AddedToken(text, **{"special": True, "normalized": False, **options})


MARK_SPACES = normalizers.Replace(" ", "▁")
LLAMA2 = {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])}
GPT2_WORDS = pre.ByteLevel(add_prefix_space=False)
FAMILIES = {
    "gpt2": {"bytewise": GPT2_WORDS, "template": None},
    "smollm2": {"bytewise": pre.Sequence([pre.Digits(True), GPT2_WORDS]), "template": None},
    "llama3": {"bytewise": split_bytes(LLAMA3_WORDS), "ignore_merges": True},
    "qwen": {
        "normalizer": normalizers.NFC(),
        "bytewise": split_bytes(LLAMA3_WORDS.replace("{1,3}", "")),
        "template": None,
    },
    "tekken": {"bytewise": split_bytes(TEKKEN_WORDS), "ignore_merges": True},
    "phi4": {
        "bytewise": split_bytes(LLAMA3_WORDS, "removed", invert=True),
        "added": [special("<|end|>", lstrip=True, rstrip=True)],
    },
    "llama2": LLAMA2,
    "mistral": {"pieces": pre.Metaspace(prepend_scheme="first", split=False)},
    "phi3": LLAMA2 | {"added": [special("<|end|>", rstrip=True), special("</s>", normalized=True)]},
    "gemma": {
        "normalizer": MARK_SPACES,
        "pieces": pre.Split(" ", "merged_with_previous"),
        "added": [AddedToken(text, normalized=False) for text in ["\n", "\n\n", "▁▁", "<tag>"]],
    },
}


def train(normalizer=None, bytewise=None, pieces=None, added=(), template="<s> $A", **model):
    """`bytewise` is a byte-level pre-tokenizer; the SentencePiece kind may have `pieces`."""
    if bytewise is None:
        model = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | model
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, bytewise or pieces
    alphabet = (
        {"initial_alphabet": pre.ByteLevel.alphabet()} if bytewise else {"limit_alphabet": 90}
    )
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False, **alphabet
    )
    tokenizer.train_from_iterator((prose(-seed, 12) for seed in range(1, 150)), trainer)

    file = json.loads(tokenizer.to_str())
    vocabulary = file["model"]["vocab"]
    if model.get("byte_fallback"):
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    if model.get("ignore_merges"):  # leaves words that no merge leads to
        del file["model"]["merges"][-100:]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens([special("<|end|>"), special("<|end|>of"), special("<|user|>"), *added])
    steps = [processors.ByteLevel()] if bytewise else []
    if template:
        steps.append(processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)]))
    tokenizer.post_processor = processors.Sequence(steps)
    return tokenizer


@cache
def tokenizer_of(family):
    return train(**FAMILIES[family])


def sequences(tokenizer, text, length):
    """What the manual says that `text` is cut into."""
    opening = tokenizer.encode("").ids
    rows = [list(opening)]
    for token in tokenizer.encode(text, add_special_tokens=False).ids:
        if rows[-1] != opening or [token] != opening:
            rows[-1].append(token)
        if len(rows[-1]) == length:
            rows.append(list(opening))
    return rows[:-1]
