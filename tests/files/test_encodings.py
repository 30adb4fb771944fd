# ruff: noqa: RUF001
import pytest

from chairlift import OptionError
from chairlift.files.text import TextFile

BLOCK = 2**18
ENGLISH = "".join(f"{i},It arrived a day early and works well.\n" for i in range(9000))
SAVED = [
    ("cp1251", "Отличный товар"),
    ("cp1251", "Плохо, не работает"),
    ("shift_jis", "とても良い商品です"),
    ("cp932", "①の商品が壊れていた"),
    ("gbk", "物流太慢了,不满意"),
    ("big5", "品質很好"),
    ("cp949", "좋은 상품입니다"),
    ("mac_roman", "Schöne Grüße"),
    ("mac_roman", "Très bon café"),
    ("cp1250", "Příliš žluťoučký kůň"),
    ("cp1253", "Πολύ καλό προϊόν"),
    ("cp1252", "It’s “fine” – really…"),
    ("cp1252", "It cost £5."),
    ("cp1252", "It costs €20."),
    ("cp1252", "café"),
    ("cp1252", "Ask Mr Muñoz about it"),
    ("cp1252", "naïve, 3 × 4"),
    ("cp1252", "It’s\x0b late\x02"),
    ("cp1252", "I don’t like it."),
    ("cp1252", "£1,200.00"),
    ("utf-8", "£5"),
    ("utf-8", "a\nOTTO’s\nGIF89a é"),
    ("utf-8", '<meta charset="cp1252">é'),
    ("utf-8", "a bell\a and \x1b[0m"),
    *((unicode, "a é 好") for unicode in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
]


def read(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    with TextFile(path) as file:
        return "".join(file.lines())


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "late"])
@pytest.mark.parametrize(("encoding", "text"), SAVED)
def test_a_text_is_read_as_it_was_written(tmp_path, encoding, text, before):
    text = f"id,text\n{before}1,{text}\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_straddle_the_end_of_the_sample(tmp_path, encoding, shift):
    text = "a" * shift + "😊😊😊😊😊\n" * (BLOCK // 8)
    assert read(tmp_path, f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("stray", [b"it\x92s", b"caf\xe9", b"\xff"])
@pytest.mark.parametrize("text", ["The café was lovely.", "It’s fine", "\ufeffid", "Товар", "好"])
def test_a_stray_byte_never_garbles_the_rest(tmp_path, text, stray):
    rest, stray = f"{text}\n".encode(), stray + b"\n"
    for content in (rest + stray, stray + ENGLISH.encode() + rest):
        with pytest.raises(OptionError, match=r"is UTF-8 with some bytes .* --encoding"):
            read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "named"),
    [(bytes(range(256)), "--encoding"), (b"PK\x03\x04", "Excel"), (b"%PDF-1.4", "a PDF")],
)
def test_what_is_not_text_is_refused(tmp_path, content, named):
    with pytest.raises(OptionError, match=named):
        read(tmp_path, content)
