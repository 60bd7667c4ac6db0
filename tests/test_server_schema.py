"""schemathesis, on the schema that the server publishes."""

import re
import subprocess
import sys

import pytest

from .checkpoints import edit_json
from .served import serving


@pytest.mark.parametrize(
    ("phases", "examples"), [("examples,fuzzing", 6), pytest.param("coverage,fuzzing", 300, marks=pytest.mark.slow)]
)
def test_no_request_gets_a_500_or_an_undocumented_answer(folder, tmp_path, monkeypatch, phases, examples):
    # A legal request may ask for hours of work. A short context and a reply that ends keep each to moments.
    edit_json(folder / "config.json", lambda config: config["text_config"].update(max_position_embeddings=400))
    monkeypatch.setenv("SERVED_WORDS", "SAY <|tool_call>call:a{}<tool_call|>ok END")
    monkeypatch.setenv("NO_PROXY", "*")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    options = [f"--checks={checks}", f"--phases={phases}", f"--max-examples={examples}", "--seed=0", "--no-shrink"]
    with serving(folder, tmp_path / "log") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
        result = subprocess.run([*command, "--request-timeout=120"], cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-500:])
    assert result.returncode == 0, result.stdout + result.stderr
    answers = re.findall(r'"POST /v1/(\S+) HTTP/1.1" (\d+)', server.log.read_text())
    only_for_get = {(route, status) for route, status in answers if route.startswith("models")}
    assert {status for _, status in only_for_get} <= {"405"}
    assert {status for route, status in set(answers) - only_for_get if route != "systemone"} == {"200", "400"}
    assert {status for route, status in answers if route == "systemone"} - {"400"} == {"200", "422"}  # its protocol's
