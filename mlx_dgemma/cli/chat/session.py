"""A running chat: the model, the conversation with its undo stack, and generating a reply."""

from collections import deque

from ...api import stream_generate
from ...engine.base import BaseEngine
from ...engine.options import DEFAULT_MAX_TOKENS
from ...engine.prompt_cache import PromptCache
from ...engine.responses import NOT_CONVERGED, GenerationResponse, join
from ...text.tokenizer import Tokenizer
from ..shared.common import describe
from .conversation import ChatState, Message
from .display import Display
from .settings import ReplySettings
from .signals import deferred_interrupt

UNDO_STEPS = 100
_TRIM_ADVICE = "To make room, /trim forgets its older half and /reset starts anew; /save it first to keep all of it."


class Session:
    def __init__(
        self,
        model: BaseEngine,
        tokenizer: Tokenizer,
        display: Display,
        conversation: ChatState,
        settings: ReplySettings,
        prompt_cache: PromptCache,
    ) -> None:
        self.model, self.tokenizer, self.display = model, tokenizer, display
        self.conversation = self.validated(conversation)
        self.prompt_cache = prompt_cache
        self.last_response: GenerationResponse | None = None
        self.ended = False
        self.settings = settings
        self._set_aside: deque[Message] = deque(maxlen=UNDO_STEPS)  # messages that got no reply, the latest last
        self._undo_stack: deque[ChatState] = deque(maxlen=UNDO_STEPS)
        self._retries = 0

    def validated(self, conversation: ChatState) -> ChatState:
        """Raises now if the chat template does not support the thinking setting, instead of in every turn."""
        self.tokenizer.apply_chat_template([{"role": "user", "content": ""}], enable_thinking=conversation.thinking)
        return conversation

    def change(self, conversation: ChatState) -> None:
        if conversation != self.conversation:
            self._undo_stack.append(self.conversation)
        self.conversation = conversation

    def switch_to(self, conversation: ChatState) -> None:
        """Change to a conversation that shares no prefix with this one, and free the prompt cache."""
        if conversation.turns[-1:] != self.conversation.turns[-1:]:
            self._set_unanswered_aside()
        self.change(conversation)
        self.last_response = None
        self.prompt_cache.clear()
        self.model.free_buffers()

    def undo(self) -> None:
        if not self._undo_stack:
            raise ValueError("There is nothing to undo.")
        self.conversation = self._undo_stack.pop()

    def send(self, text: str) -> None:
        self._set_unanswered_aside()
        self.change(self.conversation.with_message(text))
        self._generate(self.conversation)

    def resend(self) -> None:
        """The latest message that was set aside."""
        if not self._set_aside:
            raise ValueError("No message has been set aside. /retry answers your last one again.")
        message = self._set_aside.pop()
        self._set_unanswered_aside()
        self.change(self.conversation.asking(message))
        self.display.show_exchange(message, None)
        self._generate(self.conversation)

    def _set_unanswered_aside(self) -> None:
        if not self.conversation.unanswered:
            return
        if (message := self.conversation.turns[-1]) in self._set_aside:  # /undo brought it back
            self._set_aside.remove(message)
        self._set_aside.append(message)
        self.display.note("Your last message got no reply, and is set aside with its attachments. /resend sends it.")

    def retry(self) -> None:
        """The old reply stays until there is a new one."""
        if not self.conversation.turns:
            raise ValueError("There is no message to answer again. Type one first.")
        self._retries += 1
        self._generate(self.conversation.without_last_reply())

    def _generate(self, pending: ChatState) -> None:
        """However the reply ends, the text that was shown as finished joins the conversation."""
        responses: list[GenerationResponse] = []
        try:
            self._stream(pending, responses)
        except BrokenPipeError:
            raise
        except ConnectionError as error:  # the server is gone, so /retry could only fail again
            raise ValueError(
                f"{describe(error)}\nThe conversation is kept: /save it, or leave and run chat --continue."
            ) from error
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

    def _stream(self, pending: ChatState, responses: list[GenerationResponse]) -> None:
        with deferred_interrupt() as check_interrupt, self.display.replying():

            def show_progress(done: int, total: int) -> None:
                check_interrupt()
                self.display.progress(done, total)

            options = self.settings.in_effect
            seed = options["seed"]
            for response in stream_generate(
                self.model,
                self.tokenizer,
                pending.prompt,
                drafts=True,  # even if they are not drawn: Ctrl-C is checked after each
                enable_thinking=pending.thinking,
                prompt_cache=self.prompt_cache,
                prompt_progress_callback=show_progress,
                **{**options, "seed": None if seed is None else seed + self._retries},
            ):
                responses.append(response)
                self.display.update(response)
                if not response.finish_reason:
                    check_interrupt()

    def _store_reply(self, pending: ChatState, responses: list[GenerationResponse]) -> None:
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
        limit = self.settings.in_effect["max_tokens"] or DEFAULT_MAX_TOKENS
        if limit == reply.positions:
            return f"The reply was cut off at {limit:,} tokens. Ask for the rest, or /set max-tokens higher."
        return f"The reply was cut off: the conversation fills the context or the memory. It is kept. {_TRIM_ADVICE}"
