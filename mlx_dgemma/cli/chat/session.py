"""A running chat: the model, the conversation with its undo stack, and generating a reply."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from ...api import stream_generate
from ...engine.base import BaseEngine
from ...engine.options import DEFAULT_MAX_TOKENS
from ...engine.prompt_cache import PromptCache
from ...engine.responses import NOT_CONVERGED, GenerationResponse, join
from ...text.tokenizer import Tokenizer
from ..common import describe
from .conversation import Conversation
from .display import Display
from .signals import deferred_interrupt

UNDO_STEPS = 100
_TRIM_ADVICE = "To make room, /trim forgets its older half and /reset starts anew; /save it first to keep all of it."


class Session:
    def __init__(
        self,
        model: BaseEngine,
        tokenizer: Tokenizer,
        display: Display,
        conversation: Conversation,
        options: Mapping[str, Any],
        prompt_cache: PromptCache,
    ) -> None:
        self.model, self.tokenizer, self.display = model, tokenizer, display
        self.conversation = self.validated(conversation)
        self.prompt_cache = prompt_cache
        self.last_response: GenerationResponse | None = None
        self.ended = False
        self._options = options
        self._undo_stack: deque[Conversation] = deque(maxlen=UNDO_STEPS)
        self._retries = 0

    def validated(self, conversation: Conversation) -> Conversation:
        """Raises now if the chat template does not support the thinking setting, instead of in every turn."""
        self.tokenizer.apply_chat_template([{"role": "user", "content": ""}], enable_thinking=conversation.thinking)
        return conversation

    def change(self, conversation: Conversation) -> None:
        if conversation != self.conversation:
            self._undo_stack.append(self.conversation)
        self.conversation = conversation

    def switch_to(self, conversation: Conversation) -> None:
        """Change to a conversation that shares no prefix with this one, and free the prompt cache."""
        self.change(conversation)
        self.last_response = None
        self.prompt_cache.clear()
        self.model.free_buffers()

    def undo(self) -> None:
        if not self._undo_stack:
            raise ValueError("There is nothing to undo.")
        self.conversation = self._undo_stack.pop()

    def send(self, text: str) -> None:
        if self.conversation.unanswered:
            self.display.note("This takes the place of your last message, which got no reply, and of its attachments.")
        self.change(self.conversation.with_message(text))
        self._generate(self.conversation)

    def retry(self) -> None:
        """The old reply stays until there is a new one."""
        if not self.conversation.turns:
            raise ValueError("There is no message to answer again. Type one first.")
        self._retries += 1
        self._generate(self.conversation.without_last_reply())

    def _generate(self, pending: Conversation) -> None:
        """However the reply ends, the text that was shown as finished joins the conversation."""
        responses: list[GenerationResponse] = []
        try:
            self._stream(pending, responses)
        except BrokenPipeError:
            raise
        except Exception as error:
            self.prompt_cache.clear()  # the error may be a lack of memory
            # Images and the template have been checked, so an error before the first step is about the size.
            too_long = isinstance(error, ValueError | MemoryError) and not responses
            advice = _TRIM_ADVICE if too_long and pending.exchanges else ""
            raise ValueError(
                f"{describe(error)}\nThe conversation is kept, and /retry tries again. {advice}"
            ) from error
        finally:
            self._store_reply(pending, responses)
            self.model.free_buffers()  # a chat mostly waits, and other programs can use the steps' buffers
        if notice := self._notice(responses):
            self.display.note(notice)

    def _stream(self, pending: Conversation, responses: list[GenerationResponse]) -> None:
        with deferred_interrupt() as check_interrupt, self.display.replying():

            def show_progress(done: int, total: int) -> None:
                check_interrupt()
                self.display.progress(done, total)

            seed = self._options["seed"]
            for response in stream_generate(
                self.model,
                self.tokenizer,
                pending.messages,
                drafts=True,  # even if they are not drawn: Ctrl-C is checked after each
                enable_thinking=pending.thinking,
                prompt_cache=self.prompt_cache,
                prompt_progress_callback=show_progress,
                **{**self._options, "seed": None if seed is None else seed + self._retries},
            ):
                responses.append(response)
                self.display.update(response)
                if not response.finish_reason:
                    check_interrupt()

    def _store_reply(self, pending: Conversation, responses: list[GenerationResponse]) -> None:
        if not responses:
            return
        self.last_response = reply = join(responses)
        if not reply.text.strip():
            return
        answered = pending.with_reply(reply.text, reply.reasoning)
        if self.conversation.unanswered:  # a message and its reply are undone together
            self.conversation = answered
        else:
            self.change(answered)

    def _notice(self, responses: list[GenerationResponse]) -> str:
        reply = join(responses)
        if reply.finish_reason != "length":
            if not reply.text.strip():
                return "The reply is empty. /retry asks again."
            return "" if reply.converged else f"{NOT_CONVERGED} /retry asks again."
        limit = self._options["max_tokens"] or DEFAULT_MAX_TOKENS
        if limit == reply.positions:
            return f"The reply was cut off at {limit:,} tokens. Ask for the rest, or start with a larger --max-tokens."
        return f"The reply was cut off: the conversation fills the context or the memory. It is kept. {_TRIM_ADVICE}"
