"""Converts between settings and the words of a script's command line."""

import json
from typing import Any


def flag_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def flag_values(words: list[str]) -> dict[str, list[str]]:
    """The words after each flag, by the flag's name. The last of a name wins, as it does in the scripts."""
    flags, values = {}, list[str]()
    for word in words:
        if word.startswith("--"):
            name, *values = word.split("=", 1)
            flags[flag_name(name)] = values
        else:
            values.append(word)
    return flags


def as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for key, value in settings.items():
        name = flag_name(key)
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        else:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            text = text.removesuffix(".0") if isinstance(value, float) else text
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return words
