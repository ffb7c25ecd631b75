"""Includes point only down the layers that CMakeLists.txt declares."""

import re
from collections import defaultdict

import pytest
from checkout import ROOT


def read_layers():
    """Each layer's folder, with the folders that it may include; and with its parts, in order."""
    layers, parts = {}, {}
    for call in re.findall(r"^wring_layer\(([^)]*)\)", (ROOT / "CMakeLists.txt").read_text(), re.M):
        folder, *lists = re.split(r"\s+(USES|PARTS|PUBLIC|PRIVATE)\s+", call)
        words = {key: text.split() for key, text in zip(lists[::2], lists[1::2], strict=True)}
        # A layer may use only those declared before it, so there is no cycle.
        layers[folder] = {folder}.union(*(layers[used] for used in words.get("USES", [])))
        if "PARTS" in words:
            parts[folder] = words["PARTS"]
    return layers, parts


LAYERS, PARTS = read_layers()


def forbidden_includes(layer, source):
    includes = re.findall(r'^\s*#\s*include\s*["<]([^">]+)([">])', source, re.M)
    allowed = tuple(f"{folder}/" for folder in LAYERS[layer])
    ours = tuple(f"{folder}/" for folder in LAYERS)
    return [
        path
        for path, delimiter in includes
        if (delimiter == '"' or path.startswith(ours))
        and (".." in path or not path.startswith(allowed))
    ]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_what_it_uses(layer):
    sources = [path for path in (ROOT / layer).rglob("*") if path.is_file()]
    assert sources
    found = {path: forbidden_includes(layer, path.read_text()) for path in sources}
    assert not {path: includes for path, includes in found.items() if includes}


def includes_of_later_parts(layer, path, source):
    """`path` is within the layer. Its own sources tie its parts together, so may include any."""

    def place(name):
        return PARTS[layer].index(name.split("/")[0] if "/" in name else ".")

    if "/" not in path and path.endswith(".cpp"):
        return []
    included = re.findall(rf'^#include "{layer}/([^"]+)"', source, re.M)
    return [name for name in included if place(name) > place(path)]


@pytest.mark.parametrize("layer", PARTS)
def test_a_part_includes_only_those_before_it(layer):
    folder = ROOT / layer
    assert {path.name for path in folder.iterdir() if path.is_dir()} | {"."} == set(PARTS[layer])
    found = {
        path: includes_of_later_parts(layer, str(path.relative_to(folder)), path.read_text())
        for path in folder.rglob("*.*")
    }
    assert not {path: includes for path, includes in found.items() if includes}


def test_includes_of_later_parts_are_caught():
    source = "".join(f'#include "worker/{name}.h"\n' for name in ["comm/a", "b", "train/c"])
    assert includes_of_later_parts("worker", "pass/d.cpp", source) == ["b.h", "train/c.h"]
    assert includes_of_later_parts("worker", "b.h", source) == ["train/c.h"]


def test_upward_sideways_and_relative_includes_are_caught():
    wrong = ["worker/comm/team.h", "core/data/npz.h", "core/graph/../data/npz.h", "graph.h"]
    source = "".join(f'#include "{path}"\n' for path in ["core/base/error.h", *wrong])
    source += "#include <vector>\n#include <quant/target.h>\n"
    assert forbidden_includes("core/graph", source) == [*wrong, "quant/target.h"]


def test_no_two_headers_define_a_type_of_one_name():
    """The linker would silently give both the inline functions of one, such as its destructor."""
    definers = defaultdict(set)
    for path in (path for layer in LAYERS for path in (ROOT / layer).rglob("*.h")):
        namespace = ""
        for kind, name in re.findall(
            r"^(namespace|class|struct|enum class) ([\w:]+) [^;\n]*?\{", path.read_text(), re.M
        ):
            if kind == "namespace":
                namespace = name
            else:
                definers[namespace, name].add(path.name)
    assert definers["wring", "Model"] == {"graph.h"}
    assert not {name: paths for name, paths in definers.items() if len(paths) > 1}
