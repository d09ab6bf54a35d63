"""`arena-ray compare`."""

import json
from textwrap import shorten

from arena_ray.report.formats import Table
from arena_ray.report.naming import counted, number
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.comparison import compare
from arena_ray.scoring.finer import KL
from arena_ray.scoring.lookup import look_up
from arena_ray.store.files import Store

SHOWN_FLIPS = 3
WIDTH = 150


def run(a: str, b: str, store: Store, as_json: bool) -> None:
    comparison = compare(store, look_up(store, a), look_up(store, b))
    differences = comparison.differences.to_pylist()
    flipped = comparison.flipped.to_pylist()
    if as_json:
        return print(json.dumps(vars(comparison) | {"differences": differences, "flipped": flipped}))
    terminal = Terminal()
    rows = []
    for row in differences:
        form = ".3f" if row["measure"] == KL else ".1f"
        change, low, high = (number(row[key], f"+{form}") for key in ("difference", "lo", "hi"))
        ahead = "" if not low else "A" if row["lo"] > 0 else "B" if row["hi"] < 0 else "cannot tell"
        values = [
            str(row["questions"]),
            number(row["a"], form),
            number(row["b"], form),
            change,
            low and f"[{low}, {high}]",
        ]
        rows.append([f"  {row['benchmark']}" if row["benchmark"] else row["role"], row["measure"], *values, ahead])
    terminal.say(f"A is {comparison.a}\nB is {comparison.b}")
    header = ["", "measure", "questions", "A", "B", "A - B", "95%", "higher"]
    terminal.table(Table("comparison", "A against B", header, rows, " ".join(comparison.notes)))
    for winner in "ab":
        own = [row for row in flipped if row["winner"] == winner]
        heading = f"{counted(len(own), 'question')} that only {winner.upper()} gets right"
        if len(own) > SHOWN_FLIPS:
            heading += "; --json lists all"
        terminal.say(heading)
        for row in own[:SHOWN_FLIPS]:
            parts = {
                row["benchmark"]: row["question"],
                "  answer": row["gold"],
                "  A": row["reply_a"],
                "  B": row["reply_b"],
            }
            terminal.say(
                "\n".join(f"  {name}: {shorten(text, WIDTH)}" for name, text in parts.items() if text is not None)
            )
