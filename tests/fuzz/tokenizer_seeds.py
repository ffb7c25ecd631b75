"""Tiny tokenizers that between them have every part, each followed by a zero byte and some text."""

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

TEXT = "ab  a<s> 12\ne\u0301 <l> b語"
TOKENS = ["<unk>", "<s>", "a", "b", "ab", "▁", "▁ab", "Ġ", "Ġa", "<0x0A>"]
MERGES = [("a", "b"), ("▁", "ab"), ("Ġ", "a")]
SPACES = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
WORDS = Regex(r"(?i:'s)|[^\r\p{L}]?\p{L}{1,3}|\s+(?!\S)")


def files():
    for normalizer, pre_tokenizer in (
        (normalizers.Sequence(SPACES), None),
        (None, pre.Metaspace(prepend_scheme="first")),
        (None, pre.Sequence([pre.Digits(True), pre.ByteLevel()])),
        (normalizers.Replace(Regex(r"\d+"), ""), pre.Split(WORDS, "merged_with_next")),
    ):
        vocabulary = {token: number for number, token in enumerate(TOKENS)}
        tokenizer = Tokenizer(models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.add_tokens([AddedToken("<l>", lstrip=True, rstrip=True)])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        yield f"{tokenizer.to_str()}\0{TEXT}".encode()
