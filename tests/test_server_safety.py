"""Who may ask, the limits, clients that leave, and the end of the process."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from types import SimpleNamespace

import anthropic
import openai
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from mlx_dgemma import PromptCache, complete
from mlx_dgemma.cli import main, serve
from mlx_dgemma.server.errors import ApiError
from mlx_dgemma.server.guard import Guard, host_name
from mlx_dgemma.server.settings import MAX_BODY_BYTES
from mlx_dgemma.server.upload import Upload
from mlx_dgemma.text.images import read_image

from .served import serving, until
from .test_server import data_url, with_images

KEY = {"Authorization": "Bearer secret"}
KEPT = "A prompt from before the restart."
FLAGS = [
    "--batch-size=1",
    "--max-queue=1",
    "--max-queue-gb=0.002",
    "--allowed-origins=http://Front.test:3000/,vscode-webview://*",
    "--allowed-hosts=a.test,B.test",
]


@pytest.fixture(scope="module")
def narrow(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    complete(*pair[2:], KEPT, max_tokens=1, prompt_cache=(cache := PromptCache()))
    cache.save(folder / "cache", pair.model)
    flags = [*FLAGS, "-m5", "--prompt-cache-file", folder / "cache", "--top-k=1", "--dtype=float32"]
    with serving(pair.folder, folder / "log", *flags, key="secret") as server:
        yield server


def send(server, content, **options):
    """Without waiting for the answer."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    body = json.dumps({"messages": [{"role": "user", "content": content}], **options})
    connection.request("POST", "/v1/chat/completions", body, KEY | {"Content-Type": "application/json"})
    return connection


def test_it_listens_on_loopback_and_flags_set_the_defaults(narrow):
    assert narrow.url.startswith("http://127.0.0.1:")
    assert narrow.chat("SAY abcdefgh END").choices[0].message.content == "abcde"
    assert narrow.chat("SAY abcdefgh END", max_tokens=-1).choices[0].message.content == "abcdefgh"
    replies = [narrow.chat("hi", temperature=9, extra_body={"decoding": "causal"}) for _ in range(2)]
    assert replies[0].choices[0].message.content == replies[1].choices[0].message.content  # by --top-k


def test_it_starts_with_the_prompt_cache_file(narrow):
    usage = narrow.chat(KEPT).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "bearer secret"}, 200),
        ({"Authorization": "Bearer secre"}, 401),
        ({"Authorization": "Basic secret"}, 401),
        ({"Authorization": "", "x-api-key": "secret"}, 200),
        ({"Authorization": "", "x-api-key": "secre"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "b.test:8080"}, 200),
        ({"Host": "rebound.test"}, 403),
        ({"Host": "localhost.rebound.test"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://front.test:3000"}, 200),
        ({"Origin": "http://front.test:30001"}, 403),
        ({"Origin": "http://front-test:3000"}, 403),
        ({"Origin": "vscode-webview://0abc"}, 200),
    ],
    ids=str,
)
def test_the_key_the_host_and_the_origin(narrow, headers, status):
    reply = narrow.http.get("/v1/models", headers=KEY | headers)
    assert (reply.status_code, "error" in reply.json()) == (status, status != 200)


def test_only_the_page_health_and_the_schema_need_no_key(narrow):
    statuses = {path: narrow.http.get(path).status_code for path in ("/", "/health", "/openapi.json", "/v1/models")}
    assert list(statuses.values()) == [200, 200, 200, 401]
    with pytest.raises(openai.AuthenticationError, match="--api-key"):
        narrow.client.with_options(api_key="wrong").completions.create(model="any", prompt="hi")
    with pytest.raises(anthropic.AuthenticationError, match="--api-key") as refusal:
        narrow.anthropic.with_options(api_key="wrong").models.list()
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")


def test_an_allowed_page_passes_the_browsers_preflight(narrow):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (
        ("http://front.test:3000", True),
        ("vscode-webview://a", True),
        ("http://other.test", False),
    ):
        reply = narrow.http.options("/v1/chat/completions", headers=asks | {"Origin": origin})
        assert (reply.is_success, reply.headers.get("access-control-allow-origin") == origin) == (allowed, allowed)


def test_on_a_network_it_knows_addresses_and_its_own_name():
    guard = Guard(None, SimpleNamespace(host="0.0.0.0", allowed_hosts=(), allowed_origins=(), api_key=None))
    for host in ("192.0.2.1:8080", socket.gethostname()):
        guard.check("/", Headers({"host": host}))
    with pytest.raises(ApiError, match="--allowed-hosts"):
        guard.check("/", Headers({"host": "rebound.test"}))


@given(
    name=st.lists(st.text("aZ09-_", min_size=1), min_size=1).map(".".join),
    port=st.sampled_from(["", ":80", ".:80"]),
    joint=st.sampled_from("@/#? ,\\"),
)
def test_a_host_header_is_read_whole(name, port, joint):
    assert host_name(name + port) == name.lower()
    assert host_name(f"localhost{port}{joint}{name}") is host_name(f"{name}{joint}localhost") is None


def test_a_body_past_the_limit_gets_a_413(narrow):
    with closing(http.client.HTTPConnection(narrow.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/v1/completions", headers=KEY | {"Content-Length": str(MAX_BODY_BYTES + 1)})
        assert connection.getresponse().status == 413  # with no byte of it sent
    chunks = (b" " * (MAX_BODY_BYTES // 64) for _ in range(65))
    reply = narrow.http.post("/v1/completions", content=chunks, headers=KEY)
    assert reply.status_code == 413 and "64 MB" in reply.json()["error"]["message"]


def test_a_body_of_too_many_values_is_refused_before_its_end(narrow):
    with closing(http.client.HTTPConnection(narrow.url.removeprefix("http://"), timeout=60)) as connection:
        headers = KEY | {"Content-Length": "63000000", "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", b'{"prompt": [' + b"{}," * 300_000, headers)
        assert b"500,000 values" in connection.getresponse().read()


JSON_TEXT = st.text('a,[{"\\\n世')
JSON = st.recursive(
    st.none() | st.integers() | JSON_TEXT,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(JSON_TEXT, inner, min_size=1),
    max_leaves=12,
)


@given(value=JSON, size=st.integers(1, 9))
def test_values_are_counted_wherever_the_chunks_end(value, size):
    def count(value):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + count(item) for item in items)

    upload, content = Upload({}), json.dumps(value, ensure_ascii=False).encode()
    for start in range(0, len(content), size):
        upload.add(content[start : start + size])
    assert upload.values == count(value)


def test_bodies_and_images_count_against_memory(narrow, pair):
    patches = read_image(data_url(), pair.model.config.vision)
    large = {"extra_body": {"padding": "x" * 800_000}}
    with narrow.chat([*with_images(data_url()), {"role": "user", "content": "HOLD"}], stream=True):
        with_image = narrow.health()["queue_bytes"]
        with pytest.raises(openai.RateLimitError, match="--max-queue-gb"):
            narrow.chat("hi", **large)
    until(lambda: narrow.health()["queue_bytes"] == 0)
    with narrow.chat([*with_images(*[data_url()] * 3), {"role": "user", "content": "HOLD"}], stream=True):
        assert narrow.health()["queue_bytes"] > with_image + 2 * patches.levels.nbytes
    until(lambda: narrow.health()["queue_bytes"] == 0)
    assert narrow.chat("SAY ok END", **large).choices[0].message.content == "ok"  # alone, it is let in


def test_a_request_in_the_queue_is_told_so(narrow):
    with narrow.chat("HOLD", stream=True), narrow.chat("hi", stream=True, extra_body={"drafts": True}) as chunks:
        told = next(chunk.choices[0].progress for chunk in chunks if hasattr(chunk.choices[0], "progress"))
        assert told == {"state": "waiting"}
    narrow.until_idle()


def test_large_prompts_hold_up_no_small_one_and_are_dropped_when_their_clients_leave(server, tmp_path):
    (gate := tmp_path / "gate").touch()
    leavers = [send(server, f"BUILD {gate} END", padding=[0] * 2000) for _ in range(6)]
    until(lambda: server.health()["preparing"] == 6 and gate.read_text() == "..")
    assert server.chat("SAY ok END").choices[0].message.content == "ok"
    for leaver in leavers:
        leaver.close()
    until(lambda: server.health()["preparing"] == 0)
    gate.rename(opened := tmp_path / "opened")
    assert server.chat("SAY ok END", extra_body={"padding": [0] * 2000}).choices[0].message.content == "ok"
    assert opened.read_text() == ".." and not gate.exists()  # only those that had begun were built


def test_a_full_queue_gets_a_429_and_a_refused_request_takes_no_place(narrow):
    for _ in range(3):
        with pytest.raises(openai.BadRequestError, match="context"):
            narrow.chat("x" * 5000)
    with pytest.raises(openai.BadRequestError, match="at most 2 choices"):
        narrow.chat("hi", n=3)
    with narrow.chat("HOLD", stream=True, n=2), pytest.raises(openai.RateLimitError, match="--max-queue"):
        narrow.chat("hi")
    narrow.until_idle()
    assert narrow.chat("SAY ok END", n=2).choices[1].message.content == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_after_a_client_leaves_mid_canvas_the_next_request_gets_the_next_step(narrow, tmp_path, stream):
    (gate := tmp_path / "gate").touch()
    before = narrow.until_idle()["steps"]
    leaver = send(narrow, f"HOLD WAIT {gate} END", stream=stream)
    until(gate.read_text)
    with narrow.chat("SAY ok END", stream=True) as second:
        leaver.close()
        # Its place in the queue comes free when the server has seen it go.
        too_long = {"prompt": [5] * 5000}
        until(lambda: narrow.http.post("/v1/completions", json=too_long, headers=KEY).status_code == 400)
        gate.unlink()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in second) == "ok"
    assert narrow.until_idle()["steps"] == before + 1 + 2


def test_many_clients_of_which_some_leave(server):
    def ask(number):
        with closing(send(server, "HOLD", stream=number % 2 == 0)) if number % 5 == 0 else nullcontext():
            return server.chat(f"SAY {number % 4} END").choices[0].message.content == str(number % 4)

    # The warm-up puts every prompt into the prompt cache.
    with server.chat("HOLD", stream=True, extra_body={"drafts": True}) as chunks:
        next(chunk for chunk in chunks if hasattr(chunk.choices[0], "draft"))
    assert all(map(ask, range(1, 5)))
    warm = server.until_idle()["active_bytes"]
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(ask, range(40)))
    server.until_idle()
    until(lambda: server.health()["active_bytes"] <= warm + 2000)  # a request's conditioning alone is twice that


def test_sigterm_answers_every_client_and_ends_cleanly(narrow, pair, tmp_path):
    """The last to use this server."""
    stalled = http.client.HTTPConnection(narrow.url.removeprefix("http://"), timeout=60)
    stalled.request("POST", "/v1/completions", b"{", KEY | {"Content-Length": "9"})
    (gate := tmp_path / "gate").touch()
    with narrow.chat("HOLD", stream=True) as running, closing(send(narrow, f"BUILD {gate} END")) as building:
        until(gate.read_text)
        narrow.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(running)
        assert building.getresponse().status == stalled.getresponse().status == 503
    assert narrow.process.wait(60) == 0
    stalled.close()
    assert "Traceback" not in narrow.log.read_text()
    saved = PromptCache.load(narrow.log.with_name("cache"), pair.model)
    assert complete(*pair[2:], "HOLD", max_tokens=1, prompt_cache=saved).cached_tokens > 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "--api-key"),
        (["--allowed-origins", "localhost:3000"], "such as http://localhost:3000"),
        (["--allowed-origins", "https://*"], "app://*"),
        (["--model-name", " "], "--model-name"),
        (["--allowed-hosts", "http://a.test"], "--allowed-hosts"),
        (["--prompt-cache-gb", "nan"], "--prompt-cache-gb"),
        (["--prompt-cache-gb", "0", "--prompt-cache-file", "kept"], "Use one of them"),
        (["--top-p", "2"], "top_p"),
        (["--max-tokens", "0"], "max_tokens"),
        (["--t-min", "5"], "above t_max"),
        (["--port", "taken", "--model", "absent"], "Change --port"),
    ],
)
def test_bad_flags_get_a_message(pair, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [str(taken.getsockname()[1]) if flag == "taken" else flag for flag in flags]
        result = CliRunner().invoke(main, ["serve", f"--model={pair.folder}", "--port=0", *flags])
    assert isinstance(result.exception, SystemExit) and result.exit_code and words in result.stderr


def test_without_the_extra_it_names_it(monkeypatch):
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "pip install '.[server]'" in CliRunner().invoke(main, ["serve"]).stderr
