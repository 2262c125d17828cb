"""Lending Club loans by US state: the whole table, prepared as by Xie et al., "DBA" (ICLR 2020), or a sample of it."""

import unicodedata
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data import copies
from fedtd_fast.data.copies import Copies
from fedtd_fast.data.roles import drawn_test_set
from fedtd_fast.data.sources import MAX_CLASSES, Samples, SampleSource, Split, subset_note
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.importers import formats, tables
from fedtd_fast.importers.named import locations
from fedtd_fast.importers.tables.numbers import DecimalMark, number_blocks
from fedtd_fast.importers.tables.text import Encoding

PUBLISHED_ROWS = 2_260_668
TEST_SHARE = 0.2
# Not "none", which is a kind of home ownership.
NO_TEXT = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class LoanTable:
    """The columns of one published file, as patterns between spaces. All that are not named here hold numbers.

    `outcomes` record how a loan was repaid, and so give its status away. With no `classes`, the labels are numbered
    in order of first appearance.
    """

    file: str
    state: str
    label: str
    categories: str
    unused: str
    outcomes: str = ""
    classes: tuple[str, ...] = ()


LAYOUTS = (
    LoanTable(
        "loan.csv",
        "addr_state",
        "loan_status",
        categories="term *grade home_ownership verification_status pymnt_plan purpose initial_list_status "
        "application_type disbursement_method *_flag",
        unused="id member_id url desc *title zip_code emp_length *_d *_date earliest_cr_line *_joint sec_app_* "
        "mths_since_last_* mths_since_recent_bc_dlq mths_since_recent_revol_delinq settlement_* deferral_term "
        "hardship_[!f]* orig_projected_*",
        outcomes="out_prncp* total_pymnt* total_rec_* *recover* last_pymnt_amnt last_fico_* pymnt_plan *_flag",
    ),
    # 94% of these loans are current, so the grade is predicted instead, without the columns that follow from it.
    LoanTable(
        "loans_full_schema.csv",
        "state",
        "grade",
        categories="homeownership verified_income verification_income_joint loan_purpose application_type issue_month "
        "initial_listing_status disbursement_method",
        unused="rownames emp_title sub_grade interest_rate installment loan_status balance paid_*",
        classes=tuple("abcdefg"),
    ),
    LoanTable(
        "lending_club.csv",
        "addr_state",
        "class",
        categories="term sub_grade verification_status emp_length",
        unused="rownames",
        classes=("good", "bad"),
    ),
)


@dataclass
class Loan(SampleSource):
    """A relative `file` lies in `LendingClub` under the data root."""

    kind = "table"
    paper: ClassVar[dict[str, Any]] = {"keep_outcomes": True}

    file: str | None = None
    """Which file. A relative one lies in `LendingClub` under the data root. Unset, the first found."""
    keep_outcomes: bool = False
    """Keep the repayment records (`out_prncp`, `recoveries` and the like), as published. They give a loan's status
    away, and the result says so."""
    encoding: Encoding = field(default="utf-8", kw_only=True)
    """Any that Python knows, as `cp1252`. It is never guessed."""
    decimal: DecimalMark = field(default=None, kw_only=True)
    """The decimal mark. It is needed only if all numbers with a mark look like `1,234`."""
    copies: Copies = field(default="together", kw_only=True)
    """Loans with equal inputs stay `together` on one side of the split. `apart` splits them as any."""

    def read(self, config: Config) -> Samples:
        names = [self.file] if self.file else [layout.file for layout in LAYOUTS]
        if not (path := locations.find(config, *(str(Path("LendingClub", name)) for name in names))):
            raise InputError(
                f"{locations.root(config) / 'LendingClub' / names[0]} does not exist. LOAN has no download: put "
                "Kaggle's Lending Club loan.csv there, or name a file in data.file."
            )
        self.file = self.file or path.name
        with formats.reading(path):
            return self._samples(path)

    def _kept(self, header: list[str]) -> list[int]:
        layout = _layout_of(header)
        dropped = f"{layout.unused} {'' if self.keep_outcomes else layout.outcomes}"
        return [column for column, name in enumerate(header) if not _matches(name, dropped)]

    def _samples(self, path: Path) -> Samples:
        choices = [(layout.state, layout.label) for layout in LAYOUTS]
        wanted = "the columns " + ", or ".join(map(" and ".join, choices))
        table = tables.open_table(path, tables.Header(choices, wanted, keep=self._kept), self.encoding)
        header = list(map(tables.folded, table.header))
        layout = _layout_of(header)
        # A column with no name holds the row numbers that R and pandas write.
        places = {header[at]: table.column(header[at], "") for at in self._kept(header) if at not in table.unnamed()}
        columns = sorted(places.keys() - {layout.state, layout.label})
        texts = [name for name in columns if _matches(name, layout.categories)]

        names, codes = _categories(table, places[layout.label])
        table.leave_out(names[codes] == "", f"for having no {layout.label}")
        if not len(table) or not columns:
            raise InputError("it has no labelled rows, or no columns to learn from.")
        labels, classes = _labels(*_categories(table, places[layout.label]), layout)
        names, states = _categories(table, places[layout.state])
        if stateless := int((names[states] == "").sum()):
            raise InputError(f"{stateless:,} rows have no value in the column {layout.state!r}.")
        inputs, start = np.empty((len(table), len(columns)), np.float32), 0
        numeric = [at for at, name in enumerate(columns) if name not in texts]
        for block in number_blocks(table, [places[columns[at]] for at in numeric], self.decimal, gaps=True):
            inputs[start : (start := start + len(block)), numeric] = np.nan_to_num(block)
        for name in texts:
            inputs[:, columns.index(name)] = _categories(table, places[name])[1]

        notes = list(table.dropped)
        tested, said = drawn_test_set(states, copies.first_rows(inputs), TEST_SHARE, self.copies, "loan split")
        notes += said
        train, test = (Split(inputs, labels, states).take(rows) for rows in (~tested, tested))
        means = train.inputs.mean(0, dtype=np.float64) * [name not in texts for name in columns]
        divisors = np.select([means > 1000, means > 100, means > 10], [10_000.0, 100.0, 10.0], 1.0)

        notes += subset_note([train, test], PUBLISHED_ROWS)
        if layout.classes:
            notes.append(f"{path.name} stands in for LOAN: its {classes} classes are the column {layout.label!r}.")
        if any(_matches(name, layout.outcomes) for name in columns):
            notes.append("The inputs include repayment records, which give the label away (data.keep_outcomes).")
        zeros = (0.0,) * len(columns)
        return Samples(train, test, classes, zeros, tuple(divisors.tolist()), tuple(columns), notes=tuple(notes))


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _layout_of(header: list[str]) -> LoanTable:
    if layout := next((layout for layout in LAYOUTS if {layout.state, layout.label} <= set(header)), None):
        return layout
    raise InputError(f"it has no state and label among its columns, {tables.listed(header)}.")


def _categories(table: tables.Spreadsheet, column: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted values in lower case, with "" for none, and each row's place among them."""
    encoded = table.text(column).dictionary_encode()
    found = [unicodedata.normalize("NFKC", text).lower() for text in encoded.dictionary.to_pylist()]
    names, places = np.unique(
        np.array(["" if text in NO_TEXT else text for text in found], object), return_inverse=True
    )
    return names, places[encoded.indices.to_numpy()]


def _labels(names: np.ndarray, codes: np.ndarray, layout: LoanTable) -> tuple[np.ndarray, int]:
    if not layout.classes:
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(f"the column {layout.label!r} needs 2 to {MAX_CLASSES:,} values, but has {len(names):,}.")
        first_rows = np.unique(codes, return_index=True)[1]
        return first_rows.argsort().argsort()[codes], len(names)
    for name in names:
        if name not in layout.classes:
            raise unknown_name(layout.label, name, layout.classes)
    return np.array([layout.classes.index(name) for name in names])[codes], len(layout.classes)
