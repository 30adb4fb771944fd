import pytest

from chairlift import OptionError
from chairlift.files.text import TextFile

BLOCK = 2**18


def read(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    with TextFile(path) as file:
        return "".join(file.lines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["", "a\n", "café\n", "t\n€ ½ … ™\n", '<meta charset="cp1252">é\n', "a\n" * BLOCK + "é\n"],
    ids=range(6),
)
def test_a_text_is_read_as_it_was_written(tmp_path, caplog, encoding, text):
    assert read(tmp_path, text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("text", ["text\n£5\n", "t\n€ ½ → ✓\n"])
def test_symbols_do_not_make_utf8_look_like_windows_1252(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_straddle_the_end_of_the_sample(tmp_path, encoding, shift):
    text = "a" * shift + "😊😊😊😊😊\n" * (BLOCK // 8)
    assert read(tmp_path, f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize(
    ("content", "named"), [(b"caf\x81\xe9\n", "save it as UTF-8"), (b"PK\x03\x04", "Excel")]
)
def test_what_is_not_text_is_refused(tmp_path, content, named):
    with pytest.raises(OptionError, match=named):
        read(tmp_path, content)
