"""A table of text, and its CSV, Markdown and LaTeX forms. In each of them a cell stays text."""

import csv
import io
import re
from dataclasses import dataclass, field, replace

from arena_ray.errors import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "*": "{*}"} | {
    x: f"\\{x}" for x in "&%$#_{}"
}


def inert(cell: str) -> str:
    """Marks as text what a spreadsheet would run as a formula."""
    is_formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell


def as_markdown(text: str) -> str:
    """Returns one line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", " ".join(printable(text).split()))


@dataclass(frozen=True)
class Table:
    """Rows of text under a header, which the terminal, the page and the files all show."""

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

    def without_empty_columns(self) -> "Table":
        """Returns it as people read it. Programs read the files, which keep every column."""
        kept = [place for place in range(len(self.header)) if not self.rows or any(row[place] for row in self.rows)]
        return replace(
            self,
            header=[self.header[place] for place in kept],
            rows=[[row[place] for place in kept] for row in self.rows],
            name_columns=sum(place < self.name_columns for place in kept),
        )

    def files(self) -> dict[str, bytes]:
        return {"csv": self._csv().encode(), "md": self._markdown().encode(), "tex": self._latex().encode()}

    def _csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows([inert(printable(cell)) for cell in row] for row in [self.header, *self.rows])
        return text.getvalue()

    def _markdown(self) -> str:
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        lines = "".join(f"| {' | '.join(map(as_markdown, row))} |\n" for row in rows)
        return f"**{as_markdown(self.title)}**\n\n{lines}\n{as_markdown(self.note)}\n"

    def _latex(self) -> str:
        def plain(cell: str) -> str:
            return "".join(_LATEX.get(character, character) for character in " ".join(printable(cell).split()))

        header, *rows = (" & ".join(map(plain, row)) + r" \\" for row in [self.header, *self.rows])
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        caption = rf"\caption{{{plain(self.title)}. {plain(self.note)}}}"
        tabular = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        return "\n".join([r"\begin{table}", *tabular, caption, r"\end{table}", ""])
