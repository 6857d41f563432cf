"""Sizes, times and tables, written as Ollama writes them, since scripts read them."""

from collections.abc import Sequence

from rich.cells import cell_len

_GAP = "    "
_HOUR, _DAY = 3600, 86400


def table(rows: Sequence[Sequence[str]]) -> str:
    """Ends each line with a newline. All rows must have the same number of cells."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "".join(_GAP.join([*map(_padded, row, widths), "\n"]) for row in rows)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - cell_len(cell))


def size(count: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("KB", 10**3)):
        if count >= scale:
            has_decimal = count < 10 * scale and count % scale
            return f"{count / scale:.1f} {unit}" if has_decimal else f"{count // scale} {unit}"
    return f"{count} B"


def relative_time(seconds_ahead: float) -> str:
    if seconds_ahead >= 21 * 365 * _DAY:
        return "Forever"
    return f"{_roughly(int(abs(seconds_ahead)))} {'from now' if seconds_ahead > 0 else 'ago'}"


def _roughly(seconds: int) -> str:
    hours = (seconds + _HOUR // 2) // _HOUR
    days = hours // 24
    spellings = (
        (seconds < 1, "Less than a second"),
        (seconds < 2, "1 second"),
        (seconds < 60, f"{seconds} seconds"),
        (seconds < 120, "About a minute"),
        (seconds < _HOUR, f"{seconds // 60} minutes"),
        (hours < 2, "About an hour"),
        (days < 2, f"{hours} hours"),
        (days < 14, f"{days} days"),
        (days < 60, f"{days // 7} weeks"),
        (days < 730, f"{days // 30} months"),
    )
    return next((text for fits, text in spellings if fits), f"{seconds // (365 * _DAY)} years")


def duration(nanoseconds: int) -> str:
    """Formats a duration as Go does: 1.5ms, 2m3.25s."""
    for unit, digits in (("ns", 0), ("µs", 3), ("ms", 6)):
        if nanoseconds < 10 ** (digits + 3):
            return _decimal(nanoseconds, digits) + unit
    minutes, rest = divmod(nanoseconds, 60 * 10**9)
    hours = f"{minutes // 60}h" if minutes >= 60 else ""
    return f"{hours}{f'{minutes % 60}m' if minutes else ''}{_decimal(rest, 9)}s"


def _decimal(number: int, digits: int) -> str:
    whole, fraction = divmod(number, 10**digits)
    return f"{whole}.{fraction:0{digits}}".rstrip("0").rstrip(".")
