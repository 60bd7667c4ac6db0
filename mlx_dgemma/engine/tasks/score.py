"""The causal pass's log-probabilities for a given continuation."""

from ...sampling.causal import MAX_CAUSAL_ROWS, CausalResult, CausalStep
from ...sampling.logprobs import TokenLogprob
from ...text.prompt import PromptTooLongError
from ..context import Context
from ..prompt_cache.snapshots import Snapshots
from ..requests import ScoreRequest
from ..responses import Score
from ..runtime import Runtime
from .base import Steps, Task


class ScoreTask(Task):
    """Its one output is a `Score`."""

    request: ScoreRequest

    def __init__(self, runtime: Runtime, request: ScoreRequest, store: Snapshots | None) -> None:
        super().__init__(runtime, request, Context(runtime, request.prompt, store, MAX_CAUSAL_ROWS, may_go_causal=True))
        length = len(request.continuation)
        if length > (fitting := self.context.max_length - len(request.prompt.tokens)):
            raise PromptTooLongError(
                f"The continuation has {length:,} tokens, and only {fitting:,} fit after the prompt. "
                "Shorten one of them."
            )
        self.context.expect(length)

    def _run(self) -> Steps:
        continuation, scored = self.request.continuation, list[TokenLogprob]()
        for start in range(0, len(continuation), MAX_CAUSAL_ROWS):
            tokens = continuation[start : start + MAX_CAUSAL_ROWS]
            result: CausalResult = yield CausalStep(tokens, None, self.request.alternatives)
            self.context.write(start, tokens)
            scored += result.logprobs or ()
        self.outputs.append(Score(tokens=scored))
