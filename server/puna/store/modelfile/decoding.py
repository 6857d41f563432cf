"""From the bytes that some editor saved to text."""

import codecs

from puna.errors import BadRequestError
from puna.store.modelfile.contents import with_plain_newlines

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def decode(data: bytes) -> tuple[str, list[str]]:
    """Return the text, and a warning if its encoding was a guess."""
    if data.startswith(b"GGUF"):
        raise BadRequestError(
            "line 1: this is a GGUF file, not a Modelfile; write one that says FROM and its path"
        )
    encoding = _encoding(data)
    try:
        return data.decode(encoding), []
    except UnicodeDecodeError as error:
        line = with_plain_newlines(data[: error.start].decode(encoding)).count("\n") + 1
    fault = f"line {line}: the text is not valid {encoding}"
    # A file that is UTF-8 in other places is damaged, not in another encoding.
    if encoding == "UTF-8" and data.decode(encoding, "ignore").isascii():
        text = data.decode("cp1252", "replace")
        if "\ufffd" not in text:
            return text, [f"{fault}, so it was read as Windows-1252; save the file as UTF-8"]
    raise BadRequestError(f"{fault}; save the file as UTF-8")


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # A Modelfile opens with an ASCII character, of which UTF-16 makes one byte zero.
    if data[:1] == b"\0":
        return "UTF-16-BE"
    return "UTF-16-LE" if data[1:2] == b"\0" else "UTF-8"
