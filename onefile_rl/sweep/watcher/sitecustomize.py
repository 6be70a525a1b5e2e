"""Notes which of the user's files a run reads, and where it keeps its curves.

A sweep puts this folder on a run's PYTHONPATH, so Python loads this file first, in the run's worker processes too. It
appends rows of [event, path, digest] to the file that ONEFILE_RL_TRAIL names. It uses only the standard library, and
takes itself out of `sys.modules`, where a script would count it among the user's modules.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.metadata
import json
import os
import sys
import threading
import time
import types
from typing import Any

TRAIL, SCRIPT = "ONEFILE_RL_TRAIL", "ONEFILE_RL_SCRIPT"
MAX_VERSIONS = 3  # A file that a run sees change this often is how it talks to another program.
WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_CREAT
EVENTS = {"open", "exec", "os.rename", "os.listdir", "os.scandir", "sqlite3.connect", "import", "ctypes.dlopen"}
CACHE = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "")
SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/bin/", "/usr/lib/", "/usr/share/", CACHE)
# What these read is their own: caches, fonts, logins, and source lines for a traceback.
COMPILERS = ("torch._", "torch.fx", "triton", "numba", "jax._src.compil")
LOGGERS = ("torch.utils.tensorboard", "tensorboard", "wandb", "matplotlib", "moviepy")
TOOLS = (*COMPILERS, *LOGGERS, "importlib.metadata", "linecache", "inspect", "tempfile")
IMPORTING = ("_find_and_load", "_fill_cache")


def code_digest(source: bytes) -> str:
    """The same for sources that differ only in comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return hashlib.sha256(source).hexdigest()[:16]
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


def file_digest(path: str) -> str:
    """Empty if there is no such file to read."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        if path.endswith(".py"):
            return code_digest(file.read())
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def installed_folders() -> list[str]:
    """The standard library and the installed packages, those of `pip install --target` among them."""
    folders = [os.path.dirname(os.__file__)]
    for entry in filter(os.path.isdir, sys.path):
        if os.path.basename(entry) in ("site-packages", "dist-packages"):
            folders.append(entry)
            continue
        for name in os.listdir(entry):
            if name.endswith(".dist-info") and os.path.isfile(record := os.path.join(entry, name, "RECORD")):
                with open(record, encoding="utf-8") as lines:
                    tops = {line.split(",")[0].split("/")[0] for line in lines}
                folders += [os.path.join(entry, top) for top in tops - {"..", ""}]
    return folders


class Watcher:
    def __init__(self, trail: str, script: str) -> None:
        self.trail, self.script, self.began = trail, script, time.time()
        folders = [*installed_folders(), *SYSTEM, __file__]
        self.foreign = tuple(os.path.abspath(folder) + os.sep for folder in folders)
        self.scratch = os.path.abspath(os.environ.get("TMPDIR") or "/tmp") + os.sep
        self.noted: dict[tuple[str, str], set[Any]] = {}  # the versions seen, by event and path
        self.inside = threading.local()
        self.real_exists = os.path.exists

    def is_own(self, path: str) -> bool:
        return not path.startswith("<") and not (path + os.sep).startswith(self.foreign)

    def reader(self, importing: bool) -> str | None:
        """The nearest file of the user's on the stack, or "". None if an import or a tool is reading for itself."""
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code.co_qualname.partition(".")[0] == "source_hash":  # The script is looking for its modules.
                return None
            if self.is_own(frame.f_code.co_filename):
                return str(frame.f_code.co_filename)
            module = str(frame.f_globals.get("__name__"))
            if module.startswith(TOOLS) or (frame.f_code.co_name in IMPORTING and not importing):
                return None
            frame = frame.f_back
        return ""

    def note(self, event: str, name: Any) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if not self.is_own(path) or path == self.script or path.endswith(".pyc"):
            return
        reader = self.reader(importing=event == "import")
        if reader is None:
            return
        versions, version = self.noted.setdefault((event, path), set()), None
        if event in ("read", "import"):
            if not os.path.isfile(path) or len(versions) >= MAX_VERSIONS:
                return
            if reader == self.script and self.real_exists(os.path.join(os.path.dirname(path), "metrics.csv")):
                return  # a stored run
            status = os.stat(path)
            if not versions and status.st_mtime > self.began and path.startswith(self.scratch):
                return  # a temporary file, made for this run
            version = status.st_mtime_ns, status.st_size
        if version not in versions:
            versions.add(version)
            row = [event, path, file_digest(path) if version else ""]
            with open(self.trail, "a", encoding="ascii") as trail:
                trail.write(json.dumps(row) + "\n")

    def notice(self, event: str, name: Any) -> None:
        """Note it, without ever failing the run, or noting the files that noting opens."""
        if not getattr(self.inside, "busy", False):
            self.inside.busy = True
            try:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    self.note(event, name)
            finally:
                self.inside.busy = False

    def hook(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in EVENTS:
            return
        if event == "open":
            self.notice("write" if details[2] & WRITING else "read", details[0])
        elif event == "os.rename":
            self.notice("write", details[1])
        elif event == "exec":
            self.notice("import", getattr(details[0], "co_filename", None))
        elif event == "import":  # Only a compiled extension comes with its file.
            self.notice("import", details[1])
        elif event == "ctypes.dlopen":
            self.notice("import", details[0])
        else:
            self.notice("read" if event == "sqlite3.connect" else "list", details[0] or ".")

    def exists(self, path: Any) -> bool:
        """Compiled code opens files unseen, but its wrapper tends to ask first, as Gymnasium does for MuJoCo's XML."""
        found = self.real_exists(path)
        if found and sys._getframe(1).f_code.co_filename != self.script:
            self.notice("read", path)
        return found


def version_of(distribution_name: str) -> str:
    """A stored sweep's scripts of 0.1 and 0.2 ask for the version of Box2D, whose package is now box2d-py."""
    renamed = distribution_name == "Box2D" and list(importlib.metadata.distributions(name="box2d-py"))
    return importlib.metadata.distribution("box2d-py" if renamed else distribution_name).version


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    del sys.modules[__name__]
    try:
        importlib.import_module(__name__)  # the one that this file hides
    except ImportError:
        sys.modules[__name__] = types.ModuleType(__name__)
    if TRAIL in os.environ and sys.version_info >= (3, 11):  # A simulator may bring an older Python.
        watcher = Watcher(os.environ[TRAIL], os.environ[SCRIPT])
        sys.addaudithook(watcher.hook)
        os.path.exists = watcher.exists
        importlib.metadata.version = version_of
