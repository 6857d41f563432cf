import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.cli.serve import report_access
from puna.config import read_api_key
from puna.errors import PunaError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["s3 cr+t=", "\n s3 cr+t=\r\n\r\n", '"s3 cr+t=" \r\n'])
def test_a_key_file_is_read_as_people_save_it(tmp_path, encoding, text):
    (tmp_path / "key").write_bytes(text.encode(encoding))
    assert read_api_key("", tmp_path / "key") == "s3 cr+t="


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b"# mine\nsecret\n", "on one line"),
        ("secret-clé".encode(), "printable ASCII"),
        (b"secret" * 20_000, "at most 4096"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_without_a_usable_key_is_an_error_that_does_not_quote_it(tmp_path, data, cause):
    (tmp_path / "key").write_bytes(data)
    with pytest.raises(PunaError, match=f"PUNA_API_KEY_FILE.*{cause}") as error:
        read_api_key("", tmp_path / "key")
    assert "secret" not in str(error.value)


def test_a_folder_in_the_files_place_is_an_error(tmp_path):
    """Docker makes one when the file to mount is missing."""
    with pytest.raises(PunaError, match="cannot be read"):
        read_api_key("other", tmp_path)


def test_two_different_keys_are_an_error(tmp_path):
    (tmp_path / "key").write_text("one")
    with pytest.raises(PunaError, match="different keys"):
        read_api_key("two", tmp_path / "key")


@given(st.binary(max_size=8))
def test_no_file_gives_an_empty_key(tmp_path, data):
    (tmp_path / "key").write_bytes(data)
    try:
        assert read_api_key("", tmp_path / "key")
    except PunaError as error:
        assert "PUNA_API_KEY_FILE" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("host", "has_key", "is_warned"),
    [
        ("0.0.0.0", False, True),
        ("::", False, True),
        ("192.168.1.5", False, True),
        ("0.0.0.0", True, False),
        ("127.0.0.1", False, False),
        ("::1", False, False),
    ],
)
def test_listening_beyond_loopback_without_a_key_is_a_warning(caplog, host, has_key, is_warned):
    report_access(host, has_key=has_key)
    assert ("beyond loopback, without a key" in caplog.text) == is_warned


def test_a_blank_variable_is_a_warning_even_on_loopback(caplog, monkeypatch):
    monkeypatch.setenv("PUNA_API_KEY", "")
    report_access("127.0.0.1", has_key=False)
    assert "PUNA_API_KEY is set but empty" in caplog.text
