"""A text file, gzipped or not, in the encoding that the user states."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats

MAX_ROW_BYTES = 2**24


def _known(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"data.encoding must be one that Python knows, as cp1252 or utf-16, not {name!r}.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


Encoding = Annotated[str, AfterValidator(_known)]


@dataclass(frozen=True)
class Text:
    """`content` is UTF-8 that stands in for the file's, line for line."""

    path: Path
    encoding: str = "utf-8"
    content: bytes | None = None

    def lines(self) -> Iterator[str]:
        with self._opened(newline="") as file:
            while line := file.readline(MAX_ROW_BYTES):
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"it has a row past the limit of {MAX_ROW_BYTES // 2**20} MiB.")
                yield line

    def first_line(self) -> str:
        return next((line.strip("\r\n") for line in self.lines() if line.strip()), "")

    def read(self, *, growth: float) -> str:
        self.require_memory(growth)
        with self._opened(newline=None) as file:
            return file.read()

    def rewritten(self, *patterns: tuple[str, str, str]) -> "Text":
        """For each (sign, pattern, replacement). A pattern is looked for only if the text holds its sign."""
        text = self.read(growth=5)
        for sign, pattern, replacement in patterns:
            if sign in text:
                text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        return replace(self, encoding="utf-8", content=text.encode())

    def require_memory(self, growth: float) -> None:
        """`growth` is how many times its size the text will take."""
        fitting = int(memory.budget() / growth)
        size = formats.unpacked_size(self.path, stop_at=fitting) if self.content is None else len(self.content)
        formats.require_memory(int(growth * size))

    def stream(self) -> Any:
        """The bytes, for Arrow to decode."""
        if self.content is not None:
            return pa.BufferReader(self.content)
        return pa.input_stream(self.path, compression="gzip" if formats.is_gzip(self.path) else None)

    @contextmanager
    def _opened(self, newline: str | None) -> Iterator[IO[str]]:
        opener: Any = gzip.open if formats.is_gzip(self.path) else open
        raw = opener(self.path, "rb") if self.content is None else io.BytesIO(self.content)
        try:
            with io.TextIOWrapper(
                raw, "utf-8-sig" if self.encoding == "utf-8" else self.encoding, newline=newline
            ) as file:
                yield file
        except UnicodeError as error:
            raise InputError(
                f"it is not {self.encoding.upper()} text. Set data.encoding to the one that it was saved in, such as "
                "cp1252 or utf-16."
            ) from error
