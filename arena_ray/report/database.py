"""A store's own MLflow database."""

import os
import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

from arena_ray.store.files import Store


def database(store: Store) -> Path:
    return store.local_folder() / "mlflow.db"


def served_database(store: Store) -> str | None:
    """Returns the tracking URI that `arena-ray ui` serves, unless the runs are on another server."""
    named = os.environ.get("MLFLOW_TRACKING_URI")
    if not named:
        return f"sqlite:///{database(store)}"
    return named if named.startswith("sqlite:") else None


def is_damaged(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("PRAGMA quick_check").fetchall() != [("ok",)]
    except sqlite3.OperationalError:  # it is locked or out of reach, which a new one would not mend
        raise
    except sqlite3.DatabaseError:
        return True


def follow_store(store: Store) -> None:
    """MLflow records absolute paths and has no call that changes them, so those of a moved store are rewritten here."""
    here = store.local_folder("mlflow").as_uri()
    with closing(sqlite3.connect(database(store), timeout=60)) as connection, connection:
        ours = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlflow'"
        for (before,) in connection.execute(f"{ours} AND artifact_location != ?", [here]).fetchall():
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [before, here])
        commands = "SELECT rowid, value FROM tags WHERE key IN ('export', 'mlflow.note.content', 'mlflow.arena.note')"
        for row, before in connection.execute(commands).fetchall():
            now = re.sub(r"(?<= --storage ).*(?= --out model-\w+)", lambda _: shlex.quote(store.uri), before)
            if now != before:
                connection.execute("UPDATE tags SET value = ? WHERE rowid = ?", [now, row])


def is_unfinished(path: Path) -> bool:
    """Whether MLflow was killed as it made its tables, which it cannot go on with. Its last step adds an experiment."""
    with closing(sqlite3.connect(path)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'").fetchone():
            return True
        return not connection.execute("SELECT 1 FROM experiments").fetchone()


def is_usable(path: Path) -> bool:
    return path.exists() and not is_damaged(path) and not is_unfinished(path)
