import io

import numpy as np
import pandas as pd
import pytest
import torch

from fedtd_fast.errors import InputError

HEADER = "id,loan_amnt,term,dti,desc,loan_status,addr_state,pub_rec,recoveries,hardship_flag,hardship_type,issue_d"
ROWS = [
    f'{n},{5000 + n}, {(36, 60)[n % 2]} months,{20 + n},"a,\nb",{("Fully Paid", "Current", "Default")[n % 3]},'
    f"{('NY', 'CA')[n // 10]},{n if n < 5 else ''},0,N,,Dec-2018"
    for n in range(20)
]
TEXT = "\n".join([HEADER, *ROWS, ""])


@pytest.fixture
def loan(build, tmp_path):
    def read(text=TEXT, **options):
        (tmp_path / "LendingClub").mkdir(exist_ok=True)
        (tmp_path / "LendingClub/loan.csv").write_bytes(text.encode())
        return build("loan", partition="natural", clients=2, **options)

    return read


def test_the_published_table_is_prepared_as_in_the_study(loan):
    federation = loan()
    clients = federation.clients
    assert (federation.kind, federation.classes) == ("table", 3)
    assert clients.columns == ("dti", "loan_amnt", "pub_rec", "term")
    assert clients.std.tolist() == [10, 10_000, 1, 1]
    inputs = torch.cat([clients.inputs, federation.test_inputs])
    n = (inputs[:, 0] * 10 - 20).round().long()
    assert sorted(n.tolist()) == list(range(20))
    torch.testing.assert_close(inputs, torch.stack([(20 + n) / 10, (5000 + n) / 1e4, n * (n < 5), n % 2], 1))
    assert torch.equal(torch.cat([clients.labels, federation.test_labels]), n % 3)
    assert sorted((n[:16] // 10).view(2, 8).tolist()) == [[0] * 8, [1] * 8]


def test_outcomes_stay_only_under_the_paper_protocol_and_are_noted(loan):
    federation = loan(protocol="paper")
    assert {"recoveries", "hardship_flag"} < set(federation.clients.columns)
    assert "give the label away" in federation.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace(HEADER, HEADER.upper().replace(",", ", ")),
        TEXT.replace(",NY,", ", ny ,", 1).replace("Current", "CURRENT", 1).replace(",,0,N", ",NA,0,N"),
        TEXT.replace(",", "\t").replace("\t0\tN", "\t0,0\tN"),
        TEXT + HEADER + "\n",
        TEXT + "  \nTotal amount funded: 1,,,,,,,,,,,\n",
        "Loans of 2018\n\n" + TEXT.replace(",", ";"),
        pd.read_csv(io.StringIO(TEXT)).iloc[:, ::-1].to_csv(),
    ],
    ids=["windows", "header", "padding", "decimal commas", "joined", "summary", "title", "reversed"],
)
def test_untidy_files_read_the_same(loan, text):
    assert loan(text).fingerprint == loan().fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:-20], "row 21 has 6 cells"),
        (TEXT.replace("5001", "$5001"), r"row 3, column 'loan_amnt'.*\$5001"),
        (TEXT.replace("5001", "inf"), "'loan_amnt'.*not a finite"),
        (TEXT.replace(",", ":"), "between commas"),
        (TEXT.replace("pub_rec", "dti"), "two columns named 'dti'"),
        (TEXT.replace(",NY,", ",,"), "10 rows have no value in the column 'addr_state'"),
        (HEADER + "\n", "no labelled rows"),
        ("", "addr_state and loan_status"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_named_with_its_fault(loan, text, message):
    with pytest.raises(InputError, match=f"(?s)loan.csv.*{message}"):
        loan(text)


def test_the_real_sample_matches_pandas_and_no_column_gives_the_grade_away(build, data_root):
    from sklearn.tree import DecisionTreeClassifier

    federation = build("loan", data_root=data_root, partition="natural", clients=50)
    clients, table = federation.clients, pd.read_csv(data_root / "LendingClub/loans_full_schema.csv")
    numbers = [place for place, name in enumerate(clients.columns) if table[name].dtype.kind in "if"]
    raw = (torch.cat([clients.inputs, federation.test_inputs]) * clients.std).double().sum(0)[numbers]
    np.testing.assert_allclose(raw, table[[clients.columns[place] for place in numbers]].sum(), rtol=1e-5)
    grades = torch.cat([clients.labels, federation.test_labels]).bincount()
    assert grades.tolist() == table.grade.value_counts().sort_index().tolist()
    tree = DecisionTreeClassifier(max_depth=6, random_state=0).fit(clients.inputs, clients.labels)
    assert 0.33 < tree.score(federation.test_inputs, federation.test_labels) < 0.6


def test_the_other_real_sample(build, data_root):
    federation = build("loan", data_root=data_root, data__file="lending_club.csv")
    assert "rownames" not in federation.clients.columns
    assert torch.cat([federation.clients.labels, federation.test_labels]).bincount().tolist() == [9340, 517]
