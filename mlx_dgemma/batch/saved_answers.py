"""The answers of a run that has not finished. They are on disk, by key, so memory does not grow with the table."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from ..engine.responses import Answer
from ..system.files import writing_alone
from ..system.versioned import Format
from .answer_columns import Answers

PROGRESS = Format("mlx-dgemma decide progress file", 1, "Delete it to start again, or choose another --output.")
_APPLICATION_ID = int.from_bytes(b"dgdc")
_COMMIT_SECONDS = 1.0


class SavedAnswers:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database, self._committed = database, time.monotonic()
        if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(
                f"BEGIN; PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {PROGRESS.version};"
                "CREATE TABLE answers (key BLOB PRIMARY KEY, answers TEXT) WITHOUT ROWID; COMMIT;"
            )
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise ValueError(f"{path} is another program's file. Choose another --output.")
        PROGRESS.check_version({PROGRESS.version_key: database.execute("PRAGMA user_version").fetchone()[0]}, path)

    def get(self, key: bytes) -> Answers | None:
        found = self._database.execute("SELECT answers FROM answers WHERE key = ?", [key]).fetchone()
        return {name: Answer(**answer) for name, answer in json.loads(found[0]).items()} if found else None

    def add(self, key: bytes, answers: Answers) -> None:
        text = json.dumps({name: asdict(answer) for name, answer in answers.items()})
        self._database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", [key, text])
        if time.monotonic() - self._committed > _COMMIT_SECONDS:
            self._database.commit()
            self._committed = time.monotonic()


@contextmanager
def open_saved_answers(output: Path) -> Iterator[SavedAnswers]:
    """The file beside `output` is deleted if the block ends without an error."""
    path = output.with_name(f"{output.name}.progress")
    with writing_alone(output):
        path.touch(0o600)
        try:
            with closing(sqlite3.connect(path)) as database:
                try:
                    yield SavedAnswers(database, path)
                finally:
                    database.commit()
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot keep the answers in {path} ({error}).") from None
        except sqlite3.DatabaseError as error:
            raise PROGRESS.damaged(path, str(error)) from None
        path.unlink()
