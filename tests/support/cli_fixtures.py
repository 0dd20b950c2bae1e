import pytest
from click.testing import CliRunner

from fieldwise.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command line in an empty directory, and return its output; it must succeed."""
    monkeypatch.chdir(tmp_path)

    def invoke(line, succeeds=True):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert (result.exit_code == 0) == succeeds, result.output
        return result

    return invoke


@pytest.fixture
def run_rejected(run, tmp_path):
    """Run a command line that must fail in one line and change no file, and return that line."""

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def invoke(line):
        before = read_files()
        lines = run(line, succeeds=False).stderr.splitlines()
        (message,) = [text for text in lines if not text.startswith("Compiling")]
        assert read_files() == before
        return message

    return invoke
