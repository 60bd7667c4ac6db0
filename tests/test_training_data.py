"""Data files, from their bytes to tokens."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dgemma.text.datasets.rows import find_files, read_rows
from mlx_dgemma.text.datasets.shapes import read_row
from mlx_dgemma.text.prompt import build_prompt
from mlx_dgemma.text.tokenizer import Tokenizer
from mlx_dgemma.training.data import encode_rows, fingerprint

from .checkpoints import END_TOKENS, ID, TEMPLATE
from .templates import TEMPLATES, source_of
from .test_images import noise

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
        return encode_rows(read_rows(path), pair.model.config, tokenizer, max_length).examples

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


KEYS = ["prompt", "completion", "messages", "conversations", "instruction", "input", "output", "history", "system"]
KEYS += ["tools", "images", "text"]
MESSAGE_KEYS = ["role", "from", "content", "tool_calls", "function_call", "tool_responses", "reasoning", "weight"]
MESSAGES = st.builds(
    dict.__or__,
    st.sampled_from([USER, REPLY, CALL]),
    st.dictionaries(st.sampled_from(MESSAGE_KEYS), VALUES, max_size=1),
)


@given(
    st.dictionaries(st.sampled_from(KEYS), VALUES | st.just([USER, REPLY]), max_size=3)
    | st.fixed_dictionaries({"messages": st.lists(MESSAGES, max_size=4)})
)
@settings(max_examples=200)
def test_any_row_is_encoded_or_named(pair, tmp_path_factory, row):
    path = tmp_path_factory.getbasetemp() / "row.jsonl"
    path.write_text(json.dumps(row))
    try:
        examples = encode_rows(read_rows(path), pair.model.config, pair.tokenizer, 1024).examples
    except ValueError as error:
        assert "line 1: " in str(error)
    else:
        assert examples and all(each.tokens[-1 - each.fill] in END_TOKENS for each in examples)


def test_the_prompt_is_generations_and_the_reply_fills_whole_canvases(encode, pair):
    messages = [{"role": "system", "content": "Be brief."}, USER, REPLY, USER]
    text = "A reply that spans more than two canvases."
    _, example = encode([{"messages": [*messages, {"role": "assistant", "content": text}]}])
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


NOW = '<|tool_call>call:now{zone:<|"|>UTC<|"|>}<tool_call|>'
RESULT = {"role": "tool", "tool_call_id": "a", "content": "noon"}


def thought(text):
    return f"<|channel>thought\n{text}\n<channel|>"


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_reply_trains_on_what_generation_would_show_it(encode, pair, folder, template):
    tokenizer = with_template(folder, source_of(template))
    opening = "<|channel>thought\n"
    is_open = "newer" in template  # its prompt ends in an open thought after a result
    # Each message, and for one that starts a reply: whether thinking is on, and what the model writes.
    story = [
        (REPLY,),
        (USER,),
        (REPLY | {"reasoning_content": "Greet."}, True, thought("Greet.") + "Hello<turn|>"),
        (USER,),
        (CALL | {"content": "Wait."}, False, f"Wait.{NOW}<|tool_response>"),
        (RESULT,),
        (REPLY, False, "Hello<turn|>"),
        (USER,),
        (CALL | {"content": "Wait.", "reasoning": "Ask."}, True, f"{thought('Ask.')}Wait.{NOW}<|tool_response>"),
        (RESULT,),
        (CALL, True, ("<channel|>" if is_open else "") + f"{NOW}<|tool_response>"),
        (RESULT,),
        (REPLY | {"reasoning": "Tell."}, True, ("" if is_open else opening) + "Tell.\n<channel|>Hello<turn|>"),
        (USER,),
        (REPLY | {"weight": 0},),
        (USER,),
        (REPLY | {"reasoning": "Both."}, True, f"{thought('Both.')}Hello{NOW}{NOW}<|tool_response>"),
        (CALL,),
        (CALL,),
        (RESULT,),
    ]
    messages = [message for message, *_ in story]
    expected = [(index, *rest) for index, (_, *rest) in enumerate(story) if rest]
    examples = encode([{"messages": messages, "tools": TOOLS}], tokenizer)
    assert [reply_of(example, tokenizer) for example in examples] == [reply for *_, reply in expected]
    for example, (index, thinking, _) in zip(examples, expected, strict=True):
        shown = build_prompt(pair.model.config, tokenizer, messages[:index], tools=TOOLS, enable_thinking=thinking)
        assert example.tokens[: example.prompt_length].tolist() == shown.tokens.tolist()


def test_a_call_gets_its_end_token_where_the_template_writes_none(encode, pair):
    (example,) = encode([{"messages": [USER, CALL], "tools": TOOLS}])
    assert reply_of(example, pair.tokenizer) == f"{NOW}<|tool_response>"


SYSTEM = {"role": "system", "content": "Be brief."}
WITH_INPUT = USER | {"content": "Hi\n\nAnn"}
BARE_CALL = '{"name": "now", "arguments": {"zone": "UTC"}}'


def shared(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "Hi", "completion": "Hello", "system": "Be brief."}, [SYSTEM, USER, REPLY]),
        ({"Prompt": "Hi", "COMPLETION": "Hello", "messages": None, "system": ""}, [USER, REPLY]),
        ({"messages": [SYSTEM, USER, REPLY], "system": "Be brief."}, [SYSTEM, USER, REPLY]),
        ({"messages": json.dumps([{"Role": "User", "Content": "Hi"}, REPLY])}, [USER, REPLY]),
        ({"messages": [USER, REPLY | {"thinking": "Hm."}]}, [USER, REPLY | {"reasoning": "Hm."}]),
        ({"prompt": [USER, REPLY, USER], "completion": [REPLY]}, [USER, REPLY | {"weight": 0}, USER, REPLY]),
        ({"instruction": "Hi", "input": "", "output": "Hello", "text": "All of it"}, [USER, REPLY]),
        (
            {"instruction": "Hi", "input": "Ann", "output": "Hello", "history": [["Hi", "Hello"]]},
            [USER, REPLY, WITH_INPUT, REPLY],
        ),
        ({"conversations": shared(("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"))}, [SYSTEM, USER, REPLY]),
        ({"conversations": [USER, REPLY, USER]}, [USER, REPLY]),
        (
            {
                "conversations": shared(
                    ("human", "Hi"), ("function_call", BARE_CALL), ("observation", "noon"), ("gpt", "Hello")
                ),
                "tools": '[{"name": "now"}]',
            },
            [USER, CALL, RESULT, REPLY],
        ),
        (
            {
                "messages": [
                    USER,
                    {"role": "assistant", "function_call": CALL["tool_calls"][0]["function"]},
                    {"role": "function", "name": "now", "content": "noon"},
                    REPLY,
                ],
                "functions": [{"name": "now"}],
            },
            [USER, CALL, RESULT, REPLY],
        ),
        (
            {
                "messages": [USER, CALL | REPLY | {"tool_responses": [{"name": "now", "response": "noon"}]}],
                "tools": TOOLS,
            },
            [USER, CALL, RESULT, REPLY],
        ),
    ],
)
def test_the_common_shapes_are_the_same_as_their_messages(encode, folder, row, messages):
    tokenizer = with_template(folder, source_of("newer"))
    plain = {"messages": messages, "tools": TOOLS if CALL in messages else None}
    assert fingerprint(encode([row], tokenizer)) == fingerprint(encode([plain], tokenizer))


def test_plain_text_goes_through_no_template(encode, pair):
    (example,) = encode([{"text": "Once<eos>"}])
    text = pair.tokenizer.encode_text("Once<eos>")
    assert example.prompt_length == 1 and ID["<eos>"] not in text
    assert example.tokens.tolist() == [ID["<bos>"], *text, *[ID["<eos>"]] * (16 - len(text))]


def test_images_are_placed_as_in_generation(encode, pair, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for path, size in zip(paths, [(90, 60), (40, 100)], strict=True):
        noise(*size).save(path)

    def ask(**source):
        return {"role": "user", "content": [{"type": "image", **source}, {"type": "text", "text": "Hi"}]}

    messages = [ask(image=str(paths[0])), REPLY, ask(path="b.png"), REPLY]
    examples = encode([{"messages": messages}])
    shown = build_prompt(pair.model.config, pair.tokenizer, [ask(), REPLY, ask()], images=paths)
    assert examples[1].tokens[: examples[1].prompt_length].tolist() == shown.tokens.tolist()
    placed = [(image.start, image.stop, image.patches.digest) for image in shown.images]
    for count, example in enumerate(examples, 1):
        assert [(image.start, image.stop, image.digest) for image in example.images] == placed[:count]

    url = "data:image/png;base64," + base64.b64encode(paths[1].read_bytes()).decode()
    llava = shared(("human", "<image>\nHi"), ("gpt", "Hello")) * 2
    for row in ({"messages": [ask(), REPLY] * 2}, {"conversations": llava}):
        assert fingerprint(encode([row | {"images": [{"path": "a.png"}, url]}])) == fingerprint(examples)
    unmarked = {"prompt": "Hi", "completion": "Hello", "image": "a.png"}
    assert fingerprint(encode([unmarked])) == fingerprint(examples[:1])

    noise(90, 60).rotate(180).save(paths[0])
    assert fingerprint(encode([unmarked])) != fingerprint(examples[:1])
    with pytest.raises(ValueError, match="a.png has changed since training began"):
        examples[0].images[0].read_pixels(pair.model.config)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a", "completion": ', "not valid JSON"),
        ('{"prompt": "a", "prompt": "b", "completion": "c"}', "same key twice"),
        ('"text"', "must be a JSON object"),
        ({"question": "a", "answer": "b"}, "needs 'messages'.*has 'question', 'answer'"),
        ({"prompt": "a", "text": "b"}, "needs 'messages'.*has 'prompt', 'text'"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "same key twice"),
        ({"text": "<|turn>user a"}, "seems to be templated"),
        ({"text": "a", "system": "b"}, "'system' would be left out"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "'history' must be a list of"),
        ({"instruction": "a", "output": "b", "tools": "now"}, "'tools' is a string, and not valid JSON"),
        ({"messages": [{"role": "system", "content": "a"}, USER, REPLY], "system": "b"}, "another system message"),
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "weight of messages.1. must be 0 or 1"),
        ({"messages": [USER, REPLY | {"content": ""}, USER, REPLY]}, "in reply 1, the reply is empty"),
        ({"messages": [USER, REPLY | {"tool_calls": [{"name": "f", "args": {}}]}]}, "would lose its arguments"),
        ({"conversations": [{"from": "gpt", "value": "a", "content": "b"}]}, "both 'value' and 'content'"),
        ({"messages": [USER | {"images": ["a.png"]}, REPLY]}, "'images' of messages.0. would be left out"),
        ({"messages": [USER, REPLY], "tools": [{"name": "f", "input_schema": {}}]}, "lose its 'input_schema'"),
        ({"prompt": "a", "completion": "b", "image": "gone.png"}, "There is no image file at .*gone.png"),
        ({"prompt": "<image><image>", "completion": "b", "image": "a.png"}, "1 image.* for 2 place"),
        ({"prompt": "a", "completion": "<image>", "image": "a.png"}, "a reply has an image"),
        ({"prompt": "a", "completion": "b", "image": {"bytes": "AA"}}, "as a path or a data URL"),
        ({"prompt": "a", "completion": True}, "'completion' must be a string"),
        ({"prompt": "a", "completion": " "}, "reply is empty"),
        ({"prompt": "", "completion": "b"}, "prompt is empty"),
        ({"prompt": "<bos>a", "completion": "b"}, "seems to be templated"),
        ({"prompt": "a", "completion": "b", "context": "c"}, "'context' would be left out"),
        ({"messages": [USER, REPLY], "completion": "b"}, "both"),
        ({"messages": [REPLY, USER]}, "no reply to train on"),
        ({"messages": [{"role": "narrator", "content": "a"}, REPLY]}, "role"),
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


def tool_row(properties, arguments, **padding):
    tool = {"name": "f", "parameters": {"type": "object", "properties": properties}, **padding}
    call = {"function": {"name": "f", "arguments": arguments}, **padding}
    return {"messages": [USER | padding, {"role": "assistant", "tool_calls": [call]}], "tools": [tool]}


TEXT = {"type": "string"}
PLACES = {"type": "array", "items": {"type": "object", "properties": {"city": TEXT}}}


@pytest.mark.parametrize(
    ("exported", "clean"),
    [
        (tool_row({"a": TEXT, "ghost": None}, {"a": "1", "ghost": None}), tool_row({"a": TEXT}, {"a": "1"})),
        (tool_row({"a": TEXT, "ghost": None}, '{"a": "1", "ghost": null}'), tool_row({"a": TEXT}, {"a": "1"})),
        (tool_row({"a": TEXT | {"const": None, "items": None}}, {"a": None}), tool_row({"a": TEXT}, {})),
        (tool_row({"a": PLACES}, {"a": [{"city": "X", "zip": None}]}), tool_row({"a": PLACES}, {"a": [{"city": "X"}]})),
        (
            tool_row({"a": {"type": "object"}}, {"a": {"b": 1, "c": None}}, input_schema=None),
            tool_row({"a": {"type": "object"}}, {"a": {"b": 1}}),
        ),
        (
            {
                "messages": [
                    USER | {"name": None},
                    CALL | {"tool_responses": [{"response": {"a": 1, "b": None}}]},
                    REPLY,
                ]
            },
            {"messages": [USER, CALL | {"tool_responses": [{"response": {"a": 1}}]}, REPLY]},
        ),
    ],
    ids=["ghost", "in a string", "keywords", "nested", "free-form", "results"],
)
def test_a_tables_nulls_do_not_train(encode, folder, exported, clean):
    tokenizer = with_template(folder, source_of("newer"))
    assert fingerprint(encode([exported], tokenizer, 4096)) == fingerprint(encode([clean], tokenizer, 4096))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["string", "null"]}, None),
        ({"anyOf": [TEXT, {"type": "null"}]}, None),
        ({"type": "array"}, [None]),
        ({"type": "object"}, {"b": None}),
    ],
)
def test_a_null_that_is_meant_trains(encode, folder, schema, value):
    tokenizer = with_template(folder, source_of("newer"))
    (example,) = encode([tool_row({"a": schema}, {"a": value})], tokenizer, 4096)
    assert "null" in reply_of(example, tokenizer)


SCHEMA_KEYS = st.sampled_from(["a", "type", "properties", "items", "anyOf", "enum", "const", "nullable"])
NESTED = st.recursive(
    st.sampled_from([None, 1, "null", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(SCHEMA_KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(NESTED, NESTED)
def test_any_tool_and_call_are_read_or_named(tmp_path_factory, properties, arguments):
    try:
        body, _ = read_row(tool_row(properties, arguments), tmp_path_factory.getbasetemp())
    except ValueError as error:
        assert "arguments" in str(error)
    else:
        declared = body.tools[0]["function"]["parameters"].get("properties")
        assert not isinstance(declared, dict) or declared == {"const": None} or None not in declared.values()
