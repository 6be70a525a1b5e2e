"""The TOML file that describes a paper's methods, figures and tables. docs/reports.md lists its keys."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import matplotlib.colors
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, PositiveInt

from onefile_rl.runs import BINS
from onefile_rl.user_input import BadInput, nearest, read_toml

RETURN = "charts/episodic_return"
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in two-column proceedings
OWN_FILES = r"curves|runs|left_out|(atari|success)\d*_(iqm|profile|improvement)"


def check_limits(limits: list[float]) -> list[float]:
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise ValueError(f"give [low, high], not {limits}")
    return limits


def check_label(label: str) -> str:
    if not label.strip():
        raise ValueError("a label cannot be empty")
    return label


def check_file(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]{0,99}", name):
        raise ValueError(f"give a name of letters, digits, _ and -, with no folder or extension, not {name!r}")
    if re.fullmatch(OWN_FILES, name.lower()):
        raise ValueError(f"the report writes a {name!r} of its own: choose another name")
    return name


def check_colour(colour: str) -> str:
    if not matplotlib.colors.is_color_like(colour):
        raise ValueError(f"no colour {colour!r}; {nearest(colour, matplotlib.colors.CSS4_COLORS)}")
    return colour


def inches(width: Any) -> Any:
    if isinstance(width, str) and width not in WIDTHS:
        raise ValueError(f'give "column", "page" or a number of inches, not {width!r}')
    return WIDTHS[width] if isinstance(width, str) else width


# One value stands for a list of one, and for a table that gives it to every environment.
type Several[T] = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x]), Field(min_length=1)]
type ByEnv[T] = Annotated[dict[str, T], BeforeValidator(lambda x: x if isinstance(x, dict) else {"*": x})]
Limits = Annotated[list[FiniteFloat], AfterValidator(check_limits)]
Label = Annotated[str, AfterValidator(check_label)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key.replace("-", "_").replace("color", "colour"): value for key, value in values.items()}
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {nearest(key, cls.model_fields)}")
        return values


class Selection(Section):
    """A method: the runs that meet every condition given."""

    label: Label
    script: Several[str] = []
    name: Several[str] = []
    envs: Several[str] = []
    seeds: Several[int] = []
    hash: Several[str] = []
    source: Several[str] = []
    start: Several[str] = []
    inputs: Several[str] = []
    settings: dict[str, Any] = {}
    pool: bool = False
    colour: Annotated[str, AfterValidator(check_colour)] | None = None
    line: Literal["solid", "dashed", "dotted", "dashdot"] | None = None


class Level(Section):
    label: Label
    y: ByEnv[FiniteFloat]


class Output(Section):
    file: Annotated[str, AfterValidator(check_file)]
    title: str = ""
    caption: str = ""
    methods: Several[str] = []
    envs: Several[str] = []
    tag: str = RETURN
    smooth: PositiveInt = 1


class Figure(Output):
    x: Literal["steps", "time"] = "steps"
    xscale: Literal["linear", "log"] = "linear"
    xlim: ByEnv[Limits] = {}
    ylim: ByEnv[Limits] = {}
    xlabel: str | None = None
    ylabel: str | None = None
    note: str | None = None
    lines: Several[Level] = []
    width: Annotated[float, BeforeValidator(inches), Field(ge=1.5, le=30)] | None = None
    panel_height: Annotated[float, Field(ge=0.7, le=10)] | None = None
    columns: PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def positive_on_a_log_axis(self) -> Self:
        if self.xscale == "log" and any(low <= 0 for low, _ in self.xlim.values()):
            raise ValueError("xlim must be above 0 on a log axis")
        return self


class ScoreTable(Output):
    columns: Several[str] = []
    reach: ByEnv[FiniteFloat] = {}


class Paper(Section):
    title: str = "Report"
    runs: Several[str] = []
    points: Annotated[int, Field(ge=2, le=10_000)] = BINS
    across_tasks: bool = False
    env_labels: dict[str, Label] = {}
    methods: Several[Selection] = []
    figures: Several[Figure] = []
    tables: Several[ScoreTable] = []

    @pydantic.model_validator(mode="after")
    def names_differ(self) -> Self:
        for what, names in (
            ("methods have the label", [method.label for method in self.methods]),
            ("figures have the file", [figure.file.lower() for figure in self.figures]),
            ("tables have the file", [table.file.lower() for table in self.tables]),
            ("environments have the label", list(self.env_labels.values())),
        ):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {what} {twice[0]!r}")
        return self


def read_paper(path: Path) -> Paper:
    try:
        return Paper.model_validate(read_toml(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part + 1) if isinstance(part, int) else part for part in first["loc"] if part != "*")
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing"):
            problem += f", not {first['input']!r}"
        raise BadInput(": ".join(filter(None, [str(path), place, problem]))) from None
