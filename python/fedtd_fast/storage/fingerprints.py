"""Fingerprints of the code that runs: comments, docstrings, blank lines and line endings leave them as they are."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

# Every run takes the package's fingerprint. Python's parser would spend half a second on that, and this a twentieth.
_STRING_OR_COMMENT = re.compile(
    rb"""(
        \#[^\n]*
        | \"\"\"[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*\"\"\"
        | \'\'\'[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*\'\'\'
        | "[^"\\\n]*(?:\\.[^"\\\n]*)*"
        | '[^'\\\n]*(?:\\.[^'\\\n]*)*'
    )""",
    re.VERBOSE | re.DOTALL,
)
_STARTS_A_LINE = re.compile(rb"(?<!\\)\n[ \t]*[rRuU]?\Z")


def of_files(paths: Iterable[Path]) -> str:
    """A file that is no Python source, such as an extension, counts byte by byte."""
    contents = (essence(path.read_bytes()) if path.suffix == ".py" else path.read_bytes() for path in paths)
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:32]


def essence(source: bytes) -> bytes:
    """The source without its comments and blank lines, or the strings that stand alone as statements."""
    lines = source.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    pieces = _STRING_OR_COMMENT.split(b"\n" + lines + b"\n")
    kept, depth = [], 0
    for at in range(0, len(pieces) - 1, 2):
        code, quoted, after = pieces[at : at + 3]
        depth += len(code.translate(None, b")]}")) - len(code.translate(None, b"([{"))
        if quoted.startswith(b"#"):
            kept.append(code)
            continue
        rest = after.lstrip(b" \t")
        ends_a_line = rest.startswith(b"\n") or (not rest and pieces[at + 3].startswith(b"#"))
        if not depth and ends_a_line and _STARTS_A_LINE.search(code):
            kept.append(code.rstrip(b"rRuU"))
        else:
            # On one line, so that the blank lines and spaces inside it stay.
            kept += [code, quoted.replace(b"\n", b"\0")]
    return b"\n".join(filter(None, map(bytes.rstrip, b"".join([*kept, pieces[-1]]).split(b"\n"))))
