"""The text that language models are calibrated and judged on."""

import inspect
import shutil
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from harness import REPOSITORY

TOKENS_OF_CHUNK = 512
CALIBRATION_CHUNKS = 16
# By name: the chunks that are judged. All but the first are unlike the calibration text.
HELD_OUT_CHUNKS = {"wikitext": 8, "code": 3, "chat": 3, "prose": 3}
UNLIKE = ("code", "chat", "prose")


def write_texts(data: Path, folder: Path) -> None:
    """Leaves `calibration.txt`, and a file for each of HELD_OUT_CHUNKS, in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(data / "wikitext2/valid.txt", folder / "calibration.txt")
    shutil.copyfile(data / "wikitext2/test.txt", folder / "wikitext.txt")
    shutil.copyfile(REPOSITORY / "bench/text/chat.txt", folder / "chat.txt")
    (folder / "code.txt").write_text(inspect.getsource(textwrap.TextWrapper))
    (folder / "prose.txt").write_text(topics["execmodel"] + topics["objects"])


def cut_text(file: Path, model: Path, chunks: int) -> None:
    """So that every program reads the same chunks, with no option to say how many."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    whole = file.read_text()
    spare = 16
    file.write_text(whole[: tokenizer.encode(whole).offsets[chunks * TOKENS_OF_CHUNK + spare][1]])
