"""Writes a fuzz target's first inputs: write_seeds.py TARGET FOLDER."""

import io
import struct
import sys
from pathlib import Path

import language_seeds
import numpy as np
import paddle_seeds
import tokenizer_seeds


def npy():
    for dtype in ("<f4", ">f8", "<f2", "<i8", ">i2", "u1", "?"):
        for shape, order in (
            ((), "C"),
            ((3,), "C"),
            ((2, 1), "C"),
            ((2, 3, 2), "F"),
            ((0, 2), "C"),
        ):
            for version in ((1, 0), (2, 0)):
                file = io.BytesIO()
                np.lib.format.write_array(file, np.ones(shape, dtype, order), version)
                yield file.getvalue()


def idx():
    for code, width in ((8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)):
        for shape in ((3,), (2, 1), (2, 2, 3)):
            header = struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)
            yield header + bytes(width * np.prod(shape))


def lists():
    yield b"0a.jpg 1\nb c.png\t2 # note\n"
    yield b'0\xef\xbb\xbfimage,label\r\n"a ""b"".jpeg",0.5\r\n,,\r\nc\\d.jpg;"+3"\r\n'
    yield b"0# masks\na.jpg a.png\nb.jpg b.png"
    yield b'0,label,path,note\n0,7,#a.jpg,"two\nlines"\n#1,8,b.png,\n'
    yield b'3"id";"label"\n"1";"a";3\n"2";"b";TRUE\n'
    yield b"21\n2.5\n-3e2 # note\n"
    yield b'3label\r"1"\r2\r'


if __name__ == "__main__":
    seeds = {
        "npy": npy,
        "idx": idx,
        "list": lists,
        "paddle": paddle_seeds.pieces,
        "safetensors": language_seeds.folders,
        "gguf": language_seeds.gguf_files,
        "tokenizer": tokenizer_seeds.files,
    }[sys.argv[1]]
    for number, seed in enumerate(seeds()):
        (Path(sys.argv[2]) / f"seed-{number}").write_bytes(seed)
