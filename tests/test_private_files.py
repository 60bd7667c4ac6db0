"""Results that quote prompts or replies are for their owner alone, also where they replace a file that was not."""

import os
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

from mlx_dgemma.cli import main
from mlx_dgemma.system.files import check_outputs

from .samples.make import SAMPLES


def test_traces_reports_and_results(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench.json").touch(0o644)
    short = ["-p", "hi", "--canvases=1", "--max-denoising-steps=1", "--device=cpu", "--dtype=float32"]
    outputs = ["--record=trace.safetensors", "--json=report.json", "--html=report.html"]
    for command in (
        ["compare", f"--reference={pair.folder}", f"--model={pair.folder}", *short, *outputs],
        ["bench", str(SAMPLES / "bench-1.json"), "--json=bench.json"],
    ):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 4


def test_a_pipe_is_refused_as_an_output_by_the_name_that_was_given():
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w"), pytest.raises(FileExistsError, match=f"/dev/fd/{writing} is"):
        check_outputs({"--output": Path(f"/dev/fd/{writing}")}, [])
