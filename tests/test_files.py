import pytest

from syncline.files import replace_file, replacing


def test_a_file_is_replaced_whole_or_left_as_it_was(tmp_path):
    def failing():
        yield b"half"
        raise KeyboardInterrupt

    replace_file(tmp_path / "a", [b"old"])
    with pytest.raises(KeyboardInterrupt):
        replace_file(tmp_path / "a", failing())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}
    replace_file(tmp_path / "a", [b"n", b"ew"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"new"}


def test_a_folder_appears_only_when_whole_and_never_over_another(tmp_path):
    def write(text):
        with replacing(tmp_path / "model") as draft:
            draft.mkdir()
            (draft / "weights").write_text(text)
            assert [path.read_text() for path in tmp_path.glob("model/*")] != [text]

    write("first")
    with pytest.raises(OSError, match="not empty"):
        write("second")
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["first"]
