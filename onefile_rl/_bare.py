"""Makes a script's bare copy: its own text down to the runtime, less what only that runtime uses, over a plain one.

The plain runtime is bare_runtime.py.in. A line there that ends in `# if: TEXT` is only for the scripts that hold that
text, and one that ends in `# unless: TEXT` only for the others.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

FUNCTIONS = {"state_dict", "load_state_dict", "render", "close", "reserve", "_memory_limit", "observation_size"}
STATEMENTS = r"checkpointed \|?=|(self.nbytes = )?reserve\(|if film:|if options and args.preset"
REWRITES = [  # patterns and their replacements, in order
    (r"closing\(envs\), open_run\(args, checkpointed\)", "Run(args, agent)"),
    (r", film: bool( = False)?|, film(?=\))|, processes=args.async_envs|, or score a saved model", ""),
    (r"base_env\(args\)", "Scored(gym.make(args.env_id, **args.env_kwargs))"),
    (r"base_env\(replace\(args, env_kwargs=options\)\)", "Scored(gym.make(args.env_id, **options))"),
    (r"observation_size\(env\)", "gym.spaces.flatdim(env.observation_space)"),
    (r'(?s), "mujoco"(?=\])|    "mujoco": Args\(.*?\n    \),\n', ""),  # Only the reference and fast presets stay.
    (r"(?m)^ +with refusing\(.*\n    (.*\n)", r"\1"),
    (r"\brequire\((.*)\)(?=  #|\n)", r"assert \1"),
    (r'\bfinite\((.*), "[^"]*"\)', r"\1"),
    (r"\bsay\(", "print("),
    (r"(?m)^# ==== (?!The algorithm's parts).*\n\n+", ""),  # These titles serve to keep shared sections equal.
]


def unwanted(text: str) -> Iterator[range]:
    """The indices of the lines that only the full runtime needs."""
    statements = STATEMENTS if "nn.Conv2d" in text else STATEMENTS + "|if platform.libc_ver"  # for large tensors
    for node in ast.walk(ast.parse(text)):
        function = isinstance(node, ast.FunctionDef) and node.name in FUNCTIONS
        if isinstance(node, ast.stmt) and (function or re.match(statements, ast.unparse(node))):
            blank_lines = (1 if node.col_offset else 2) if function else 0
            yield range(node.lineno - 1 - blank_lines, node.end_lineno or node.lineno)


def unread_flags(text: str) -> Iterator[range]:
    nodes = list(ast.walk(ast.parse(text)))
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("args")}
    (flags,) = (node.body for node in nodes if isinstance(node, ast.ClassDef) and node.name == "Args")
    for flag in flags:
        if isinstance(flag, ast.AnnAssign) and ast.unparse(flag.target) not in read | {"preset"}:
            yield range(flag.lineno - 1, flag.lineno)


def without(text: str, spans: Iterable[range]) -> str:
    dropped = {index for span in spans for index in span}
    return "".join(line for index, line in enumerate(text.splitlines(keepends=True)) if index not in dropped)


def used_names(text: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def plain_runtime(algorithm: str) -> str:
    """The lines and functions of the plain runtime that `algorithm` needs."""
    text = Path(__file__).with_name("bare_runtime.py.in").read_text(encoding="utf-8")
    lines = [re.fullmatch(r"(.*?)(?:  # (if|unless): (.*))?", line) for line in text.splitlines()]
    kept = [line[1] for line in lines if line and (not line[2] or (line[3] in algorithm) == (line[2] == "if"))]
    text = "\n".join(kept) + "\n"
    used = used_names(algorithm + text)
    spare = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef) and node.name not in used]
    return without(text, [range(node.lineno - 3, node.end_lineno or 0) for node in spare])


def with_needed_imports(text: str) -> str:
    """Without the imports that nothing uses, and without their packages in the header."""
    used = used_names(text)

    def needed(line: re.Match[str]) -> str:
        names = [name for name in line[2].split(", ") if name.split(" as ")[-1].partition(".")[0] in used]
        return f"{line[1]}{', '.join(names)}\n" if names else ""

    text = re.sub(r"(?m)^((?:from \S+ )?import )(.*)\n", needed, text)
    text = text.replace("import importlib.metadata\nimport importlib.util\n", "import importlib\n")
    header = re.search(r"(?s)# dependencies = \[\n.*?# \]\n", text)
    assert header
    packages = [each for each in re.findall(r'"[^"]+"', header[0]) if not re.match('"(filelock|moviepy|psutil)', each)]
    half = len(packages) // 2
    return text.replace(
        header[0], f"# dependencies = [{', '.join(packages[:half])},\n#     {', '.join(packages[half:])}]\n"
    )


def bare_copy(script: Path, name: str) -> str:
    """The text of the bare copy, for a file called `name`."""
    text = script.read_text(encoding="utf-8").partition("# ==== Runtime ====")[0]
    text = without(text, unwanted(text))
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    if re.fullmatch(r"[\w.-]+", name):  # The second example, --evaluate, stays with the full script.
        text = text.replace(f"python algos/{script.name}", f"python {name}", 1)
    text += plain_runtime(text)
    return with_needed_imports(without(text, unread_flags(text)))
