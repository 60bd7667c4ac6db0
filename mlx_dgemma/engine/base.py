"""What the public calls and the commands ask of an engine. It imports no MLX, since the engine may be a server's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from ..config.model import ModelConfig
from .prompt_cache import DEFAULT_MAX_BYTES, PromptCache
from .requests import Request
from .responses import Progress


class Prepared(Protocol):
    """A request that an engine has checked, and can run."""

    @property
    def request(self) -> Request: ...


P = TypeVar("P", bound=Prepared)


class BaseEngine(ABC, Generic[P]):
    config: ModelConfig

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Of its checkpoint and adapter, as `join_fingerprints` gives it."""

    @abstractmethod
    def prepare(self, request: Request, prompt_cache: PromptCache | None = None) -> P:
        """Checks everything and computes nothing."""

    @abstractmethod
    def run(self, tasks: Iterable[P], batch_size: int) -> Generator[tuple[int, Any], None, None]:
        """Each output with its task's index. A task is taken from `tasks` only when there is a place for it."""

    @abstractmethod
    def free_buffers(self) -> None:
        """Before a long wait, so that other programs can use the memory of the steps' temporaries."""

    def new_prompt_cache(self, max_bytes: int = DEFAULT_MAX_BYTES) -> PromptCache:
        return PromptCache(max_bytes)

    def stream(self, task: P, on_progress: Callable[[int, int], object] | None = None) -> Iterator[Any]:
        """One task's outputs. Its failure is raised."""
        outputs = self.run([task], 1)
        try:
            for _, output in outputs:
                if isinstance(output, Exception):
                    raise output
                if not isinstance(output, Progress):
                    yield output
                elif on_progress:
                    on_progress(*output)
        finally:
            outputs.close()  # now, though a traceback may keep this frame
