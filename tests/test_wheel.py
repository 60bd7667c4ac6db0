"""The wheel, installed outside the checkout. Its dependencies are this environment's."""

import os
import subprocess
import sys

import pytest
from hatchling.builders.wheel import WheelBuilder

from .served import ROOT, Server


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder / "dist"), versions=["standard"])
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    outside = {
        "cwd": folder,
        "env": os.environ | {"PYTHONPATH": f"{folder}/site:{ROOT}/tests/without_torch"},
        "text": True,
    }
    found = subprocess.check_output([sys.executable, "-c", "import mlx_dgemma; print(mlx_dgemma.__file__)"], **outside)
    assert found.startswith(str(folder))
    return lambda *arguments, **pipes: subprocess.Popen(
        [folder / "site/bin/mlx-dgemma", *arguments], **pipes, **outside
    )


def test_it_runs_the_demo(start):
    _, errors = start("demo", "--seed", "1", stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
    assert "Solved in" in errors


def test_it_serves_every_file_of_the_page(start, tmp_path):
    static = ROOT / "mlx_dgemma/server/page/static"
    with (tmp_path / "log").open("w") as log, start("serve", "--model", "demo", "--port", "0", stderr=log) as process:
        try:
            http = Server(process, tmp_path / "log", "unused").http
            assert http.get("/").content == (static / "index.html").read_bytes()
            for file in (file for suffix in ("js", "mjs", "css") for file in static.rglob(f"*.{suffix}")):
                assert http.get(f"/page/{file.relative_to(static)}").content == file.read_bytes()
        finally:
            process.kill()
