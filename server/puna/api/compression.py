"""Request bodies in zstd, as Codex may send them."""

from puna.errors import BadRequestError


def decompress(data: bytes | bytearray, most: int) -> bytes:
    """The first `most` bytes of what `data` holds. No more than that is ever made."""
    import zstandard  # few servers ever need it

    try:
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            return reader.read(most)
    except zstandard.ZstdError as error:
        raise BadRequestError(f"the request body is not valid zstd: {error}") from None
