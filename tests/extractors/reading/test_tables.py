"""Label tables as spreadsheets save them and people type them."""

import csv
import io
import os
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from extractors.reading.datasets import load_images
from extractors.reading.tables import MAX_TABLE_BYTES

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    (folder / "img").mkdir()
    for name in ("a", "b", "e\u0301"):
        (folder / f"img/{name}.jpg").touch()

    def read(text, encoding="utf-8"):
        (folder / "labels.csv").write_bytes(text.encode(encoding))
        images, labels = load_images(folder / "labels.csv")
        assert {Path(image).parent for image in images} == {folder / "img"}
        return [(Path(image).stem, label) for image, label in zip(images, labels, strict=True)]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a.jpg,007\nimg/b.jpg,NA\n",
        "path;label\r\nimg/a.jpg;007\r\nimg/b.jpg;NA",
        "path\tlabel\rimg/a.jpg\t007\rimg/b.jpg\tNA\r",
        "\ufeffPATH,Label\nimg/a.jpg,007\nimg/b.jpg,NA\n",
        "\npath,label\n,\nimg/a.jpg,007\n \nimg/b.jpg,NA\n,\n",
        "Birds, spring 2024\n\npath;label\nimg/a.jpg;007\nimg/b.jpg;NA\n",
        "Birds\nimg/a.jpg,007\nimg/b.jpg,NA\n",
        "sep=;\npath;label\nimg/a.jpg;007\nimg/b.jpg;NA\n",
        "path,label\nimg\\a.jpg,007\n.\\img\\b.jpg,NA\n",
        "img/a.jpg,007\nimg/b.jpg,NA\n",
        "007,img/a.jpg\nNA,img/b.jpg\n",
        "Vögel;\nArt;Datei\n007;img/a.jpg\nNA;img/b.jpg\n",
        ",file,bird\n0,img/a.jpg,007\n1,img/b.jpg,NA\n",
        'id,Class Name,File Name,notes\n1,007,img/a.jpg,"two\nlines"\n2,NA,img/b.jpg\n',
        "path,mask,species,label\nimg/a.jpg,a.png,x,007\nimg/b.jpg,b.png,y,NA\n",
        ' path , label \n "img/a.jpg" , "007" \nimg/b.jpg\xa0, NA\n',
        "path,label\nimg/a.jpg,007\npath,label\nimg/b.jpg,NA\n",
        ",path,label,\n,img/a.jpg,007,\n,img/b.jpg,NA,check\n",
    ],
)
def test_layouts(read, text):
    assert read(text) == [("a", "007"), ("b", "NA")]


def test_commas_in_the_labels_of_a_semicolon_table(read):
    assert read("Crow, Fish;img/a.jpg\n1,5;img/b.jpg") == [("a", "Crow, Fish"), ("b", "1,5")]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    label=st.text(
        st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(',;"|'), min_size=1
    ),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    order=st.sampled_from([1, -1]),
)
def test_any_label_stays_as_typed(read, label, separator, encoding, order):
    text = io.StringIO()
    rows = [["path", "label"], ["img/a.jpg", label], ["img/b.jpg", label]]
    csv.writer(text, delimiter=separator).writerows(row[::order] for row in rows)
    expected = unicodedata.normalize("NFC", label)
    assert read(text.getvalue(), encoding) == [("a", expected), ("b", expected)]


@pytest.mark.parametrize("label", ["Mésange à tête noire", "Ñandú", "Rødhals", "Cooper’s hawk"])
def test_excels_plain_csv_is_read_as_western_european_and_says_so(read, label):
    with pytest.warns(UserWarning, match="cp1252.*CSV UTF-8"):
        assert read(f"path;label\r\nimg/a.jpg;{label}\r\n", "cp1252") == [("a", label)]


def test_invisible_differences_do_not_make_classes_or_lose_files(read):
    pairs = read("img/é.jpg,pie\xa0épeiche\nimg/b.jpg,pie  e\u0301peiche\n")
    assert [label for _, label in pairs] == ["pie épeiche"] * 2


def test_labels_that_differ_in_case_are_kept_and_reported(read):
    with pytest.warns(UserWarning, match="'Crow' and 'crow'"):
        assert read("img/a.jpg,Crow\nimg/b.jpg,crow\n") == [("a", "Crow"), ("b", "crow")]


def test_a_repeated_row_is_kept_once_and_reported(read):
    with pytest.warns(UserWarning, match=r"more than once.*a\.jpg"):
        assert read("img/a.jpg,crow\n./img/a.jpg,crow\n") == [("a", "crow")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row lists an image"),
        ("path,label\n", "no row lists an image"),
        ("path\nimg/a.jpg\n", "no label column"),
        ("path,label\nimg/a.jpg,\n\nimg/b.jpg\n", r"label is missing on line\(s\) 2, 4"),
        ("path,label\n,crow\nimg/b.jpg,rook\n", r"path is missing on line\(s\) 2"),
        (",crow\nimg/b.jpg,crow\n", r"path is missing on line\(s\) 1"),
        ("img/a.jpg,crow\nimg\\a.jpg,rook\n", "more than one label.*'crow'.*'rook'"),
        ("img/a.jpg,crow,1\n", "label could be in any of the columns"),
        ("file,class,species\nimg/a.jpg,bird,crow\n", "'class'.*'species'"),
        ("left,right,label\nimg/a.jpg,img/b.jpg,same\n", "path could be in any"),
        ("path,label\nimg/a.jpg,Crow, Fish\n", "line 2 has more cells"),
        ('path,label\nimg/a.jpg,"crow\nimg/b.jpg,rook\n', "line 2 runs over"),
        ('path,label,size\nimg/a.jpg,crow,"big\nimg/b.jpg,rook,\n', "line 2 runs over"),
        ("img/a.jpg,cr\0ow\n", "not text"),
    ],
)
def test_ambiguous_tables_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("header", ["", "path,label\n", "Datei,Art\n"])
def test_a_mistyped_first_row_is_not_taken_for_a_header(read, header):
    with pytest.raises(FileNotFoundError, match=r"a\.jgp.*gone\.jpg"):
        read(f"{header}a.jgp,crow\nimg/b.jpg,rook\ngone.jpg,rook\n")


@pytest.mark.skipif(os.name == "nt", reason="Windows has drives")
def test_a_path_on_a_windows_drive_names_the_way_out(read):
    with pytest.raises(ValueError, match="relative to the table"):
        read("C:\\Users\\ann\\img\\a.jpg,crow\n")


def test_a_table_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match="100,000,000 bytes"):
        load_images(tmp_path / "huge.csv")
