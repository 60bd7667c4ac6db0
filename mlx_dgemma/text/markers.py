"""The special tokens that give prompts and replies their structure."""

BOS = "<bos>"
EOS = "<eos>"
TURN = "<|turn>"
TURN_END = "<turn|>"
THINK = "<|think|>"
THOUGHT = "<|channel>"
THOUGHT_END = "<channel|>"
TOOL = "<|tool>"
CALL = "<|tool_call>"
CALL_END = "<tool_call|>"
RESULT = "<|tool_response>"
RESULT_END = "<tool_response|>"
QUOTE = '<|"|>'
IMAGE = "<|image|>"

OPEN_THOUGHT = f"{THOUGHT}thought\n"
EMPTY_THOUGHT = OPEN_THOUGHT + THOUGHT_END

# For a checkpoint whose generation config names no end tokens.
ENDS = (EOS, TURN_END, RESULT)

# Markers whether or not a tokenizer file calls them special.
KNOWN = (
    *(BOS, EOS, TURN, TURN_END, THINK, THOUGHT, THOUGHT_END, TOOL, CALL, CALL_END, RESULT, QUOTE, IMAGE),
    *("<pad>", "<mask>", "<tool|>", RESULT_END, "<|image>", "<image|>"),
    *("<|audio>", "<|audio|>", "<audio|>", "<|video|>"),
)
