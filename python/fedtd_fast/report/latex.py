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
    kind = "table*" if table.wide else "table"
    lines = [
        rf"\begin{{{kind}}}",
        r"\centering\setlength{\tabcolsep}{4pt}",
        rf"\caption[{{{escaped(table.title)}}}]{{{escaped(table.title)}. {escaped(table.caption)}}}",
        rf"\label{{tab:{table.name}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
        r"\toprule",
        *_spans(table),
        _row(map(escaped, table.header)),
        r"\midrule",
        *(_row(_entry(entry, stacked=table.wide) for entry in row) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def document_source(tables: Iterable[Table]) -> str:
    inputs = "".join(f"\\input{{{table.name}}}\\clearpage\n" for table in tables)
    packages = "\\usepackage{booktabs,graphicx}\n\\usepackage[margin=2cm]{geometry}\n"
    return f"\\documentclass{{article}}\n{packages}\\begin{{document}}\n{inputs}\\end{{document}}\n"


def _spans(table: Table) -> list[str]:
    if not table.spans:
        return []
    placed = zip(table.spans, table.span_starts, strict=True)
    rules = "".join(rf"\cmidrule(lr){{{start + 1}-{start + width}}}" for (heading, width), start in placed if heading)
    return [_row(rf"\multicolumn{{{width}}}{{c}}{{{escaped(heading)}}}" for heading, width in table.spans), rules]


def _row(boxes: Iterable[str]) -> str:
    return " & ".join(boxes) + r" \\"


def _entry(entry: Entry, *, stacked: bool) -> str:
    text = rf"\textbf{{{escaped(entry.text)}}}" if entry.bold else escaped(entry.text)
    mark = rf"\textsuperscript{{{escaped(entry.mark)}}}" if entry.mark else ""
    if not entry.aside:
        return text + mark
    aside = rf"{{\scriptsize {escaped(entry.aside)}}}"
    if stacked:
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}{mark}\\[-3pt]{aside}\end{{tabular}}"
    return rf"{text}{mark}\,{aside}"
