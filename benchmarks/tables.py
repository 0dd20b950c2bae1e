"""Tables of results: printed as Markdown, saved as JSON, and copied into the manual.

A page of the manual shows the saved result NAME between ``<!-- table: NAME -->`` and
``<!-- end -->``. ``python -m benchmarks.tables`` rewrites those parts of every page.
"""

import json
import platform
import re
import sys
from contextlib import contextmanager
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
_TABLE_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_recorded_tables = []


def benchmark(function):
    """Mark a function that ``python -m benchmarks`` runs. Its parameters name its options."""
    return function


def format_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def format_table(columns, rows):
    return "\n".join(map(format_row, [columns, ["---"] * len(columns), *rows]))


def print_header(*columns):
    """Start a table with these column titles."""
    _recorded_tables.append({"columns": [str(title) for title in columns], "rows": []})
    print("\n" + format_table(columns, []))


def print_row(*cells):
    """Add a row to the current table."""
    _recorded_tables[-1]["rows"].append([str(cell) for cell in cells])
    print(format_row(cells), flush=True)


@contextmanager
def record_tables():
    """Yield the list that collects the tables printed inside the block."""
    _recorded_tables.clear()
    yield _recorded_tables


def describe_machine():
    """Return the GPU if one was used, or else the CPU with its vector width, and the Python."""
    import llvmlite.binding as llvm
    import psutil

    python = f"Python {platform.python_version()}"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {python}"
    features = llvm.get_host_cpu_features()
    widths = [
        name for name, flag in [("AVX-512", "avx512f"), ("AVX2", "avx2")] if features.get(flag)
    ]
    vectors = [*widths, platform.machine()][0]
    return f"{llvm.get_host_cpu_name()} CPU with {vectors}, {psutil.cpu_count()} cores, {python}"


def save_results(name, tables):
    text = json.dumps({"machine": describe_machine(), "tables": tables}, ensure_ascii=False)
    # One row a line keeps diffs readable.
    (RESULTS / f"{name}.json").write_text(text.replace("], [", "],\n[") + "\n", encoding="utf-8")


def render_page(text):
    """Return the Markdown ``text`` with each table block filled in from the saved results."""

    def render_block(match):
        if not (path := RESULTS / f"{match[2]}.json").exists():
            notice = f"Not measured: run `python -m benchmarks {match[2]} --save`."
            return f"{match[1]}\n{notice}\n\n{match[3]}"
        saved = json.loads(path.read_text(encoding="utf-8"))
        parts = [format_table(**table) for table in saved["tables"]]
        caption = f"*`python -m benchmarks {match[2]}`: {saved['machine']}.*"
        return match[1] + "\n" + "\n\n".join([*parts, caption]) + "\n\n" + match[3]

    return _TABLE_BLOCK.sub(render_block, text)


def update_pages():
    for page in DOCS.rglob("*.md"):
        page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    update_pages()
