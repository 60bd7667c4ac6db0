"""`/v1/systemone`, with TypeSafe's own client and with the conformance suite."""

import json
import shutil

import pytest
import typesafe_sdk
from click.testing import CliRunner
from jevcompat.runner import run as run_suite

from mlx_dgemma import decide
from mlx_dgemma.cli import main
from mlx_dgemma.weights.identity import identify_checkpoint

from .checkpoints import edit_json
from .served import serving
from .test_calibration import ANIMAL, SAMPLE
from .test_decide import QUESTIONS
from .test_server import data_url

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """With a context that holds 255 described options letter by letter, and a calibration."""
    home = tmp_path_factory.mktemp("systemone")
    folder = shutil.copytree(SAMPLE.with_name("scribe"), home / "scribe")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(max_position_embeddings=16384))
    (home / "c.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"weights": identify_checkpoint(folder)}))
    with serving(folder, home / "log", "--calibration", home / "c.json", key="secret") as started:
        yield started


def post(server, **body):
    return server.http.post("/v1/systemone", json={"state": "hi", "questions": QUESTIONS} | body, headers=KEY)


def test_the_official_client_gets_the_librarys_answers_beside_another_request(server, pair):
    own = decide(*pair[2:], {"body": "Pay!"}, QUESTIONS)
    kinds = {"noul": typesafe_sdk.Noul, "choice": typesafe_sdk.Choice, "score": typesafe_sdk.Score}
    typed = {
        name: kinds[each["type"]](instructions=each["instructions"], criteria=each["criteria"])
        for name, each in QUESTIONS.items()
    }
    with typesafe_sdk.TypeSafeClient(api_key="unused", base_url=server.url, timeout=60) as client:
        with server.chat("HOLD", stream=True):
            reply = client.system_one(state={"body": "Pay!"}, questions=typed)
        assert [model.name for model in client.models.list().models] == [reply.model]
    assert reply.nouls["spam"].noul == pytest.approx(own.answers["spam"].probabilities["true"], abs=1e-3)
    assert reply.choices["team"].probabilities == pytest.approx(own.answers["team"].probabilities, abs=1e-3)
    assert reply.scores["anger"].score == pytest.approx(own.answers["anger"].score, abs=1e-3)
    assert reply.usage.input_tokens == own.prompt_tokens
    server.until_idle()


def test_the_conformance_suite_passes_all_but_that_questions_be_independent(keyed):
    report = run_suite(keyed.url, key="secret")
    assert report.verdict == "conformant"
    assert {result.id for result in report.results if result.status == "fail"} <= {"semantics.batching"}
    # Other tests here send a key to an open server, and see an error's shape.
    assert {result.id for result in report.results if result.status == "skip"} == {
        "auth.ignored-when-off",
        "errors.shape",
    }


def test_reads_seed_and_images_apply_and_the_questions_are_cached(server, pair):
    own = decide(*pair[2:], "hi", QUESTIONS, reads=2, seed=5, images=data_url()).answers["team"]
    post(server)
    reply = post(server, reads=2, seed=5, images=[data_url()], colour="red")
    team = reply.json()["answers"]["team"]
    assert team["probabilities"] == pytest.approx(own.probabilities, abs=1e-3)
    assert (team["x_coverage"], team["x_spread"]) == pytest.approx((own.coverage, own.spread), abs=1e-3)
    assert reply.json()["x_passes"] == 1 and reply.json()["x_cached_tokens"] > 200
    assert reply.headers["X-Ignored-Parameters"] == "colour"


def test_a_calibration_applies_to_its_own_questions_only(keyed):
    calibrated, other = post(keyed, questions={"any id": ANIMAL}).json(), post(keyed).json()
    assert (calibrated["x_calibrated"], other["x_calibrated"]) == (True, False)
    assert "number of reads" in post(keyed, questions={"a": ANIMAL}, reads=2).json()["detail"]["message"]


def test_serve_refuses_a_calibration_of_other_weights(pair):
    result = CliRunner().invoke(main, ["serve", f"--model={pair.folder}", "--port=0", f"--calibration={SAMPLE}"])
    assert result.exit_code == 1 and "other weights" in result.stderr


def test_errors_have_the_protocols_shapes(server):
    def place(**body):
        reply = post(server, **body)
        assert reply.status_code == 422
        return reply.json()["detail"][0]["loc"]

    assert place(questions={"a": {"type": "choice"}}) == ["body", "questions", "a"]
    assert place(images=["cat.png"]) == ["body", "images", 0]
    assert place(reads=65) == ["body", "reads"]
    reply = post(server, state="x" * 5000)
    assert (reply.status_code, reply.json()["detail"]["error_type"]) == (400, "invalid_request_error")
