"""Text files of whitespace-separated numbers and ``#`` comments, plain or compressed."""

import bz2
import gzip
import io
import itertools
import lzma
import math
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, SupportsInt

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.io.models.float_parser import parse_floats

COMPRESSIONS: dict[str, Callable[[IO[bytes], Any], Any]] = {
    # The empty name keeps the temporary file's name out of the header.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0),
    ".xz": lzma.LZMAFile,
    ".bz2": bz2.BZ2File,
}
_BLOCK_SIZE = 2**20
_MAX_BYTES_PER_NUMBER = 256
"""A limit on the average, which quickly rejects a small archive of endless whitespace."""
_TOKEN = re.compile(rb"\S+")
_COMMENT = re.compile(rb"#.*")


@contextmanager
def open_binary(path: Path, mode: str) -> Iterator[IO[bytes]]:
    """Open ``path``, with the compression that its suffix names."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    with path.open(mode) as file, compression(file, mode) if compression else file as stream:
        yield stream


def _read_blocks(path: Path) -> Generator[bytes]:
    """Yield the text in blocks that end in whitespace, and not inside a comment."""
    with (
        open_binary(path, "rb") as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "replace") as text,
    ):
        try:
            while block := text.read(_BLOCK_SIZE):
                while not block[-1].isspace() and (character := text.read(1)):
                    block += character
                    if len(block) > _BLOCK_SIZE + 4 * _MAX_BYTES_PER_NUMBER:
                        block += "…"
                        break
                if block.rfind("#") > block.rfind("\n"):
                    block += text.readline(_BLOCK_SIZE)
                yield block.replace("\N{NO-BREAK SPACE}", " ").encode() + b" "
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise FieldwiseError(f"decompression failed: {error}. Copy the file again.") from error


class NumberReader:
    """Parses a file's numbers on demand into ``values``.

    With ``has_title``, the first token is stored in ``title``. ``comments`` has the text of each
    comment so far that follows a token on its line.
    """

    def __init__(self, path: Path, *, has_title: bool = False) -> None:
        self._path, self._has_title = path, has_title
        self.title, self.comments = "", list[str]()
        self.values: Array = np.empty(0)
        self._blocks, self._byte_count = self._read_number_blocks(self.comments), 0
        self._has_invalid_token = False

    def close(self) -> None:
        self._blocks.close()

    def _read_number_blocks(self, comments: list[str]) -> Generator[bytes]:
        """Yield the text without its title and comments, and append to ``comments``."""

        def blank_comment(match: re.Match[bytes]) -> bytes:
            line_start = match.string.rfind(b"\n", 0, match.start()) + 1
            if match.string[line_start : match.start()].strip():
                comments.append(match[0][1:].decode().strip())
            return b" " * len(match[0])

        with closing(_read_blocks(self._path)) as blocks:
            for index, text in enumerate(blocks):
                block = _COMMENT.sub(blank_comment, text)
                if index == 0 and self._has_title and (token := _TOKEN.search(block)):
                    self.title = token[0].decode()
                    block = block[: token.start()] + block[token.end() :]
                yield block

    def read_up_to(self, count: float) -> None:
        """Extend ``values`` to at least ``count`` entries, or to the last number of the file."""
        parts, total = [self.values], len(self.values)
        while total < count and not self._has_invalid_token and (block := next(self._blocks, None)):
            part, is_complete = parse_floats(block)
            parts.append(part)
            total, self._byte_count = total + len(part), self._byte_count + len(block)
            self._has_invalid_token = not is_complete
            if self._byte_count > 2 * _BLOCK_SIZE + _MAX_BYTES_PER_NUMBER * total:
                raise TooLargeError(
                    f"the file has over {_MAX_BYTES_PER_NUMBER} characters per number. "
                    "Remove the padding."
                )
        if len(parts) > 1:
            self.values = np.concatenate(parts)

    def has_numbers(self, count: int) -> bool:
        """Return whether the file has ``count`` numbers; raise if another token comes first."""
        self.read_up_to(count)
        if len(self.values) < count and self._has_invalid_token:
            raise self.build_error(len(self.values), "is not a number")
        return len(self.values) >= count

    def read_range(self, start: int, length: int, subject: str) -> Array:
        """Return ``length`` numbers from index ``start``. Errors call them ``subject``."""
        if not self.has_numbers(start + length):
            raise self.build_truncation_error(subject)
        return self.values[start : start + length]

    def read_count(self, index: int, subject: str, maximum: int) -> int:
        """Return the number at ``index``, which must be an integer from 0 to ``maximum``."""
        value = float(self.read_range(index, 1, subject)[0])
        if value > maximum:
            problem = f"is {subject}, past the limit of {maximum:,}"
            raise TooLargeError(*self.build_error(index, problem).args)
        if not (value >= 0 and value.is_integer()):
            raise self.build_error(index, f"should be {subject}, a non-negative integer")
        return int(value)

    def read_logarithms(self) -> Array:
        """Return the logarithm of the magnitude of every number, even beyond float64's range."""
        blocks = self._read_number_blocks([])
        return np.concatenate([parse_floats(block, as_logarithms=True)[0] for block in blocks])

    def locate_token(self, index: float) -> tuple[int, str]:
        """Return the line and the text of the token at ``index``; past the end, the last line."""
        line = 1
        with closing(self._read_number_blocks([])) as blocks:
            for block in blocks:
                if index < (token_count := len(block.split())):
                    token = next(itertools.islice(_TOKEN.finditer(block), int(index), None))
                    return line + block.count(b"\n", 0, token.start()), token[0].decode()
                index, line = index - token_count, line + block.count(b"\n")
        return line, ""

    def build_error(self, index: SupportsInt, problem: str) -> FieldwiseError:
        line, token = self.locate_token(int(index))
        return FieldwiseError(f"on line {line}, {token[:40]!r} {problem}.")

    def build_truncation_error(self, subject: str) -> FieldwiseError:
        line = self.locate_token(math.inf)[0]
        return FieldwiseError(f"the file ends on line {line}, within {subject}. Is it truncated?")
