"""The README and docs/: every example runs, every link leads somewhere, and the references are complete.

The blocks of a page run in order, in one empty folder, on the CPU. A block's language and first line say what it is:

- `python` runs in the page's one process, and `cpp` is the body of a `main` of its own, after the lines of PRELUDE.
- `sh`, or an indented block, runs in bash, without the commands of EXEMPT.
- `ir` is parsed, and must meet its stage's spec.
- A comment that names a file of the repository starts an excerpt, whose lines that file must have.
- A comment that names any other file starts that file, which a later command of the page must name.
- `text output` has lines that the page's examples must have printed by then. Plain `text`, which is for
  diagrams, synopses and quotations, is not checked.

In an excerpt and in output, `...` stands for any part of a line, and the numbers of IR nodes may differ.
"""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from checkpoints import PROGRAM
from test_collectives import ENVIRONMENT as ONE_MACHINE_MPI

ROOT = Path(__file__).parents[2]
BUILD = Path(PROGRAM).resolve().parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
PRELUDE = "#include <pellucid/pellucid.h>\nnamespace pel = pellucid;\n"

EXEMPT = {
    r"\b(make (build|build-tests|demo|test)|cmake --build)\b": "builds Pellucid, or is this very run",
    r"\b(apt-get install|pip (install|wheel)|python3 -m venv)\b": "installs, as scripts/check-packages does in CI",
    r"\brandom_programs\b": "takes minutes, and test_random_programs.py runs a shorter range",
    r"\bbench/\w+\.py\b": "is a benchmark, which takes minutes and an idle machine",
}


@dataclasses.dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"

    @property
    def file(self) -> str | None:
        named = re.match(r"(?:#|//) ([\w/]+\.\w+)\n", self.text)
        return named[1] if named else None

    @property
    def kind(self) -> str:
        if self.file:
            return "excerpt" if "/" in self.file else "file"
        return self.language


def parse(page: str, text: str) -> tuple[list[Block], str]:
    """The blocks of a page, and its prose."""
    fenced_or_indented = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$|(?<=\n\n)((?: {4}.*\n)+)", re.MULTILINE)
    blocks = [
        Block(page, text.count("\n", 0, found.start()) + (1 if found[3] else 2), *shape)
        for found in fenced_or_indented.finditer(text)
        for shape in [("sh", found[3]) if found[3] else (found[1], found[2])]
    ]
    return blocks, fenced_or_indented.sub("", text)


def blocks_of(page: str) -> list[Block]:
    return parse(page, (ROOT / page).read_text())[0]


def prose_of(page: Path) -> str:
    return parse(page.name, page.read_text())[1]


def first_missing(wanted: str, text: str) -> str | None:
    """The first line of `wanted` that `text` does not have after those before it."""

    def plain(line: str) -> str:
        return re.sub(r"%\d+", "%", " ".join(line.split()))

    rest = map(plain, text.splitlines())
    for line in filter(None, map(plain, wanted.splitlines())):
        pattern = re.compile(".*".join(re.escape(part.strip()) for part in line.split("...")))
        if line != "..." and not any(map(pattern.fullmatch, rest)):
            return line
    return None


def commands_of(block: Block) -> str:
    lines = block.text.replace("\\\n", "").splitlines()
    return "\n".join(line for line in lines if not any(re.search(exempt, line) for exempt in EXEMPT))


def cpp_of(block: Block) -> str:
    if block.kind == "cpp":
        return block.text
    text = f'R"ir({block.text})ir"'
    is_graph = block.text.startswith("pellucid graph")
    check = f"type_verify(tensor_spec(), parse_node({text}))" if is_graph else f"verify_program(parse_program({text}))"
    return f"#include <pellucid/ir/text.h>\n#include <pellucid/spec/stages.h>\nusing namespace pel::ir;\n{check};"


def function_of(block: Block) -> str:
    return re.sub(r"\W", "_", str(block))


@pytest.fixture(scope="module")
def cpp_examples(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One program that runs the C++ block which its argument names, since the headers take seconds to compile."""
    blocks = [block for page in PAGES for block in blocks_of(page) if block.kind in ("cpp", "ir")]
    include = re.compile(r"^#include .*", re.MULTILINE)
    source = [*(line for block in blocks for line in include.findall(cpp_of(block))), PRELUDE]
    for block in blocks:
        source += [f"void {function_of(block)}() {{", f'#line {block.line} "{block.page}"']
        source += [include.sub("", cpp_of(block)), "}"]
    source.append("int main(int, char** arguments) {")
    source += [f'if (arguments[1] == std::string("{block}")) return {function_of(block)}(), 0;' for block in blocks]
    source.append("return 1; }")
    program = tmp_path_factory.mktemp("cpp") / "examples"
    program.with_suffix(".cpp").write_text("\n".join(source))

    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE))
    flags = shlex.split(f"{cache['CMAKE_CXX_FLAGS']} {cache['CMAKE_EXE_LINKER_FLAGS']}")
    command = [cache["CMAKE_CXX_COMPILER"], *flags, "-std=c++20", "-O0", f"-I{ROOT}/include", f"{program}.cpp"]
    command += [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lpellucid", "-lpellucid_core", "-pthread", "-ldl"]
    built = subprocess.run(
        [*command, cache["PELLUCID_PCRE2"], cache["PELLUCID_UTF8PROC"], "-o", program], capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return program


# Python's blocks run in this process, which starts the others between them. A null byte follows what each prints.
RUNNER = """
import ast, subprocess, sys
names = {"__name__": "__main__"}
for page, line, step in ast.literal_eval(sys.argv.pop()):
    if isinstance(step, str):
        exec(compile("\\n" * (line - 1) + step, page, "exec"), names)
    elif subprocess.run(step).returncode != 0:
        sys.exit(f"{page}:{line} failed")
    print("\\0", flush=True)
"""


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_the_examples_of_a_page_run(page: str, tmp_path: Path, request: pytest.FixtureRequest) -> None:
    blocks = blocks_of(page)
    steps: list[str | list[str]] = []
    for block in blocks:
        step: str | list[str] = ""
        match block.kind:
            case "python":
                step = block.text
            case "cpp" | "ir":
                step = [str(request.getfixturevalue("cpp_examples")), str(block)]
            case "sh":
                step = ["bash", "-euo", "pipefail", "-c", commands_of(block)]
                if "mpirun" in step[-1] and not shutil.which("mpirun"):
                    pytest.skip(f"{block} needs mpirun")
            case "file":
                users = [commands_of(later) for later in blocks if later.kind == "sh" and later.line > block.line]
                assert any(block.file in commands for commands in users), f"{block}: no command uses {block.file}"
                (tmp_path / block.file).write_text(block.text)
            case "excerpt":
                missing = first_missing(block.text.partition("\n")[2], (ROOT / block.file).read_text())
                assert not missing, f"{block}: {block.file} does not have: {missing}"
            case kind:
                assert kind in ("text", "text output"), f"{block}: nothing runs a block of the language {kind!r}"
        steps.append(step)

    (tmp_path / "tests").symlink_to(ROOT / "tests")
    environment = os.environ | ONE_MACHINE_MPI | {"PELLUCID_THREADS": "2"}
    environment["PATH"] = os.pathsep.join([str(BUILD), str(Path(sys.executable).parent), os.environ["PATH"]])
    numbered = [(str(ROOT / page), block.line, step) for block, step in zip(blocks, steps, strict=True)]
    ran = subprocess.run(
        [sys.executable, "-c", RUNNER, repr(numbered)],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(ran.stdout)
    assert ran.returncode == 0, ran.stderr
    printed = ran.stdout.split("\0")
    assert len(printed) == len(blocks) + 1, "an example ended the process"
    for number, block in enumerate(blocks):
        if block.kind == "text output":
            missing = first_missing(block.text, "".join(printed[:number]))
            assert not missing, f"{block}: no example printed: {missing}"


def test_blocks_are_found_and_lines_are_matched_in_order() -> None:
    blocks, prose = parse("a.md", "# A\n\n    ls\n\n```\nx\n```\n\n```c\n// main.c\n\n    y\n```\nEnd\n")
    assert [(block.line, block.kind) for block in blocks] == [(3, "sh"), (6, ""), (10, "file")]
    assert prose.split() == ["#", "A", "End"]
    assert first_missing("%1 = add ...\n...\nb", "%7 = add (x)\nc\n  b") is None
    assert first_missing("b\na", "a\nb") == "a"
    assert first_missing("add", "add (x)") == "add"


def links_of(page: str) -> Iterator[tuple[Path, str]]:
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(ROOT / page))):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page: str) -> None:
    for file, anchor in links_of(page):
        assert file.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_the_readme_links_every_page() -> None:
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {file for file, _ in links_of("README.md")}


def test_the_table_of_switches_has_those_that_the_source_reads() -> None:
    sources = [file for folder in ("src", "cli", "python") for file in (ROOT / folder).rglob("*.cpp")]
    read = set()
    for text in (file.read_text() for file in sources):
        read.update(re.findall(r'_switch\("(\w+)"', text), re.findall(r'"(PELLUCID_\w+)"', text))
        # A name that reaches the reader through a variable is known by its form.
        if "_switch(name" in text:
            read.update(re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', text))
    first_cells = re.findall(r"^\| (`.*?) \|", prose_of(ROOT / "docs/switches.md"), re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"\w+", cell)} == read


def test_the_page_of_commands_has_every_command_and_option() -> None:
    def help_of(*command: str) -> str:
        return subprocess.run([PROGRAM, *command, "--help"], capture_output=True, text=True, check=True).stdout

    page = (ROOT / "docs/cli.md").read_text()
    commands = re.findall(r"^  (\w+) ", help_of().lower().partition("subcommands:")[2], re.MULTILINE)
    assert commands == re.findall(r"^## ([a-z]+)$", page, re.MULTILINE)
    options = {option for command in commands for option in re.findall(r"--[a-z-]+", help_of(command))}
    assert options | {"--version"} == set(re.findall(r"--[a-z][a-z-]+", page))


def test_the_api_reference_is_current() -> None:
    written = subprocess.run([sys.executable, ROOT / "scripts/api_reference.py"], capture_output=True, text=True)
    assert written.returncode == 0, written.stderr
    assert (ROOT / "docs/api.md").read_text() == written.stdout, "run python scripts/api_reference.py >docs/api.md"
