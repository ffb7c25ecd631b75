"""Lists and label files with columns, and the pairing of labels with a folder's files."""

import csv
import random

import numpy as np
import pytest
from batches import assert_mentions, read, refusal
from pictures import SMALL, save_flat


@pytest.fixture
def table(tmp_path):
    """Writes a table beside images/a.png, images/#b.png and #b.png, of grey levels 1, 2 and 2."""
    for name, level in [("images/a.png", 1), ("images/#b.png", 2), ("#b.png", 2), ("a.png", 1)]:
        save_flat(tmp_path / name, level)

    def write(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return tmp_path / "table.csv"

    return write


def pairs(batches):
    """Each image's grey level and label."""
    return sorted(zip(batches.x[:, 0, 0, 0].tolist(), batches.labels.tolist(), strict=True))


TABLES = [
    "a.png 7\n#b.png 8\n",
    "#b.png 8\n# a.png 9\n#note\na.png 7\n",
    ",path,label\n0,a.png,7\n1,#b.png,8\n",
    ",0,1\n0,a.png,7\n1,#b.png,8\n",
    ",Unnamed: 0,file,age\n0,5,a.png,7.0\n1,9,#b.png,8.0\n",
    "\ufeffLabel;Image\r\n7;a.png\r\n;\r\n8;#b.png\r\n",
    "class\tpath\tnote\n7\ta.png\t\n8\t#b.png\ttwo words\n",
    '"","path","label"\n"1","a.png",7\n"2","#b.png",8\n',
    '"path" "label"\n"1" "a.png" 7\n"2" "#b.png" 8\n',
    "label  path\n7      a.png # a cat\n8      #b.png\n",
    'path,caption,label,x,y\na.png,"a cat,\n# a.png,""z"",9",7,0,0\n#b.png,,8,1,1\n',
    "Our set, 2024\n\nid,filename,class_name,class_id\n#1,a.png,cat,7\n#2,#b.png,dog,8\n",
    "sep=;\npath;split;target\na.png;val;7\npath;split;target\n#b.png;val;8\n",
    "# label,path\n7,a.png\n8,#b.png\n",
    "#,path,label\n1,a.png,7\n2,#b.png,8\n",
    "path,label,\na.png,7,look again\n#b.png,8,\n",
    "label|path\n7|a.png\n8|#b.png\n",
]


@pytest.mark.parametrize("text", TABLES)
def test_a_table_serves_as_a_list_and_as_a_label_file(table, tmp_path, text):
    assert pairs(read(table(text), SMALL)) == [(1, 7), (2, 8)]
    batches = read(tmp_path / "images", SMALL, labels="table.csv")
    assert pairs(batches) == [(1, 7), (2, 8)]
    assert batches.labels.dtype == np.int64


@pytest.mark.parametrize("seed", range(20))
def test_any_arrangement_of_columns(tmp_path, seed):
    chance = random.Random(seed)

    def text():
        return "".join(chance.choices('a #,;"\t\n7', k=chance.randrange(6))).lstrip("# \t,;")

    names = [f"{chance.choice(['', '#', '# '])}{level} a,b;c.png" for level in range(6)]
    columns = {"path": names, "label": [chance.randrange(9) for _ in names]}
    others = {"": range(6), "note": [text() for _ in names], "width": [4] * 6, "id": range(5, 11)}
    columns |= chance.sample(list(others.items()), chance.randrange(5))
    order = chance.sample(list(columns), len(columns))
    for level, name in enumerate(names):
        save_flat(tmp_path / name, level)
    with (tmp_path / "list.csv").open("w", newline="", encoding="utf-8-sig") as file:
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        writer = csv.writer(file, delimiter=chance.choice(",;\t"), quoting=quoting)
        writer.writerows([order, *zip(*(columns[name] for name in order), strict=True)])
    assert pairs(read(tmp_path / "list.csv", SMALL)) == list(enumerate(columns["label"]))


def test_rows_that_were_put_out_of_use(table):
    for text in ["#a.png 9\na.png 7\n", "id,path,label\n#0,a.png,9\n1,a.png,7\n"]:
        assert pairs(read(table(text), SMALL)) == [(1, 7)]


def test_columns_of_masks_flags_and_none(table):
    for text in ["mask,image\n#b.png,a.png\n", ",image,mask_path,fold\n0,a.png,#b.png,3\n"]:
        batches = read(table(text), SMALL)
        assert (batches.x.max(), batches.labels.shape, batches.labels.max()) == (1, (1, 4, 4), 2)
    assert pairs(read(table("label,path\nTrue,a.png\nFALSE,#b.png"), SMALL)) == [(1, 1), (2, 0)]
    batches = read(table(",path\n0,a.png\n1,#b.png\n"), SMALL)
    assert [name for name in batches.arrays if "labels/" in name] == ["0/labels/image_geometry"]


def test_class_names_as_labels(table, tmp_path):
    path = table("path,label\na.png,dog\n#b.png,1\n")
    assert_mentions(refusal(path, SMALL), "table.csv:2", "dog", "`classes:")
    assert pairs(read(path, SMALL, classes=("cat", "x", "dog", "1"))) == [(1, 2), (2, 3)]
    assert_mentions(refusal(path, SMALL, classes=("dogs", "1")), "table.csv:2", "mean 'dogs'")
    assert "twice" in refusal(path, SMALL, classes=("dog", "dog", "1"))
    for text in ["\ufeff1\r\n\r\n# pets\r\ndog\r\n", "0 1\n1 dog\n", "1 one\ndog a pet, Canis\n"]:
        (tmp_path / "names.txt").write_bytes(text.encode())
        batches = read(tmp_path / "images", SMALL, labels="table.csv", class_file="names.txt")
        assert pairs(batches) == [(1, 1), (2, 0)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("path,age,height\na.png,7,8\n", ["table.csv:1", "age, height", "`label`"]),
        ("path,class,target\na.png,7,8\n", ["table.csv:1", "`label`"]),
        (",path,label\n0,a.png,7\n1,a.png,0,5\n", ["table.csv:3", "4 cells"]),
        (",path,label\n0,a.png,7\n1,a.png,\n", ["table.csv:3", "no label"]),
        ("a.png 7\n#gone.png 8\n", ["table.csv:2", "#gone.png", "no such file"]),
        ("id,path,label\nx,a.png,7\n# y,a.png,8\n", ["table.csv:3", "a comment or a row"]),
        (",label,path\n0,7,a.png\nTotal,7,\n", ["table.csv:3", "names no image"]),
        ("0,a.png,7\n1,a.png,8\n", ["table.csv:1", "first line"]),
    ],
)
def test_lists_that_cannot_be_settled(table, text, parts):
    assert_mentions(refusal(table(text), SMALL), *parts)


@pytest.mark.parametrize(
    "text",
    [
        ",0\n0,7\n1,8\n",
        ",label,score\n5,7.0,0.5\n2,8.0,0.5\n",
        "id,breed\nx,7\n#y,8\n",
        '"x"\n"1" 7\n"2" 8\n',
        "label;file\n7;a.wav\n8;b.wav\n",
    ],
)
def test_columns_of_labels_for_arrays(table, tmp_path, text):
    np.save(tmp_path / "x.npy", np.zeros((2, 3)))
    batches = read(tmp_path / "x.npy", "x:float32:-1,3", labels=table(text))
    assert batches.labels.tolist() == [7, 8]


@pytest.mark.parametrize("name", ["{}.png", "img{}.png", "{}_x.png", "part{}/a.png", "a/{}/a.png"])
@pytest.mark.parametrize("labels", ["y.txt", "y.npy", "y.csv"])
def test_numbered_images_need_the_order_of_their_labels(tmp_path, name, labels):
    names = [name.format(number) for number in range(12)]
    for level, each in enumerate(names):
        save_flat(tmp_path / "images" / each, level)
    bytewise = sorted(range(12), key=lambda level: names[level].split("/"))
    for order, levels in [("numeric", range(12)), ("bytewise", bytewise)]:
        np.savetxt(tmp_path / "y.txt", levels)
        np.save(tmp_path / "y.npy", levels)
        rows = "".join(f"{row},{level}\n" for row, level in enumerate(levels))
        (tmp_path / "y.csv").write_text(",label\n" + rows)
        batches = read(tmp_path / "images", SMALL, labels=labels, label_order=order, limit=11)
        assert batches.x[:, 0, 0, 0].tolist() == batches.labels.tolist()
    message = refusal(tmp_path / "images", SMALL, labels=labels)
    assert_mentions(message, labels, "label_order: numeric", "label_order: bytewise")


def test_orders_that_are_not_in_doubt(tmp_path):
    np.save(tmp_path / "y.npy", range(12))
    for level in range(12):
        save_flat(tmp_path / "padded" / f"{level:02}.png", level)
        save_flat(tmp_path / "listed" / f"{level}.png", level)
        save_flat(
            tmp_path / "classes" / ["a", "a b"][level // 6] / "in" / f"{level % 6}.png", level
        )
    (tmp_path / "list.txt").write_text("".join(f"listed/{level}.png\n" for level in range(12)))
    for path in ["padded", "list.txt", "classes"]:
        assert pairs(read(tmp_path / path, SMALL, labels="y.npy")) == [(n, n) for n in range(12)]


def test_numbered_batches_need_the_order_of_their_labels(tmp_path):
    (tmp_path / "data").mkdir()
    values = [np.full((1 + number % 3, 1), number) for number in range(12)]
    for number, x in enumerate(values):
        np.savez(tmp_path / "data" / f"batch_{number}.npz", x=x)
    arguments = (tmp_path / "data", "x:int64:-1,1")
    for order, key in [("numeric", int), ("bytewise", str)]:
        np.save(tmp_path / "y.npy", np.concatenate([values[n] for n in sorted(range(12), key=key)]))
        batches = read(*arguments, labels="y.npy", label_order=order, limit=20)
        assert batches.labels.tolist() == batches.x[:, 0].tolist()
    assert_mentions(
        refusal(*arguments, labels="y.npy"), "'batch_11.npz' comes before 'batch_2.npz'"
    )


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{0}.png {0}"),
        ("", "/elsewhere/images/{0}.png,{0}"),
        ("id,label\n", "{0},{0}"),
        ("photo,breed\n", "{0},{0}"),
        ("label,file\n", "{0},C:\\set\\{0}.png"),
    ],
)
def test_a_label_file_that_names_its_images_may_have_any_order(tmp_path, header, row):
    for level in range(12):
        save_flat(tmp_path / "images" / f"{level}.png", level)
    rows = [row.format(number * 4 % 15) + "\n" for number in range(15)]
    (tmp_path / "y.csv").write_text(header + "".join(rows))
    batches = read(tmp_path / "images", SMALL, labels="y.csv")
    assert pairs(batches) == [(n, n) for n in range(12)]
    assert batches.output.splitlines()[-11] == f"y.csv:{5 + bool(header)}"
    (tmp_path / "y.csv").write_text(header + "".join(rows[1:]))
    assert_mentions(refusal(tmp_path / "images", SMALL, labels="y.csv"), "none names images/0.png")


def test_names_that_repeat_among_folders(table, tmp_path):
    save_flat(tmp_path / "set" / "x" / "a.png", 1)
    save_flat(tmp_path / "set" / "y" / "a.png", 2)
    labels = table("other/y/a.png 9\nset/y/a.png 8\nx/a.png 7\n")
    assert pairs(read(tmp_path / "set", SMALL, labels=labels)) == [(1, 7), (2, 8)]
    assert "could be set/x/a.png or set/y" in refusal(
        tmp_path / "set", SMALL, labels=table("a.png 7")
    )
    labels = table("x/a.png 7\ny/a.png 8\nx/a.png 9\n")
    assert_mentions(refusal(tmp_path / "set", SMALL, labels=labels), "csv:3", "csv:1", "differ")
