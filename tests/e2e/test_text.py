"""Text as a source of samples."""

import gzip
import json
import os
import resource

import numpy as np
import onnxruntime
import pytest
from batches import PROGRAM, assert_mentions, read, refusal
from checkout import SANITIZER
from job import Job
from tokenizing import prose, sequences, tokenizer_of

TOKENS = "input_ids:int64:-1,-1"
LLAMA = tokenizer_of("llama3")
DOCUMENTS = ["the " + prose(seed, 150).replace("\r", "").replace("\0", "") for seed in range(4)]
TEXT = "\n\n".join(DOCUMENTS)
ROWS = sequences(LLAMA, TEXT, 16)


@pytest.fixture
def save(tmp_path):
    """save(name, content) writes text, bytes or JSON records, beside a tokenizer."""
    LLAMA.save(str(tmp_path / "tokenizer.json"))

    def write(name, content=TEXT):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def rows_of(path, **options):
    batches = read(path, TOKENS, **{"model": ".", "sequence_length": 16, **options})
    return batches.joined("inputs/input_ids").tolist()


def refusal_of(path, inputs=TOKENS, **options):
    return refusal(path, inputs, model=".", **options)


LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
SAVED = {
    "plain.txt": TEXT,
    "wiki.test.raw": TEXT,
    "notepad.TXT": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac.txt": TEXT.replace("\n", "\r"),
    "powershell.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big_endian.txt": ("\ufeff" + TEXT).encode("utf-16-be"),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "records.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "gaps.jsonl": [{"text": ""}, DOCUMENTS[0], {"text": None}, *DOCUMENTS[1:]],
    "c4-train.json.gz": gzip.compress(LINES.encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_however_it_was_saved(save, name):
    assert rows_of(save(name, SAVED[name])) == ROWS


def test_a_folder_is_its_files_in_order(save, tmp_path):
    save("corpus/10.txt", DOCUMENTS[0])
    save("corpus/2.txt", "")
    save("corpus/3/a.jsonl", [{"body": text, "text": 1} for text in DOCUMENTS[1:3]])
    save("corpus/4.txt.gz", gzip.compress(DOCUMENTS[3].encode()))
    for stray in (".hidden.txt", "README.md", "dataset_info.json"):
        save(f"corpus/{stray}", "no")
    (tmp_path / "corpus/3/loop").symlink_to(tmp_path / "corpus")
    assert rows_of(tmp_path / "corpus", field="body") == ROWS
    log = read(tmp_path / "corpus", TOKENS, model=".", field="body").output
    assert_mentions(log, "not README.md, dataset_info.json")


def test_a_limit_draws_the_sequences_that_it_would_draw_from_arrays(save, tmp_path):
    np.savez(tmp_path / "tokens.txt.npz", input_ids=ROWS)
    for limit, seed in [(1, 0), (7, 0), (7, 1), (len(ROWS) + 1, 0)]:
        drawn = read(tmp_path / "tokens.txt.npz", TOKENS, limit=limit, seed=seed)
        expected = drawn.joined("inputs/input_ids").tolist()
        assert rows_of(save("a.txt"), limit=limit, seed=seed) == expected


def test_the_first_token_is_not_doubled(save):
    rows = rows_of(save("chat.txt", "<s>the model" * 40))
    assert {row[0] for row in rows} == {1} and 1 not in {row[1] for row in rows}


def test_the_length_follows_the_model_and_the_text(save):
    def shape(path, inputs=TOKENS):
        return read(path, inputs, model=".").joined("inputs/input_ids").shape

    path = save("a.txt")
    assert shape(path) == (len(sequences(LLAMA, TEXT, 512)), 512)
    assert shape(path, "input_ids:int32:1,16") == (len(ROWS), 16)
    assert_mentions(refusal_of(path, "input_ids:int32:1,16", sequence_length=8), "takes 16 tokens")
    short = save("short.txt", "the model")
    count = len(LLAMA.encode("the model"))
    assert shape(short) == (1, count)
    assert_mentions(refusal_of(short, sequence_length=16), f"has {count} tokens", "more text")
    save("config.json", [{"n_positions": 16}])
    assert shape(path) == (len(ROWS), 16)
    assert_mentions(refusal_of(path, sequence_length=17), "config.json", "up to 16")


def test_the_other_inputs_of_a_language_model(save):
    inputs = ["ids:int32:-1,-1", "attention_mask:bool:-1,-1", "position_ids:int64:-1,-1"]
    inputs += ["past_key_values.0.key:float32:-1,2,-1,4"]
    options = {"model": ".", "sequence_length": 16, "batch_size": 3}
    batches = read(save("a.txt"), inputs, **options)
    assert batches.joined("inputs/ids").tolist() == ROWS
    assert batches.joined("inputs/attention_mask").tolist() == [[True] * 16] * len(ROWS)
    assert batches.joined("inputs/position_ids").tolist() == [list(range(16))] * len(ROWS)
    assert batches.each("inputs/past_key_values.0.key")[0].shape == (3, 2, 0, 4)

    inputs.append("token_type_ids:int64:-1,-1")
    message = refusal(save("a.txt"), inputs, array="ids:input_ids", **options)
    assert_mentions(message, "`token_type_ids: 0`")
    batches = read(save("a.txt"), inputs, constant="token_type_ids:0", **options)
    assert batches.joined("inputs/token_type_ids").shape == (len(ROWS), 16)


def test_the_tokenizer_of_an_export_is_above_its_onnx_folder(save):
    assert rows_of(save("a.txt"), model=save("onnx/model.onnx", "")) == ROWS


CHAT = [{"messages": [{"role": "user", "content": "Hello"}]}]
UNREADABLE = {
    "chat.jsonl": (CHAT, {}, ["chat.jsonl:1", "apply_chat_template(record['messages']"]),
    "named_chat.jsonl": (CHAT, {"field": "messages"}, ["apply_chat_template"]),
    "train.parquet": (b"PAR1\0", {}, ["pandas.read_parquet(FILE).to_json("]),
    "rows.csv": ("text\nthe model\n", {}, ["pandas.read_csv(FILE).to_json("]),
    "list.json": ('[\n{"text": "a"}\n]', {}, ["pandas.read_json(FILE).to_json("]),
    "other.jsonl": (["a", {"Text": "b"}], {}, ["other.jsonl:2", "`field`", "mean 'Text'?"]),
    "numbers.jsonl": ([{"text": 1}], {}, ["'text' holds a JSON number"]),
    "cut.jsonl": ('"a"\n\n{"text": "b', {}, ["cut.jsonl:3", "not valid JSON"]),
    "latin.txt": ("a\ncafé au lait".encode("latin-1"), {}, ["latin.txt:2", "save it as UTF-8"]),
    "unmarked.txt": ("the model".encode("utf-16-le"), {}, ["save it as UTF-8"]),
    "cut.txt": ("the model".encode("utf-16")[:-1], {}, ["UTF-16 text is damaged"]),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\n", {}, ["git lfs pull"]),
    "empty.txt": ("", {}, ["there is no text"]),
    "field.txt": (LINES, {"field": "text"}, ["`field` is for JSON lines"]),
    "labelled.txt": (TEXT, {"labels": "labels.npy"}, ["remove `labels`"]),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_says_what_to_do(save, name):
    content, options, words = UNREADABLE[name]
    assert_mentions(refusal_of(save(name, content), **options), name, *words)


def test_text_and_other_data_are_not_mistaken_for_each_other(save, tmp_path):
    save("hub/data/train.parquet", b"PAR1")
    assert_mentions(refusal_of(tmp_path / "hub"), "train.parquet", "read_parquet")
    image = "x:float32:-1,3,4,4"
    assert_mentions(refusal_of(save("a.jsonl", LINES), image), "needs a model that takes input_ids")
    assert_mentions(refusal_of(save("list.txt", "a.jpg 1\n"), image), "list.txt:1", "a.jpg")
    np.savez(tmp_path / "tokens.npz", input_ids=ROWS)
    assert_mentions(refusal_of(tmp_path / "tokens.npz", sequence_length=8), "for text, not arrays")


@pytest.mark.skipif(bool(SANITIZER), reason="sanitizers reserve more memory than the limit")
def test_memory_does_not_grow_with_the_corpus(save, tmp_path):
    """The SentencePiece kind sees the whole text as one word."""
    tokenizer_of("llama2").save(str(tmp_path / "tokenizer.json"))
    save("a.txt", "the model of weights " * 150_000)
    arguments = ["out.npz", "path=a.txt", f"input={TOKENS}", "model=.", "limit=2"]

    def confine():
        resource.setrlimit(resource.RLIMIT_DATA, (32 << 20, 32 << 20))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    assert Job([PROGRAM, *arguments], cwd=tmp_path, env=one_thread, preexec_fn=confine).wait() == 0


@pytest.fixture
def recipe(save, write_model):
    """For a model that takes its positions first, and keeps a cache."""
    words = LLAMA.get_vocab_size()
    write_model(
        f"""lm (int64[N, T] position_ids, int64[N, T] input_ids, int64[N, S] attention_mask,
                float[N, 1, P, 32] past_key) => (float[N, T, {words}] logits) {{
            words = Gather(table, input_ids)
            places = Gather(positions, position_ids)
            x = Add(words, places)
            new = Unsqueeze(x, one)
            all = Concat<axis = 2>(past_key, new)
            keys = Squeeze(all, one)
            seen = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(seen, two)
            kept = Mul(keys, weights)
            hidden = MatMul(kept, inner)
            bent = Tanh(hidden)
            logits = MatMul(bent, head)
        }}""",
        {"table": (words, 32), "positions": (16, 32), "inner": (32, 32), "head": (32, words)}
        | {"one": np.array([1]), "two": np.array([2])},
    )
    for number, text in enumerate(DOCUMENTS):
        save(f"eval/{8 + number}/a.jsonl", [{"body": text}])
    return {
        "model": "model.onnx",
        "output": "out",
        "threads": 1,
        "data": {
            "calibration": {"path": save("a.txt").name, "sequence_length": 16, "limit": 40},
            "eval": {"path": "eval", "sequence_length": 16, "field": "body"},
        },
        "steps": [{"quantize_weights": {"bits": 4, "block": 32, "rounding": "gptq"}}],
        "evaluate": "perplexity",
        "default_gate": False,  # the model is random
    }


def perplexity(model, rows):
    rows = np.array(rows)
    inputs = {"input_ids": rows, "attention_mask": np.ones_like(rows)}
    inputs["position_ids"] = np.tile(np.arange(rows.shape[1]), (len(rows), 1))
    inputs["past_key"] = np.zeros((len(rows), 1, 0, 32), np.float32)
    logits = onnxruntime.InferenceSession(model).run(None, inputs)[0][:, :-1].astype(np.float64)
    right = np.take_along_axis(logits, rows[:, 1:, None], 2)[..., 0]
    return np.exp(np.mean(np.log(np.exp(logits).sum(2)) - right))


def test_a_job_on_text_is_the_same_on_any_ranks(recipe, wring, write_recipe, tmp_path):
    results = []
    for ranks in (None, 3):
        out = tmp_path / f"out{ranks}"
        wring("run", write_recipe(recipe | {"output": out}), ranks=ranks)
        metric = json.loads((out / "report.json").read_text())["metrics"][0]
        results.append(((out / "model.onnx").read_bytes(), metric))
    assert results[0] == results[1]
    rows = sequences(LLAMA, "\n\n".join(DOCUMENTS[2:] + DOCUMENTS[:2]), 16)  # 10, 11, 8, 9
    assert metric["baseline"] == pytest.approx(perplexity(tmp_path / "model.onnx", rows), rel=1e-6)
    assert metric["compressed"] == pytest.approx(perplexity(out / "model.onnx", rows), rel=1e-4)


def test_a_checkpoint_depends_on_the_tokenizer(recipe, wring, write_recipe, tmp_path):
    path = write_recipe(recipe)
    wring("run", path)
    first = (tmp_path / "out/model.onnx").read_bytes()
    tokenizer_of("qwen").save(str(tmp_path / "tokenizer.json"))
    assert "data.calibration" in wring("run", path).stderr
    assert (tmp_path / "out/model.onnx").read_bytes() != first


def test_training_on_text_learns_the_next_token(recipe, wring, write_recipe, tmp_path):
    recipe["data"]["train"] = {"path": "a.txt", "sequence_length": 16, "batch_size": 16}
    recipe["steps"] = [{"train": {"epochs": 2, "learning_rate": 0.01}}]
    wring("run", write_recipe(recipe))
    before = perplexity(tmp_path / "model.onnx", ROWS)
    assert perplexity(tmp_path / "out/model.onnx", ROWS) < 0.8 * before
