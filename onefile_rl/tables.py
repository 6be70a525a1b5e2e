"""A table as Markdown, CSV and LaTeX. Text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from onefile_rl.files import write

Cell = str | int | float | None
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
# Signs that labels often hold and pdfLaTeX does not know.
SIGNS = {"GREEK SMALL LETTER LAMDA": "lambda", "GREEK CAPITAL LETTER LAMDA": "Lambda", "INFINITY": "infty"}
SIGNS |= {"LESS-THAN OR EQUAL TO": "leq", "GREATER-THAN OR EQUAL TO": "geq", "ALMOST EQUAL TO": "approx"}
# Greek letters with capitals of their own, and those without.
SHARED = ["gamma", "delta", "theta", "xi", "pi", "sigma", "upsilon", "phi", "psi", "omega"]
SMALL = ["alpha", "beta", "epsilon", "zeta", "eta", "iota", "kappa", "mu", "nu", "rho", "tau", "chi"]
SIGNS |= {f"GREEK SMALL LETTER {name.upper()}": name for name in SHARED + SMALL}
SIGNS |= {f"GREEK CAPITAL LETTER {name.upper()}": name.title() for name in SHARED}
LATEX |= {unicodedata.lookup(name): rf"$\{command}$" for name, command in SIGNS.items()} | {"\N{MINUS SIGN}": "$-$"}
CUT, UNTRAINED = "†", "‡"
MARKS = {
    CUT: "Episodes were cut short: use --evaluate with a higher --eval-max-steps.",
    UNTRAINED: "A run's weights never changed: it was scored as it began.",
}
LATEX |= {CUT: r"$^\dagger$", UNTRAINED: r"$^\ddagger$"}
# A column has a short name in CSV and in a paper's file, and says more where people read it.
HEADINGS = {"Return": "Evaluation return", "SD": "SD of seeds"}


class Marked(float):
    """A score that is shown with marks after it."""

    marks: str

    def __new__(cls, score: float, marks: str) -> Self:
        number = super().__new__(cls, score)
        number.marks = marks
        return number


@dataclass
class Table:
    columns: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)  # below the table, or in LaTeX as comments
    legend: str = ""  # below the table, in LaTeX too

    def only(self, columns: Iterable[str]) -> Table:
        kept = [self.columns.index(name) for name in columns]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)

    def without_empty_columns(self) -> Table:
        return self.only(name for at, name in enumerate(self.columns) if any(row[at] is not None for row in self.rows))

    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.columns))]

    def texts(self) -> list[Sequence[str]]:
        """The header and the rows, as they are shown."""
        headings = [HEADINGS.get(name, name) for name in self.columns]
        return [headings, *zip(*map(shown_column, zip(*self.rows, strict=True)), strict=True)]

    def footnotes(self) -> list[str]:
        used = "".join(cell.marks for row in self.rows for cell in row if isinstance(cell, Marked))
        return [*filter(None, [self.legend]), *(f"{mark} {words}" for mark, words in MARKS.items() if mark in used)]

    def markdown(self) -> str:
        lines = [[markdown(text) for text in row] for row in self.texts()]
        lines.insert(1, ["---:" if number else "---" for number in self.numeric()])
        below = "".join(f"\n{markdown(shown(note))}\n" for note in self.footnotes() + self.notes)
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + below

    def plain(self) -> str:
        """Aligned, for a terminal."""
        rows, pads = self.texts(), [str.rjust if number else str.ljust for number in self.numeric()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = [[pad(text, width) for pad, text, width in zip(pads, row, widths, strict=True)] for row in rows]
        return "\n".join(["  ".join(row).rstrip() for row in cells] + self.footnotes() + self.notes)

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        numeric, (names, *texts) = self.numeric(), self.texts()
        lines = [f"% {shown(note)}" for note in self.notes]
        lines += [rf"\begin{{tabular}}{{{''.join('r' if number else 'l' for number in numeric)}}}", r"\toprule"]
        lines += [" & ".join(map(latex, names)) + r" \\", r"\midrule"]
        for row in texts:
            cells = [latex_number(text) if number else latex(text) for text, number in zip(row, numeric, strict=True)]
            lines.append(" & ".join(cells) + r" \\")
        lines.append(r"\bottomrule")
        lines += [rf"\multicolumn{{{len(names)}}}{{l}}{{\footnotesize {latex(note)}}} \\" for note in self.footnotes()]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        rows: list[Sequence[Cell]] = [self.columns, *self.rows]
        csv.writer(text).writerows(map(spreadsheet, row) for row in rows)
        write(path, text.getvalue())

    def write(self, stem: Path) -> None:
        visible = self.without_empty_columns()
        write(stem.with_suffix(".tex"), (visible if visible.columns else self).latex())
        self.write_csv(stem.with_suffix(".csv"))


def section(title: str, note: str, table: Table, stem: Path) -> str:
    """Write the table's files, and return its part of the report."""
    table.write(stem)
    return "\n\n".join(filter(None, [title, note, table.without_empty_columns().markdown()]))


def shown(cell: Cell, more_digits: int = 0) -> str:
    """A number keeps at least two significant digits, however small it is."""
    if not isinstance(cell, float):
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else " ".join(cell.split())
    if 0 < abs(cell) < 0.1:
        text = f"{cell:#.{2 + more_digits}g}"
    else:
        decimals = 0 if abs(cell) >= 1000 else 1 if abs(cell) >= 10 else 2
        text = f"{cell:z,.{decimals + more_digits}f}"
    return text + cell.marks if isinstance(cell, Marked) else text


def shown_column(cells: Sequence[Cell]) -> list[str]:
    """With more digits, if different numbers would otherwise all look the same."""
    numbers = [float(cell) for cell in cells if isinstance(cell, float)]
    more_digits = next((more for more in range(5) if len({shown(number, more) for number in numbers}) > 1), 0)
    return [shown(cell, more_digits) for cell in cells]


def markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]$~&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def latex(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in unicodedata.normalize("NFC", text))
    return re.sub("-(?=-)", "-{}", escaped)


def latex_number(text: str) -> str:
    return "".join("$-$" if character == "-" else LATEX.get(character, character) for character in text)


def spreadsheet(cell: Cell) -> Cell:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
