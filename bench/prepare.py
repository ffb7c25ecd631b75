"""Writes the benchmarks' models and data, one folder a model. Skips those that exist."""

import argparse
from pathlib import Path

from harness import DEFAULT_WORK
from zoo import (
    classifiers,
    clicks,
    detector,
    digits,
    encoders,
    language,
    ocr,
    recognizers,
    small_fashion,
    speech,
    text,
    vision,
)
from zoo.common import Builder, Sources

BUILDERS: dict[str, Builder] = (
    classifiers.BUILDERS
    | small_fashion.BUILDERS
    | text.BUILDERS
    | speech.BUILDERS
    | recognizers.BUILDERS
    | encoders.BUILDERS
    | vision.BUILDERS
    | ocr.BUILDERS
    | detector.BUILDERS
    | digits.BUILDERS
    | clicks.BUILDERS
    | language.BUILDERS
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the data sets; see bench/README.md"
    )
    parser.add_argument(
        "--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    parser.add_argument(
        "--work", type=Path, default=DEFAULT_WORK, help="where to write (default: out/models)"
    )
    parser.add_argument("names", nargs="*", choices=BUILDERS, help="the models (default: all)")
    arguments = parser.parse_args()
    sources = Sources(arguments.data.resolve(), arguments.fashion_mnist, arguments.work.resolve())
    for name in arguments.names or BUILDERS:
        print(sources.build_once(name, BUILDERS[name]), flush=True)


if __name__ == "__main__":
    main()
