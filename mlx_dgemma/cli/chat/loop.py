"""Reads messages and commands until the input ends. No error ends a chat."""

import os
import traceback
from collections.abc import Iterable

from ...text.messages import require_text
from ..shared.common import describe
from .commands import is_command, run_command
from .last import LastChat
from .session import Session


def converse(session: Session, lines: Iterable[str], last: LastChat | None, *, interactive: bool) -> bool:
    """Returns False if any line failed."""
    succeeded = True
    for line in lines:
        try:
            if is_command(require_text("The message", line)):
                run_command(session, line)
            elif line.strip():
                session.send(line)
        except KeyboardInterrupt:
            if not interactive:
                raise
            session.display.note("Stopped. /retry asks again." if session.conversation.unanswered else "Stopped.")
        except BrokenPipeError:
            raise
        except Exception as error:
            debugging = os.environ.get("MLX_DGEMMA_DEBUG")
            session.display.note(traceback.format_exc() if debugging else f"Error: {describe(error).strip()}")
            succeeded = False
        finally:
            if last:
                last.keep(session.conversation)
        if session.ended:
            break
    return succeeded
