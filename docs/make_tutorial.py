"""Run the tutorial, and rewrite each of its text blocks with the output of the block before it."""

import argparse
import io
import re
import runpy
import shlex
import tarfile
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ossdg_components import cli

TUTORIAL_PATH = Path(__file__).with_name("tutorial.md")
SCRIPT = re.compile(r"^```python\n(# (\w+\.py)\n[^`]*)^```", re.MULTILINE)
BLOCK_WITH_OUTPUT = re.compile(r"^(```(sh|python)\n([^`]*)```\n\n```text\n)[^`]*", re.MULTILINE)
SPECIES = """
    daffodil snowdrop lily_of_the_valley bluebell crocus iris tiger_lily tulip fritillary sunflower
    daisy coltsfoot dandelion cowslip buttercup windflower pansy
""".split()  # noqa: SIM905
IMAGES_PER_SPECIES = 80


def write_archive(flowers_directory: Path, archive_path: Path) -> None:
    """Pack a directory for each species as 17flowers.tgz, which torchvision then does not fetch."""
    with tarfile.open(archive_path, "w:gz") as archive:
        for index, name in enumerate(SPECIES):
            paths = sorted((flowers_directory / name).glob("*"))
            for number, path in enumerate(paths, IMAGES_PER_SPECIES * index + 1):
                archive.add(path, f"jpg/image_{number:04}.jpg")


def run_block(language: str, code: str) -> str:
    """Run a Python block or one command, and return its stdout and stderr."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        if language == "python":
            exec(code, {})
        else:
            program, *arguments = shlex.split(code.replace("\\\n", ""))
            if program == "python":
                runpy.run_path(arguments[0])
            elif arguments == ["--version"]:
                with suppress(SystemExit):  # argparse exits after printing it
                    cli.main(arguments)
            elif cli.main(arguments):
                raise RuntimeError(f"{code.strip()} failed: {output.getvalue()}")
    return output.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--flowers",
        type=Path,
        metavar="DIR",
        help="Oxford Flowers 17 with a directory for each species; by default it is downloaded",
    )
    flowers_directory = parser.parse_args().flowers
    text = TUTORIAL_PATH.read_text("utf-8")
    with TemporaryDirectory() as directory:
        if flowers_directory:
            write_archive(flowers_directory, Path(directory, "17flowers.tgz"))
        for code, file_name in SCRIPT.findall(text):
            Path(directory, file_name).write_text(code, "utf-8")
        with chdir(directory):
            text = BLOCK_WITH_OUTPUT.sub(
                lambda block: block[1] + run_block(*block.group(2, 3)), text
            )
    TUTORIAL_PATH.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
