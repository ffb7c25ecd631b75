"""Installed outside the checkout, wring runs the quickstart recipe and the tutorials."""

import json
import os
import subprocess

import pytest
from checkout import BUILD, ROOT, SANITIZER, TOOLCHAIN
from tutorials import follow_language_tutorial, follow_vision_tutorial

pytestmark = pytest.mark.skipif(bool(SANITIZER), reason="a sanitized build is not installed")


def run_quickstart(top, *launcher):
    command = ["run", top / "share/wring/quickstart/recipe.yaml", "--output", "out", "--fresh"]
    subprocess.run([*launcher, *command], cwd=top.parent, env={}, check=True, timeout=120)
    assert "model" in json.loads((top / "share/wring/recipe.schema.json").read_text())["required"]
    return json.loads((top.parent / "out/report.json").read_text())


def on_two_ranks(top):
    hosts = top.parent / "hosts"
    hosts.write_text("localhost slots=2\n")
    return [top / "bin/wring-hosts", hosts, "--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--"]


def test_cmake_installs_only_what_is_ours(tmp_path):
    top = tmp_path / "a prefix"
    command = [TOOLCHAIN / "bin/cmake", "--install", BUILD, "--prefix", top]
    subprocess.run(command, check=True)
    installed = {str(path.relative_to(top)) for path in top.glob("*/*")}
    assert installed == {
        "bin/wring",
        "bin/wring-hosts",
        "bin/wring-slurm",
        "share/wring",
        "share/doc",
    }
    assert run_quickstart(top, top / "bin/wring")["metric"]["passed"]
    assert run_quickstart(top, *on_two_ranks(top))["ranks"] == 2


def test_the_package_runs_from_another_folder_with_no_environment(tmp_path):
    archive = tmp_path / "wring.tar.xz"
    subprocess.run(
        [ROOT / "launch/archive", archive], env=os.environ | {"XZ_OPT": "-1"}, check=True
    )
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)
    top = (tmp_path / "wring").rename(tmp_path / "moved")

    for program in ("bin/wring", "bin/prterun", "libexec/mpirun", "lib/libonnxruntime.so.1"):
        listing = subprocess.run(["ldd", top / program], capture_output=True, text=True).stdout
        found = [line.split()[2] for line in listing.splitlines() if "=>" in line]
        outside = {path.rsplit("/")[-1].split(".")[0] for path in found if str(top) not in path}
        assert found
        assert outside <= {"libc", "libdl", "libm", "libpthread", "librt", "libutil"}

    launcher = [top / "bin/mpirun", "-n", "2", "--oversubscribe", "--allow-run-as-root"]
    assert run_quickstart(top, *launcher, "wring")["ranks"] == 2
    report = run_quickstart(top, *on_two_ranks(top))
    assert report["ranks"] == 2 and report["runtime"]["name"] == "onnxruntime"
    assert (top / "share/quickstart/recipe.yaml").exists()

    for follow in (follow_vision_tutorial, follow_language_tutorial):
        follow(top / "share/doc/wring/docs", tmp_path / follow.__name__, [top / "bin"])
