"""Small tokenizers of each kind that a GGUF file can name."""

import json

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

# As the tokenizer.json of Llama 3, Qwen2, Mistral NeMo and Phi-4-mini have them.
LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "llama-bpe": LLAMA,
    "dbrx": LLAMA,
    "qwen2": LLAMA.replace("{1,3}", ""),
    "tekken": GPT_4O.replace("{1,3}", "").replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", ""),
    "gpt-4o": GPT_4O,
}
KINDS = ["gpt-2", "smollm", *PATTERNS, "pieces-llama", "pieces-mistral", "pieces-gemma"]


def plain_bytes():
    """A tokenizer.json in which a letter's id is its byte."""
    letters = [chr(code) for code in range(33, 127)]
    others = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(letters))
    tokens = [*others[:33], *letters, *others[33:], "<s>", "</s>", "<|end|>", "ZZ"]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("Z", "Z")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>", "<|end|>"])
    return json.loads(tokenizer.to_str())


def set_stages(tokenizer, kind):
    mark = normalizers.Replace(" ", "▁")
    if kind == "pieces-llama":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    elif kind == "pieces-mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "pieces-gemma":
        tokenizer.normalizer = mark
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        cuts = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
        if kind in PATTERNS:
            cuts = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, last])


def trained(kind, texts):
    """It learns its merges across the cuts that it then makes, so that wrong cuts show."""
    is_pieces = kind.startswith("pieces")
    options = {"unk_token": "<unk>", "byte_fallback": True} if is_pieces else {}
    learner = Tokenizer(models.BPE())
    if is_pieces:
        learner.normalizer = normalizers.Replace(" ", "▁")
        start = {"special_tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    else:
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        start = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=380, show_progress=False, **start)
    learner.train_from_iterator([*texts[:2], "th"], trainer)
    learned = json.loads(learner.to_str())["model"]

    merges = [tuple(merge) for merge in learned["merges"]]
    ignores = kind in ("llama-bpe", "tekken")
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, ignore_merges=ignores, **options))
    set_stages(tokenizer, kind)
    tokenizer.add_special_tokens(["<s>", "<|end|>"])
    tokenizer.add_tokens(["<think>"])
    if is_pieces or ignores:
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return tokenizer
