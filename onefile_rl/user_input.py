"""Reads the TOML files that users write, and names the mistakes in them."""

import difflib
import fnmatch
import re
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class BadInput(ValueError):
    """Something wrong with what was asked for. The command exits 2."""


def exit_code(command: Callable[[], int]) -> int:
    """Run a command. A mistake, or a file that cannot be read or written, becomes one line and exit code 2."""
    try:
        return command()
    except (BadInput, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except UnicodeEncodeError as error:
        print(f"error: this locale cannot write {error.object[error.start]!a}: set PYTHONUTF8=1", file=sys.stderr)
    return 2


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = re.sub("\r\n?", "\n", data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8: save it again with that encoding") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error}") from None
    except tomllib.TOMLDecodeError as error:  # Quoting the line shows up a pasted no-break space.
        lines = [text.split("\n")[int(number) - 1] for number in re.findall(r"at line (\d+)", str(error))]
        raise BadInput(": ".join([f"cannot read {path}", str(error), *map(repr, lines)])) from None


def nearest(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in sorted(known)}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=3, cutoff=0)
    return f"nearest: {', '.join(repr(by_lower_case[name]) for name in close)}" if close else "there are none"


def pick(patterns: Iterable[str], known: Iterable[str], what: str) -> list[str]:
    """The known names that the patterns match, in the patterns' order. Every pattern must match one."""
    names, picked = sorted(set(known)), []
    for pattern in patterns:
        found = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise BadInput(f"no {what} {pattern!r}; {nearest(pattern, names)}")
        picked += found
    return list(dict.fromkeys(picked))
