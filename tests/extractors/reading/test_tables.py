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
from extractors.reading.sheets import MAX_TABLE_BYTES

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
        "img/a.jpg 007\nimg/b.jpg   NA \n",
        "# Birds of 2024\nfile bird\nimg/a.jpg 007\nimg/b.jpg NA\n",
        "007 img/a.jpg\nNA img/b.jpg\n",
        "a 007\nb NA\n",
        "id,breed\na,007\nb,NA\n",
        "Art;Bild\n007;img/a\nNA;img/b\n",
        "id,url,label\na,https://example.org/1.jpg,007\nb,https://example.org/2.jpg,NA\n",
        "file,label,split\na.jpg,007,train\nb.jpg,NA,train\n",
        "file,NA,007\na.jpg,0,1\nb.jpg,1,0\n",
        "id,image,NA,007,other\n8,a,0.0,1.0,0.0\n9,b,1.0,0.0,0.0\n",
        "file,NA,007,Split\na.jpg,0.0e+00,1.0e+00,train\nb.jpg,1,0,TRAIN\n",
        "file;NA;007\na.jpg;;TRUE\nb.jpg;TRUE;\n",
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
        ("file,crow,rook\na.jpg,1,1\nb.jpg,0,0\n", r"single 1.*line\(s\) 2, 3"),
        ("file,bird,male,female\na.jpg,crow,1,0\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4 1\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4\n", "label_column="),
        ("file,crow,rook\n-,-,-\na.jpg,1,0\n", "label could be in any"),
        ("Bild,Krähe,Rabe\n-,-,-\na.jpg,1,0\n", "different names"),
        ("file,split\na.jpg,train\nb.jpg,test\n", "no label column"),
        ('id,label,note\na,crow,"big\nb,rook,\n', "line 2 runs over"),
        ("img/a.jpg,crow\nimg\\a.jpg,rook\n", "more than one label.*'crow'.*'rook'"),
        ("file,crow,rook\na.jpg,1,1\nb.jpg,0,0\n", r"single 1.*line\(s\) 2, 3"),
        ("file,bird,male,female\na.jpg,crow,1,0\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4 1\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4\n", "label_column="),
        ("file,crow,rook\n-,-,-\na.jpg,1,0\n", "label could be in any"),
        ("Bild,Krähe,Rabe\n-,-,-\na.jpg,1,0\n", "different names"),
        ("file,split\na.jpg,train\nb.jpg,test\n", "no label column"),
        ('id,label,note\na,crow,"big\nb,rook,\n', "line 2 runs over"),
        ("img/a.jpg,crow,1\n", "label could be in any of the columns"),
        ("file,class,species\nimg/a.jpg,bird,crow\n", "'class'.*'species'"),
        ("left,right,label\nimg/a.jpg,img/b.jpg,same\n", "path could be in any"),
        ("path,label\nimg/a.jpg,Crow, Fish\n", "line 2 has more cells"),
        ('path,label\nimg/a.jpg,"crow\nimg/b.jpg,rook\n', "line 2 runs over"),
        ('path,label,size\nimg/a.jpg,crow,"big\nimg/b.jpg,rook,\n', "line 2 runs over"),
        ("file,crow,rook\na.jpg,1,1\nb.jpg,0,0\n", r"single 1.*line\(s\) 2, 3"),
        ("file,bird,male,female\na.jpg,crow,1,0\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4 1\n", "label_column="),
        ("a.jpg 3 1\nb.jpg 4\n", "label_column="),
        ("file,crow,rook\n-,-,-\na.jpg,1,0\n", "label could be in any"),
        ("Bild,Krähe,Rabe\n-,-,-\na.jpg,1,0\n", "different names"),
        ("file,split\na.jpg,train\nb.jpg,test\n", "no label column"),
        ('id,label,note\na,crow,"big\nb,rook,\n', "line 2 runs over"),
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


def load(root, text, files, /, name="labels.csv", **options):
    """Give each row's file, relative to ``root``, and its label."""
    for file in files.split(","):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
    (root / name).write_text(text)
    images, labels = load_images(root / name, **options)
    names = [Path(image).relative_to(root).as_posix() for image in images]
    return dict(zip(names, labels, strict=True))


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("id,label\nv1.2,0\nv1.3,1\n", "train/train/v1.2.JPG,train/train/v1.3.png"),
        ("file,label\na.jpg,0\nb.jpg,1\n", "part_1/a.jpg,part_2/b.jpg"),
        ("x/a 0\ny/a 1\n", "images/x/a.jpg,images/y/a.jpg"),
        ("my birds/a 1.jpg 0\nb.jpg 1\n", "my birds/a 1.jpg,b.jpg"),
        (",id,label\n0,1,0\n1,0,1\n", "images/1.jpg,images/0.jpg"),
        ("id,0,1\n1,1,0\n0,0,1\n", "images/1.jpg,images/0.jpg"),
        ("7,0\n8,1\n", "images/7.jpg,images/8.jpg"),
    ],
)
def test_where_the_pictures_are(tmp_path, text, files):
    assert load(tmp_path, text, files) == dict(zip(files.split(","), "01", strict=True))


def test_labels_with_spaces_in_a_list_separated_by_spaces(read):
    assert read("a.jpg Crow, Fish\nb.jpg Boeing 707 B\n") == [
        ("a", "Crow, Fish"),
        ("b", "Boeing 707 B"),
    ]


def test_folders_that_share_names(tmp_path):
    text, files = "id,label\n1,crow\n", "train/1.jpg,test/1.jpg"
    with pytest.raises(ValueError, match=r"test/1\.jpg.*train/1\.jpg.*root="):
        load(tmp_path, text, files)
    assert load(tmp_path, text, files, root=tmp_path / "test") == {"test/1.jpg": "crow"}
    assert load(tmp_path, text, files, name="trainLabels.csv") == {"train/1.jpg": "crow"}
    with pytest.raises(FileNotFoundError, match="test/2"):
        load(tmp_path, f"{text}2,rook\n", "train/2.jpg", name="test.csv")


def test_an_id_with_two_suffixes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.jpg.*a\.png"):
        load(tmp_path, "id,label\na,crow\n", "a.jpg,a.png")


def test_a_missing_picture_is_not_replaced_by_its_namesake(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"1 image.*b\.jpg"):
        load(tmp_path, "a.jpg,crow\nb.jpg,rook\n", "a.jpg,masks/b.jpg")


def test_a_first_id_that_is_missing_is_not_taken_for_a_header(tmp_path):
    with pytest.raises(FileNotFoundError, match="0041"):
        load(tmp_path, "0041 crow\n0042 rook\n", "0042.jpg")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"path_column": "left", "label_column": "Dx"}, {"a.jpg": "mole"}),
        ({"path_column": 2, "label_column": "3"}, {"b.jpg": "mole"}),
        ({"path_column": "left", "label_column": ["male", "female"]}, {"a.jpg": "female"}),
    ],
)
def test_columns_can_be_named(tmp_path, options, expected):
    text = "left,right,dx,male,female\na.jpg,b.jpg,mole,0,1\n"
    assert load(tmp_path, text, "a.jpg,b.jpg", **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "bird"}, r"'bird' is not.*1 \('path'\), 2 \('label'\)"),
        ({"label_column": 0}, "0 is not"),
        ({"label_column": "path"}, "holds the paths"),
        ({"split": "train"}, "no split column"),
        ({"root": "nowhere"}, "root must be"),
    ],
)
def test_a_wrong_option_names_the_cause(tmp_path, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(tmp_path, "path,label\na.jpg,crow\n", "a.jpg", **options)


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("path,label,split\na.jpg,crow,A\nb.jpg,rook,B\n", "A", "B"),
        (
            "data set,file,bird\nTraining,a.jpg,crow\nPublicTest,b.jpg,rook\n",
            "training",
            "PublicTest",
        ),
        ("path,label,is_valid\na.jpg,crow,False\nb.jpg,rook,True\n", False, True),
        ("path,label,train\na.jpg,crow,1\nb.jpg,rook,0\n", 1, 0),
        ("file,crow,rook,set\na.jpg,1,0,train\nb.jpg,0,1,val\n", "train", "val"),
        ("a.jpg crow train\nb.jpg rook test\n", "train", "test"),
    ],
)
def test_splits_are_chosen_and_never_merged(tmp_path, text, first, second):
    with pytest.raises(ValueError, match=f"'{second}'.*split="):
        load(tmp_path, text, "a.jpg,b.jpg")
    with pytest.raises(ValueError, match="not 'other'"):
        load(tmp_path, text, "a.jpg", split="other")
    assert load(tmp_path, text, "a.jpg", split=first) == {"a.jpg": "crow"}
    assert len(load(tmp_path, text, "a.jpg", split=[first, second])) == 2


def test_other_splits_need_no_labels_or_pictures(tmp_path):
    text = "path,label,fold\na.jpg,crow,1\nb.jpg,,2\n"
    assert load(tmp_path, text, "a.jpg", split_column="fold", split="1") == {"a.jpg": "crow"}


@pytest.mark.parametrize(
    "text", ["a.jpg,train\nb.jpg,test\n", "file,train,test\na.jpg,1,0\nb.jpg,0,1\n"]
)
def test_classes_may_be_named_like_splits(read, text):
    assert read(text) == [("a", "train"), ("b", "test")]


@pytest.mark.parametrize("row", ["{}.jpg,\n", "{}.jpg,crow\n", "img/a.jpg,{}\n"])
def test_errors_about_many_rows_are_short(read, row):
    with pytest.raises((ValueError, FileNotFoundError), match="2,990 more") as caught:
        read("path,label\n" + "".join(map(row.format, range(3000))))
    assert len(str(caught.value)) < 1800
