"""Find the lines that only CUDA takes, and say which of them a test run did not reach."""

import ast
import re
from pathlib import Path

import coverage

ROOT = Path(__file__).parent.parent.parent
ON_CUDA = re.compile(
    r"== 'cuda'|!= 'cpu'|\.is_cuda|(?<!not )torch\.cuda\.is_(available|initialized)|_stream is not None|^self\.devices$"
)
OFF_CUDA = re.compile(r"!= 'cuda'|== 'cpu'|not torch\.cuda\.is_available|_stream is None|not spills|not \(is_measured")
USES_CUDA = re.compile(r"torch\.cuda\.|pin_memory|OutOfMemoryError")
# Nothing in these runs without CUDA, though they seldom name it.
ONLY_FOR_CUDA = (
    "custom_modules/memory/pinning.py",
    "custom_modules/tuning/bandwidth.py",
    "custom_modules/tuning/bench.py",
    "custom_modules/tuning/choosing.py",
    "h3core/engine/stages/tuning.py",
)
# The lines that one card cannot reach, by how they start. docs/testing.md gives the reasons.
OUT_OF_REACH = {
    "custom_modules/parallel/collectives.py": 'return torch.device("cuda", torch.cuda.current_device()) if',
}


def lines_of(nodes):
    return {part.lineno for node in nodes for part in ast.walk(node) if isinstance(part, ast.stmt)}


def cuda_lines(source):
    """The statements that use CUDA, those under a test for it, and those after a return for its absence."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ExceptHandler) and USES_CUDA.search(ast.unparse(node.type or node)):
            lines |= lines_of(node.body)
        block = getattr(node, "body", None)
        for place, statement in enumerate(block if isinstance(block, list) else ()):
            test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
            if ON_CUDA.search(test):
                lines |= lines_of(statement.body)
            elif OFF_CUDA.search(test):
                leaves = isinstance(statement.body[-1], ast.Return | ast.Raise)
                lines |= lines_of([*statement.orelse, *(block[place + 1 :] if leaves else ())])
            elif not hasattr(statement, "body") and USES_CUDA.search(ast.unparse(statement)):
                lines.add(statement.lineno)
    return lines


def cpu_lines(source):
    """The statements under a test for CUDA's absence."""
    tests = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If))
    return lines_of(line for node in tests if OFF_CUDA.search(ast.unparse(node.test)) for line in node.body)


def source_files():
    return [
        file for folder in ("h3core", "trainers", "custom_modules") for file in sorted((ROOT / folder).rglob("*.py"))
    ]


def report(data_file):
    """Print the coverage, and return 1 if a line that only CUDA takes was missed."""
    measured = coverage.Coverage(data_file=data_file, config_file=ROOT / "pyproject.toml")
    measured.combine()
    total = reached = for_cuda = 0
    missed, excused = [], 0
    for file in source_files():
        name, source = file.relative_to(ROOT).as_posix(), file.read_text(encoding="utf-8")
        _, statements, _, missing, _ = measured.analysis2(str(file))
        wanted = set(statements) - cpu_lines(source) if name in ONLY_FOR_CUDA else cuda_lines(source) & set(statements)
        total, reached, for_cuda = (
            total + len(statements),
            reached + len(statements) - len(missing),
            for_cuda + len(wanted),
        )
        for line in sorted(wanted & set(missing)):
            text = source.splitlines()[line - 1].strip()
            if text.startswith(OUT_OF_REACH.get(name, ())):
                excused += 1
            else:
                missed.append(f"{name}:{line}: {text}")
    print(f"Reached {reached / total:.0%} of all {total:,} statements.")
    print(f"Reached {for_cuda - excused - len(missed)} of the {for_cuda} that only CUDA takes.")
    for line in missed:
        print("Not reached:", line)
    return int(bool(missed))
