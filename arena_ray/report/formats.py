"""A table of text, and its CSV, Markdown and LaTeX forms. In each of them a cell stays text."""

import csv
import io
import re
from dataclasses import dataclass, field

from arena_ray.errors import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "*": "{*}"} | {
    x: f"\\{x}" for x in "&%$#_{}"
}


def inert(cell: str) -> str:
    """Marks as text what a spreadsheet would run as a formula."""
    is_formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    marked: set[int] = field(default_factory=set)
    """The rows to set in bold."""
    name_columns: int = 2
    """So many of the first columns say what a row is."""
    words: dict[str, str] = field(default_factory=dict)
    """What the page writes for a heading or a row's name. The files, which programs read, keep the short one."""

    def files(self) -> dict[str, bytes]:
        return {"csv": self._csv().encode(), "md": self._markdown().encode(), "tex": self._latex().encode()}

    def _csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows([inert(printable(cell)) for cell in row] for row in [self.header, *self.rows])
        return text.getvalue()

    def _markdown(self) -> str:
        def plain(cell: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", " ".join(printable(cell).split()))

        rows = [map(plain, self.header), ["---"] * len(self.header), *(map(plain, row) for row in self.rows)]
        return (
            f"**{plain(self.title)}**\n\n"
            + "".join(f"| {' | '.join(row)} |\n" for row in rows)
            + f"\n{plain(self.note)}\n"
        )

    def _latex(self) -> str:
        def plain(cell: str) -> str:
            return "".join(_LATEX.get(character, character) for character in " ".join(printable(cell).split()))

        header, *rows = (" & ".join(map(plain, row)) + r" \\" for row in [self.header, *self.rows])
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        caption = rf"\caption{{{plain(self.title)}. {plain(self.note)}}}"
        tabular = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join([r"\begin{table}", *tabular, caption, r"\end{table}", ""])
