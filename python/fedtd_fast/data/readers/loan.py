"""Lending Club loans by US state: the whole table, prepared as by Xie et al., "DBA" (ICLR 2020), or a sample of it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedtd_fast import seeds
from fedtd_fast.config import Config
from fedtd_fast.data import formats, locations, tables
from fedtd_fast.data.partitions.base import ranks_within
from fedtd_fast.data.sources import MAX_CLASSES, Samples, SampleSource, Split, subset_note
from fedtd_fast.errors import InputError, unknown_name

PUBLISHED_ROWS = 2_260_668
TEST_SHARE = 0.2


@dataclass(frozen=True)
class Layout:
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
    Layout(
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
    Layout(
        "loans_full_schema.csv",
        "state",
        "grade",
        categories="homeownership verified_income verification_income_joint loan_purpose application_type issue_month "
        "initial_listing_status disbursement_method",
        unused="rownames emp_title sub_grade interest_rate installment loan_status balance paid_*",
        classes=tuple("abcdefg"),
    ),
    Layout(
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
    keep_outcomes: bool = False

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

    def _types(self, header: list[str]) -> tables.Types | None:
        if not (layout := _layout_of(header)):
            return None
        dropped = f"{layout.unused} {'' if self.keep_outcomes else layout.outcomes}"
        texts = f"{layout.state} {layout.label} {layout.categories}"
        # A column with no name holds the row numbers that R and pandas write.
        kept = (name for name in header if name and not _matches(name, dropped))
        return {name: str if _matches(name, texts) else float for name in kept}

    def _samples(self, path: Path) -> Samples:
        formats.check_size(path.stat().st_size)
        wanted = ", or ".join(f"{layout.state} and {layout.label}" for layout in LAYOUTS)
        table = tables.read_table(path, self._types, wanted)
        layout = _layout_of(list(table))
        assert layout is not None
        columns = sorted(name for name in table if name not in (layout.state, layout.label))
        texts = [layout.state, layout.label, *(name for name in columns if _matches(name, layout.categories))]

        notes = []
        if unlabelled := int((table[layout.label] == "").sum()):
            notes.append(f"{unlabelled:,} rows with no {layout.label} were left out.")
            table = table[table[layout.label] != ""]
        if not len(table) or not columns:
            raise InputError("it has no labelled rows, or no columns to learn from.")
        if stateless := int((table[layout.state] == "").sum()):
            raise InputError(f"{stateless:,} rows have no value in the column {layout.state!r}.")
        labels, classes = _labels(table[layout.label], layout)
        for name in texts:
            table[name] = table[name].factorize(sort=True)[0]
        with np.errstate(over="ignore"):
            inputs = table[columns].fillna(0).to_numpy(np.float32)
        if not (finite := np.isfinite(inputs).all(0)).all():
            raise InputError(f"the column {columns[finite.argmin()]!r} holds a value that is not a finite float32.")

        states = table[layout.state].to_numpy()
        tested = (
            ranks_within(states, seeds.numpy_rng(0, "loan split")) < np.floor(TEST_SHARE * np.bincount(states))[states]
        )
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


def _layout_of(header: list[str]) -> Layout | None:
    return next((layout for layout in LAYOUTS if {layout.state, layout.label} <= set(header)), None)


def _labels(column: Any, layout: Layout) -> tuple[np.ndarray, int]:
    codes, found = column.factorize()
    if not layout.classes:
        if not 2 <= len(found) <= MAX_CLASSES:
            raise InputError(f"the column {layout.label!r} needs 2 to {MAX_CLASSES:,} values, but has {len(found):,}.")
        return codes, len(found)
    for name in found:
        if name not in layout.classes:
            raise unknown_name(layout.label, name, layout.classes)
    return np.array([layout.classes.index(name) for name in found])[codes], len(layout.classes)
