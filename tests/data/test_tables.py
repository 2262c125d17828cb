import pytest

from fedtd_fast.data.tables import read_table
from fedtd_fast.errors import InputError

CLEAN = "home_state,rate,note,amount\nNY,13.5,x,1200\nCA,,y,800\n,0.125,z,5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
TYPES = {"home_state": str, "rate": float, "amount": float}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
        table = read_table(path, lambda header: TYPES if TYPES.keys() <= set(header) else None, "home_state")
        return table.fillna(-1).to_dict("list")

    return read


UNTIDY = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": CLEAN.replace("13.5", '"13,5"').replace("0.125", '"0,125"'),
    "separator hint": "sep=;\r\n" + EUROPEAN.replace("\n", "\r\n"),
    "titles": '\ufeff\n"Loans,\nby home_state",,,\n\nMade in 2018; rate in %\n' + CLEAN,
    "case and padding": CLEAN.replace("home_state,rate", " Home State , RATE").replace("NY,13.5", " ny , 13.5 "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n , \n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "missing values": CLEAN.replace("CA,,", "CA,NA,").replace("\n,0", "\nNA,0"),
    "old Mac": "Loans\r\r" + CLEAN.replace("\n", "\r"),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_a_file_as_people_save_it_gives_the_clean_table(read, name):
    assert read(UNTIDY[name]) == {"home_state": ["ny", "ca", ""], "rate": [13.5, -1, 0.125], "amount": [1200, 800, 5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Loans\nhome_state;rate;amount\nNY;1;1,200\n", "'amount'.*Row #3.*1,200"),
        (EUROPEAN.replace("1200", "1.200"), r"'amount'.*Row #2.*1\.200.*1234,5"),
        (CLEAN.replace("13.5", "13,5"), "Expected 4 columns, got 5"),
        (CLEAN.replace("note", "Rate"), "two columns named 'rate'"),
        (CLEAN.replace(",", " "), "names the columns home_state, separated by"),
    ],
    ids=range(5),
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_another_encoding_is_named_as_the_cause(read):
    with pytest.raises(InputError, match="UTF-8"):
        read(CLEAN, "utf-16")
