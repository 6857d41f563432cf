"""Compressed request bodies. Codex may send zstd."""

import gzip
import io
import zlib

from puna.errors import BadRequestError

CODINGS = ("zstd", "gzip")


def decompress(data: bytes | bytearray, coding: str, most: int) -> bytes:
    """The first `most` bytes of what `data` holds. No more than that is ever made."""
    import zstandard  # few servers ever need it

    try:
        if coding == "gzip":
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                return file.read(most)
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            return reader.read(most)
    except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadRequestError(f"the request body is not valid {coding}: {error}") from None
