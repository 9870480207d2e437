import pytest

from crckit import load_images


@pytest.mark.parametrize(
    ("table", "files", "message"),
    [
        ("labels", "images/1.jpg images/2.jpg masks/1.png masks/2.png masks/3.png", "could be any"),
        ("labels", "train/1.jpg train/2.jpg test/1.jpg test/2.jpg test/3.jpg", "could be any"),
        ("test", "train/1.jpg train/2.jpg train/3.jpg", "root="),
    ],
)
def test_a_table_never_takes_another_folders_pictures_in_silence(tmp_path, table, files, message):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / f"{table}.csv").write_text("id,label\n1,a\n2,b\n3,a\n")

    with pytest.raises((FileNotFoundError, ValueError), match=message):
        load_images(tmp_path / f"{table}.csv")
