"""Decoding files: which encodings are detected or refused, wherever the first accent is."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qrotary_bench as qr
from qrotary_bench import text_files
from qrotary_bench.text_files import TextFile

WESTERN = [
    "Où est le café ? Là, près d'ici.\n",
    "Die Größe der Bäume ist „für uns“ schön.\n",
    "Hyvää päivää äiti\n",
    "¿Qué? ¡Sí!\n",
    "id,price\n" + "".join(f"{n},{n} €\n" for n in range(400)),
    "T=5°\nT=6°\n",
    "•\n",
    "It’s £5, or ½ of that, at 25°C.\n",  # noqa: RUF001
    "La modalità è cambiata, e la qualità non può che migliorare.\n",
    "täsmäämään\n",
    "No line end after café",
    "CAFÉ… " + "un été à Paris, " * 20,  # Its first two such bytes are valid UTF-8.
]
OTHERS = ["Привет, мир. Это обычный русский текст.\n", "これは日本語の文章です。\n" * 3]


def read(path, content):
    """Write `content`, and return its decoded text and the encodings that were detected."""
    path.write_bytes(content)
    guesses = []
    return "".join(TextFile(path, on_guess=guesses.append).chunks()), guesses


@pytest.mark.parametrize("text", WESTERN, ids=lambda text: ascii(text[:12]))
@pytest.mark.parametrize("ascii_lines", [0, 30_000])
def test_windows_1252_is_detected_however_late_its_first_accent_comes(text, ascii_lines, tmp_path):
    text = "A plain line of text.\n" * ascii_lines + text
    assert read(tmp_path / "a", text.encode("cp1252")) == (text, ["cp1252"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("offset", [-2, -1, 0])
def test_a_first_accent_at_the_end_of_a_read(encoding, offset, tmp_path):
    text = ("word " * 2**16)[: text_files._BLOCK + offset] + "été\n"
    assert read(tmp_path / "a", text.encode(encoding))[0] == text


@pytest.mark.parametrize(
    "text", [*WESTERN, *OTHERS, "没有换行。"], ids=lambda text: ascii(text[:12])
)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides(text, encoding, tmp_path):
    assert read(tmp_path / "a", f"\ufeff{text}".encode(encoding)) == (text, [encoding[:6]])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("offset", [-2, -1, 0])
def test_an_emoji_across_the_end_of_a_read(encoding, offset, tmp_path):
    text = ("word " * 2**16)[: text_files._BLOCK // 2 + offset] + "😊😊\n"
    assert read(tmp_path / "a", text.encode(encoding))[0] == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["{}", "5 €", "∀x∈S: x²≥0 ⇒ √x²=|x|\n" * 9, WESTERN[0]], ids=range(4)
)
def test_utf_16_without_a_mark_is_read_in_its_own_byte_order(text, encoding, tmp_path):
    assert read(tmp_path / "a", text.encode(encoding)) == (text, [encoding])


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff\x1a")))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, text):
    for each in (text, f"{text}\ufffd"):
        assert read(tmp_path_factory.mktemp("text") / "a", each.encode()) == (each, [])


FOREIGN = [
    ("cp1254", "Öğrenciler sınavdan önce kütüphanede çalışıyor, çünkü dışarısı soğuk.\n"),  # noqa: RUF001
    ("cp1250", "Děti si hrály na dvoře, protože už přestalo pršet a svítilo slunce.\n"),
    ("cp1250", "Książka leży na stole, a dzieci bawią się piłką w ogrodzie, choć już późno.\n"),
    ("cp1257", "Vaikai žaidė kieme, nes lietus jau baigėsi ir švietė saulė virš mūsų namų.\n"),
    ("cp1251", OTHERS[0]),
    ("koi8-r", OTHERS[0]),
    ("cp1253", "Τα παιδιά έπαιζαν στην αυλή, γιατί σταμάτησε η βροχή.\n"),  # noqa: RUF001
    ("cp932", OTHERS[1]),
    ("iso2022-jp", OTHERS[1]),
    ("gb18030", "孩子们在院子里玩耍。因为雨已经停了。\n"),
    ("cp949", "비가 그쳐서 아이들이 마당에서 놀고 있습니다.\n"),
]
PLAIN = "What is the answer to this question?,It is "


@pytest.mark.parametrize(("encoding", "text"), FOREIGN, ids=lambda value: ascii(value[:10]))
@pytest.mark.parametrize("start", ["", "Un café\n"], ids=["ascii", "accent"])
def test_a_code_page_is_detected_from_the_whole_file(encoding, text, start, tmp_path):
    start = start if encoding in ("cp1250", "cp1254") else ""
    text = start + f"{PLAIN}\n" * 7000 + f"{PLAIN}{text}" * 50
    assert read(tmp_path / "a", text.encode(encoding)) == (text, [encoding])


@pytest.mark.parametrize(
    "content",
    [
        "Нет\n".encode("cp1251"),
        f"{PLAIN}はい\n".encode("cp932") * 99,
        f"{PLAIN}Hayır\n".encode("cp1254") * 99,  # noqa: RUF001
        f"{PLAIN}był\n".encode("cp1250"),
        b"caf\xe9\n" + WESTERN[0].encode(),
        WESTERN[0].encode() + b"caf\xe9\n",
        b"caf\xe9\n" + b"plain\n" * 50_000 + WESTERN[0].encode(),
        b"caf\xe9\n" + OTHERS[0].encode(),
        "".join(f"été{n} déjà{n}\n" for n in range(64)).encode("cp1252")
        + OTHERS[0].encode("cp1251") * 9
        + "Сегодня хорошая погода, дети играют во дворе школы".encode("cp1251"),
    ],
    ids=range(9),
)
def test_ambiguous_or_mixed_encodings_are_refused(content, tmp_path):
    with pytest.raises(qr.InputError, match=r"line \d+.*0x[0-9a-f]{2}.*--encoding"):
        read(tmp_path / "a", content)


def test_compression_goes_by_the_content_and_not_the_name(tmp_path):
    assert read(tmp_path / "a.gz", b"plain\n")[0] == "plain\n"
    assert (
        read(tmp_path / "a.xz", gzip.compress(b"one\n") + gzip.compress(b"two\n"))[0]
        == "one\ntwo\n"
    )
