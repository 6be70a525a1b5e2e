"""Gives each method one colour, marker and dash pattern, for all of a report's figures."""

from typing import NamedTuple

from onefile_rl.methods import Method, meetings
from onefile_rl.report.paper import Selection

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers and dashes do it in grey.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "os^Dv<P>Xp"
DASHES = ["solid", "dashed", "dotted", "dashdot"]


class Style(NamedTuple):
    colour: str
    marker: str
    dashes: str


def style(number: int) -> Style:
    laps, place = divmod(number, len(COLOURS))
    return Style(COLOURS[place], MARKERS[number % len(MARKERS)], DASHES[laps % len(DASHES)])


def assign_styles(methods: list[Method], figures: list[list[Method]], declared: list[Selection]) -> dict[str, Style]:
    """By legend. Once the colours run out, methods that share no figure may look alike."""
    numbers: dict[str, int] = {}

    def taken(legend: str, groups: list[list[Method]]) -> set[int]:
        legends = [{method.legend for method in group} for group in groups]
        return {numbers[other] for group in legends if legend in group for other in group if other in numbers}

    legends = list(dict.fromkeys(method.legend for method in methods))
    figures = figures if len(legends) > len(COLOURS) else [methods]
    panels = [met for figure in figures for met in meetings(figure)]
    for legend in legends:
        free = sorted(set(range(len(legends))) - taken(legend, figures))
        beside = {style(number).colour for number in taken(legend, panels)}
        numbers[legend] = next((number for number in free if style(number).colour not in beside), free[0])
    styles = {legend: style(number) for legend, number in numbers.items()}
    for wanted in declared:
        usual = styles[wanted.label]
        styles[wanted.label] = usual._replace(colour=wanted.colour or usual.colour, dashes=wanted.line or usual.dashes)
    return styles
