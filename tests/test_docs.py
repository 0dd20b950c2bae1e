import re
import runpy
import shutil
from pathlib import Path

import pytest

from benchmarks.tables import render_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
GALLERY_SCRIPTS = sorted(ROOT.glob("examples/gallery/*.py"))
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PRETRAINED_MODEL = re.compile(r'from_pretrained\("(.+?)"')


def skip_unless_downloadable(model_name):
    import transformers

    try:
        transformers.AutoModel.from_pretrained(model_name)
    except OSError:
        pytest.skip(f"{model_name} is not cached and cannot be downloaded")


def get_test_id(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=get_test_id)
def test_page_examples_run_and_tables_are_current(page, tmp_path, monkeypatch):
    """A page's ``python`` blocks run in order, as one script. Blocks marked ``py`` do not run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    text = page.read_text(encoding="utf-8")
    exec("\n".join(PYTHON_BLOCK.findall(text)), {"__name__": "example"})
    assert render_page(text) == text


@pytest.mark.parametrize("script", GALLERY_SCRIPTS, ids=get_test_id)
def test_gallery_script_saves_its_figure(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if match := PRETRAINED_MODEL.search(script.read_text(encoding="utf-8")):
        skip_unless_downloadable(match[1])
    runpy.run_path(str(script), run_name="__main__")
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 0
    assert (ROOT / "docs" / "gallery" / f"{script.stem}.jpg").is_file()
