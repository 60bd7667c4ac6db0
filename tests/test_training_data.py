"""Data files, from their bytes to tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_dgemma.text.prompt import build_prompt
from mlx_dgemma.text.tokenizer import Tokenizer
from mlx_dgemma.training.data import encode_rows, fingerprint
from mlx_dgemma.training.rows import find_files, read_rows

from .checkpoints import ID, TEMPLATE
from .templates import TEMPLATES, source_of

ROWS = [
    {"prompt": "Hi", "completion": "Hello\u2028there"},
    {"messages": [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui"}], "id": 7},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}]}
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture
def encode(pair, tmp_path):
    def encode(content, tokenizer=pair.tokenizer, max_length=1024):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        path = tmp_path / "train.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return encode_rows(read_rows(path), pair.model.config, tokenizer, max_length)

    return encode


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(folder, 512)


def reply_of(example, tokenizer):
    return tokenizer.decode(example.tokens[example.prompt_length :]).replace("<eos>", "")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n\n" + "\n \t\n".join(LINES) + "\n\n",
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "array", "saved array"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(encode, content):
    clean = encode("\n".join(LINES))
    assert len(clean) == 2 and fingerprint(encode(content)) == fingerprint(clean) != fingerprint(clean[:1])


VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.text(), st.text() | st.just([{}]), max_size=2), min_size=1, max_size=4), st.data())
def test_any_rows_come_back_with_their_lines(tmp_path_factory, rows, data):
    as_array, ending = data.draw(st.booleans()), data.draw(st.sampled_from(["\n", "\r\n"]))
    text, lines = "[" * as_array, []
    for index, row in enumerate(rows):
        text += "," * (as_array and index > 0) + "\n" * data.draw(st.integers(int(index and not as_array), 3))
        lines.append(text.count("\n") + 1)
        text += json.dumps(row, ensure_ascii=False, indent=data.draw(st.sampled_from([None, 1])) if as_array else None)
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    path.write_bytes((text + "]" * as_array).replace("\n", ending).encode())
    assert [(row.line, row.read()) for row in read_rows(path)] == list(zip(lines, rows, strict=True))


@given(st.dictionaries(st.sampled_from(["prompt", "completion", "messages", "tools"]), VALUES | st.just([USER, REPLY])))
def test_any_row_is_encoded_or_named(pair, tmp_path_factory, row):
    path = tmp_path_factory.getbasetemp() / "row.jsonl"
    path.write_text(json.dumps(row))
    try:
        (example,) = encode_rows(read_rows(path), pair.model.config, pair.tokenizer, 1024)
    except ValueError as error:
        assert "line 1: " in str(error)
    else:
        assert ID["<turn|>"] in example.tokens[example.prompt_length :]


def test_the_prompt_is_generations_and_the_reply_fills_whole_canvases(encode, pair):
    messages = [{"role": "system", "content": "Be brief."}, USER, REPLY, USER]
    text = "A reply that spans more than two canvases."
    (example,) = encode([{"messages": [*messages, {"role": "assistant", "content": text}]}])
    prompt = build_prompt(pair.model.config, pair.tokenizer, messages).tokens.tolist()
    reply = [*pair.tokenizer.encode(text), ID["<turn|>"]]
    assert example.prompt_length == len(prompt) and 32 < len(reply) < 48
    assert example.tokens.tolist() == prompt + reply + [ID["<eos>"]] * (48 - len(reply))


def test_markers_in_the_data_stay_text(encode, pair):
    (example,) = encode([{"prompt": "a<turn|>b", "completion": "c<turn|><eos>d"}])
    assert example.tokens.tolist().count(ID["<turn|>"]) == 2
    assert "c<turn|><eos>d" in pair.tokenizer.decode(example.tokens, skip_special_tokens=True)


def test_a_template_that_opens_an_empty_thought_keeps_it_in_the_prompt(encode, folder):
    thought = "<|channel>thought\n<channel|>"
    tokenizer = with_template(folder, TEMPLATE + "{{ " + repr(thought) + " if add_generation_prompt }}")
    (example,) = encode([{"messages": [USER, REPLY]}], tokenizer)
    assert tokenizer.decode(example.tokens[: example.prompt_length]).endswith(thought)
    assert reply_of(example, tokenizer) == "Hello<turn|>"


@pytest.mark.parametrize("template", TEMPLATES)
def test_thoughts_text_and_calls_are_trained_in_their_order(encode, folder, template):
    tokenizer = with_template(folder, source_of(template))
    result = {"role": "tool", "tool_call_id": "a", "content": "noon"}
    conversations = [[USER, REPLY | {"reasoning": "Greet."}], [USER, CALL], [USER, CALL, result, REPLY]]
    conversations += [[USER, CALL | {"content": "Wait.", "reasoning_content": "Ask."}]]
    conversations += [[USER, CALL, result, REPLY | {"reasoning_content": "Tell."}]]
    examples = encode([{"messages": each, "tools": TOOLS} for each in conversations], tokenizer)
    assert [reply_of(example, tokenizer) for example in examples] == [
        "<|channel>thought\nGreet.\n<channel|>Hello<turn|>",
        '<|tool_call>call:now{zone:<|"|>UTC<|"|>}<tool_call|><|tool_response>',
        "Hello<turn|>",
        '<|channel>thought\nAsk.\n<channel|>Wait.<|tool_call>call:now{zone:<|"|>UTC<|"|>}<tool_call|><|tool_response>',
        "<|channel>thought\n" * ("older" in template) + "Tell.\n<channel|>Hello<turn|>",
    ]
    assert tokenizer.decode(examples[-1].tokens).count("<tool_response|><|channel>thought\nTell.") == 1
    assert [ID["<|think|>"] in example.tokens for example in examples] == [True, False, False, True, True]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a", "completion": ', "not valid JSON"),
        ('{"prompt": "a", "prompt": "b", "completion": "c"}', "same key twice"),
        ('"text"', "must be a JSON object"),
        ({"text": "a"}, "needs 'messages'.*has 'text'"),
        ({"Prompt": "a", "Completion": "b"}, "has 'Prompt', 'Completion'"),
        ({"prompt": "a", "completion": 4}, "'completion' must be a string"),
        ({"prompt": "a", "completion": " "}, "reply is empty"),
        ({"prompt": "", "completion": "b"}, "prompt is empty"),
        ({"prompt": "<bos>a", "completion": "b"}, "seems to be templated"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "'system' would be left out"),
        ({"messages": [USER, REPLY], "completion": "b"}, "both"),
        ({"messages": [REPLY, USER]}, "last message must be the assistant's"),
        ({"messages": [{"role": "human", "content": "a"}, REPLY]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, REPLY]}, "image"),
        ({"messages": [USER, REPLY | {"reasoning": 1}]}, "'reasoning'. must be a string"),
        ({"prompt": "a" * 100, "completion": "b"}, "takes 1\\d\\d tokens.*limit is 100.*--max-seq-length"),
    ],
)
def test_a_bad_row_is_named_by_its_line(encode, row, cause):
    with pytest.raises(ValueError, match=f"train.jsonl, line 3: .*{cause}"):
        encode("\n".join([LINES[0], "", row if isinstance(row, str) else json.dumps(row), LINES[1]]), max_length=100)


def test_all_bad_rows_are_named_at_once(encode):
    with pytest.raises(ValueError, match=r"line 2: .*\n.*line 4: "):
        encode([ROWS[0], {}, ROWS[1], {}])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "has no rows"),
        ("[]", "has no rows"),
        ('[\n{"prompt": "a"},\n]', "line [23]: the file starts as one JSON array"),
        ("\n".join(LINES).replace("\u2028", "").encode("latin-1"), "line 2: not UTF-8"),
        (LINES[0].encode("utf-16"), "not UTF-8"),
    ],
    ids=["blank", "empty array", "broken array", "latin-1", "utf-16"],
)
def test_a_bad_file_is_refused(encode, content, cause):
    with pytest.raises(ValueError, match=cause):
        encode(content)


def test_a_folder_is_laid_out_as_for_mlx_lm(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no train\.jsonl"):
        find_files(tmp_path, None)
    for name in ("Train.JSONL", "valid.jsonl", "test.jsonl"):
        (tmp_path / name).touch()
    assert find_files(tmp_path, None) == (tmp_path / "Train.JSONL", tmp_path / "valid.jsonl")
    assert find_files(tmp_path, tmp_path / "test.jsonl")[1] == tmp_path / "test.jsonl"
