"""Includes point only down the layers that CMakeLists.txt declares."""

import re
from collections import defaultdict

import pytest
from checkout import ROOT


def read_layers():
    """Each layer's folder, with the folders that it may include."""
    layers = {}
    for call in re.findall(r"^wring_layer\(([^)]*)\)", (ROOT / "CMakeLists.txt").read_text(), re.M):
        folder, *words = re.split(r"\b(?:PUBLIC|PRIVATE)\b", call)[0].split()
        # A layer may use only those declared before it, so there is no cycle.
        layers[folder] = {folder}.union(*(layers[used] for used in words[1:]))
    return layers


LAYERS = read_layers()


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


def test_upward_sideways_and_relative_includes_are_caught():
    wrong = ["worker/team.h", "core/data/npz.h", "core/graph/../data/npz.h", "graph.h"]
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
