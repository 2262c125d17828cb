"""Tables as LaTeX. They need the packages booktabs and graphicx."""

from collections.abc import Iterable, Iterator

from fedtd_fast.report import labels
from fedtd_fast.report.document import Box, Table

# Letters in a line, and lines in a float.
HEADING_WIDTH, LABEL_WIDTH, VERDICT_WIDTH, MAX_LINES = 10, 36, 21, 44
PACKAGES = r"\usepackage{booktabs,graphicx}"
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
        "†": r"$\dagger$",
        "×": r"$\times$",
        "…": r"\dots{}",
    }
)


def escaped(text: str) -> str:
    return labels.plain(text).translate(_ESCAPES)


def table_source(table: Table) -> str:
    """As many floats as the rows need. Each shrinks to the width of the line if it must."""
    return f"% The document's preamble needs {PACKAGES}\n{_floats(table)}"


def _floats(table: Table) -> str:
    return "".join(_float(table, rows, number) for number, rows in enumerate(_parts(table)))


def _parts(table: Table) -> Iterator[list[str]]:
    rows: list[str] = []
    used = 0
    for row in table.rows:
        boxes = [_lines(entry, table, column) for column, entry in enumerate(row)]
        height = max(map(len, boxes))
        if rows and used + height > MAX_LINES:
            yield rows
            rows, used = [], 0
        rows.append(_row(_stacked(lines, table, column) for column, lines in enumerate(boxes)))
        used += height
    yield rows


def _float(table: Table, rows: list[str], number: int) -> str:
    kind, title = "table*" if table.wide else "table", escaped(table.title + ", continued" * bool(number))
    headings = (labels.lines(heading, HEADING_WIDTH) for heading in table.header)
    remarks = [rf"\par{{\footnotesize {escaped(remark)}.\par}}" for remark in table.remarks]
    lines = [
        rf"\begin{{{kind}}}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption[{{{title}}}]{{{title}. {escaped(table.caption)}}}",
        rf"\label{{tab:{table.name}{f'-part-{number + 1}' * bool(number)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
        r"\toprule",
        *_spans(table),
        _row(_stacked([*map(escaped, lines)], table, column, "b") for column, lines in enumerate(headings)),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}\par\smallskip",
        *remarks,
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def document_source(tables: Iterable[Table]) -> str:
    """It compiles by itself."""
    floats = "".join(f"{_floats(table)}\\clearpage\n" for table in tables)
    packages = PACKAGES + "\n\\usepackage[a4paper,margin=2cm]{geometry}\n"
    return f"\\documentclass{{article}}\n{packages}\\begin{{document}}\n{floats}\\end{{document}}\n"


def _spans(table: Table) -> list[str]:
    if not table.spans:
        return []
    placed = zip(table.spans, table.span_starts, strict=True)
    rules = "".join(rf"\cmidrule(lr){{{start + 1}-{start + width}}}" for (heading, width), start in placed if heading)
    return [_row(rf"\multicolumn{{{width}}}{{c}}{{{escaped(heading)}}}" for heading, width in table.spans), rules]


def _row(boxes: Iterable[str]) -> str:
    return " & ".join(boxes) + r" \\"


def _lines(entry: Box, table: Table, column: int) -> list[str]:
    lines = [*map(escaped, labels.lines(labels.plain(entry.text), LABEL_WIDTH))]
    lines = [rf"\textbf{{{line}}}" for line in lines] if entry.bold else lines
    lines[-1] += rf"\textsuperscript{{{escaped(entry.mark)}}}" if entry.mark else ""
    if entry.aside:
        aside = rf"{{\scriptsize {escaped(entry.aside)}}}"
        lines[-1:] = [lines[-1], aside] if table.wide else [rf"{lines[-1]}\,{aside}"]
    width = LABEL_WIDTH if column < table.labels else VERDICT_WIDTH
    words = (line for part in entry.verdict.split("; ") if part for line in labels.lines(part, width))
    return lines + [rf"{{\scriptsize\itshape {escaped(line)}}}" for line in words]


def _stacked(lines: list[str], table: Table, column: int, aligned: str = "t") -> str:
    if len(lines) < 2:
        return "".join(lines)
    side, joined = "l" if column < table.labels else "r", r"\\[-2pt]".join(lines)
    return rf"\begin{{tabular}}[{aligned}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}"
