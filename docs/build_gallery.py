"""Run the scripts of examples/gallery, and write a page and a figure for each into docs/gallery.

Usage: python docs/build_gallery.py [NAME ...]. Without names, every figure is redrawn.
"""

import ast
import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

from PIL import Image

GALLERY = Path(__file__).resolve().parent / "gallery"
# The basic use of `refine` comes first, and the sparse models last.
SCRIPTS = sorted(
    GALLERY.parents[1].glob("examples/gallery/*.py"),
    key=lambda path: (
        path.stem != "pretrained_network",
        "refine" not in path.read_text(encoding="utf-8"),
        path.stem,
    ),
)
INTRODUCTION = """# Gallery

Each page has a short script and the figure that it saves. Run the scripts in a clone, after
`pip install ".[demo]"`. The tests run them too.
"""


def draw_figure(script):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        runpy.run_path(str(script), run_name="__main__")
        with Image.open(f"{script.stem}.png") as figure:
            figure.thumbnail((1200, 1200))
            figure.convert("RGB").save(GALLERY / f"{script.stem}.jpg", quality=85)


def write_page(script):
    """Write the page of ``script``, and return its entry in the index."""
    source = script.read_text(encoding="utf-8")
    module = ast.parse(source)
    title, _, description = ast.get_docstring(module).partition("\n")
    title, name = title.rstrip("."), script.stem
    code = "\n".join(source.splitlines()[module.body[0].end_lineno :]).strip()
    figure = f"![{title}]({name}.jpg)"
    parts = [f"# {title}", description.strip(), figure]
    parts += [f"Run it with `python examples/gallery/{script.name}`.", f"```py\n{code}\n```\n"]
    (GALLERY / f"{name}.md").write_text("\n\n".join(parts), encoding="utf-8")
    return f"## [{title}]({name}.md)\n\n{figure}\n"


if __name__ == "__main__":
    GALLERY.mkdir(exist_ok=True)
    for script in SCRIPTS:
        if script.stem in sys.argv[1:] or not sys.argv[1:]:
            draw_figure(script)
    index = "\n".join([INTRODUCTION, *map(write_page, SCRIPTS)])
    (GALLERY / "index.md").write_text(index, encoding="utf-8")
