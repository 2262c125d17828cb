"""Tables as LaTeX. They need the packages booktabs and graphicx."""

from collections.abc import Iterable

from fedtd_fast.report.document import Entry, Table
from fedtd_fast.report.labels import plain

_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # After the end of a row, these would be read as its arguments.
        "[": "{[}",
        "*": "{*}",
        "-": "-{}",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
        "Δ": r"$\Delta$",
        "†": r"\dag{}",
    }
)


def escaped(text: str) -> str:
    return plain(text).translate(_ESCAPES)


def table_source(table: Table) -> str:
    """A float that shrinks to the width of the line if it must."""
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption[{{{escaped(table.title)}}}]{{{escaped(table.title)}. {escaped(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
        r"\toprule",
        *_spans(table),
        _row(map(escaped, table.header)),
        r"\midrule",
        *(_row(map(_entry, row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def document_source(tables: Iterable[Table]) -> str:
    inputs = "".join(f"\\input{{{table.name}}}\\clearpage\n" for table in tables)
    packages = "\\usepackage{booktabs,graphicx}\n"
    return f"\\documentclass{{article}}\n{packages}\\begin{{document}}\n{inputs}\\end{{document}}\n"


def _spans(table: Table) -> list[str]:
    if not table.spans:
        return []
    placed = zip(table.spans, table.span_starts, strict=True)
    rules = "".join(rf"\cmidrule(lr){{{start + 1}-{start + width}}}" for (heading, width), start in placed if heading)
    return [_row(rf"\multicolumn{{{width}}}{{c}}{{{escaped(heading)}}}" for heading, width in table.spans), rules]


def _row(boxes: Iterable[str]) -> str:
    return " & ".join(boxes) + r" \\"


def _entry(entry: Entry) -> str:
    text = rf"\textbf{{{escaped(entry.text)}}}" if entry.bold else escaped(entry.text)
    mark = rf"\textsuperscript{{{escaped(entry.mark)}}}" if entry.mark else ""
    return text + mark + (rf"\,{{\scriptsize {escaped(entry.aside)}}}" if entry.aside else "")
