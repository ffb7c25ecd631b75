"""A benchmark's command line, its tables and checks, and its exit status."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

from harness import DEFAULT_WORK, REPOSITORY
from harness.wring import Wring, WringError

type Row = dict[str, object]


def markdown(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Results:
    """What one model gave."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.checks: list[Row] = []

    def check(self, name: str, measured: object, required: str, passed: bool) -> None:
        result = "pass" if passed else "MISS"
        row: Row = {"check": name, "measured": measured, "required": required, "result": result}
        self.checks.append(row)

    def at_least(self, name: str, measured: float, bound: float) -> None:
        self.check(name, measured, f"at least {bound:.4g}", measured >= bound)

    def at_most(self, name: str, measured: float, bound: float) -> None:
        self.check(name, measured, f"at most {bound:.4g}", measured <= bound)


def run_benchmark(
    description: str | None,
    models: Iterable[str],
    measure: Callable[[Path, Wring, Results], None],
    prepared: bool = True,
    options: argparse.ArgumentParser | None = None,
    ranks: int = 2,
) -> None:
    """Calls `measure` with each chosen model's folder, and exits with 1 if any check missed.

    Unless the models are `prepared`, `measure` makes them itself, and the folder only names one.
    `options` are the script's own.
    """
    parser = argparse.ArgumentParser(description=description, parents=[options] if options else [])
    names = list(models)
    parser.add_argument("models", nargs="*", choices=names, help="default: all")
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where prepare.py wrote")
    parser.add_argument(
        "--output", type=Path, default=REPOSITORY / "out/bench" / Path(parser.prog).stem
    )
    parser.add_argument("--ranks", type=int, default=ranks)
    arguments = parser.parse_args()
    folders = [arguments.work.resolve() / name for name in arguments.models or names]
    if prepared and (missing := [folder.name for folder in folders if not folder.exists()]):
        parser.error(f"not in {arguments.work}: run bench/prepare.py {' '.join(missing)}")

    missed = False
    for folder in folders:
        results, output = Results(), arguments.output.resolve() / folder.name
        output.mkdir(parents=True, exist_ok=True)
        try:
            with redirect_stdout(sys.stderr):  # the peers print their progress
                measure(folder, Wring(output, arguments.ranks), results)
        except WringError as error:
            results.check("every command runs", str(error), "exit status 0", passed=False)
        tables = [markdown(rows) for rows in (results.rows, results.checks) if rows]
        print(f"## {folder.name}", *tables, "", sep="\n\n", end="", flush=True)
        (output / "results.json").write_text(json.dumps(vars(results), indent=2) + "\n")
        missed |= any(check["result"] != "pass" for check in results.checks)
    sys.exit(missed)
