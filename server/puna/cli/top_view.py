"""Lays out what `puna top` shows as lines of text, for a screen of any size or for a pipe."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size

from puna.cli import formats
from puna.cli.client import JsonReply
from puna.cli.models import processor

_GAP = "  "
_BAR_CELLS = 10
_MIN_NAME_CELLS = 16
_WAITING = ("loading", "queued")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Line(NamedTuple):
    text: str
    kind: Literal["plain", "title", "heading", "note", "alert"] = "plain"


@dataclass(frozen=True, slots=True)
class _Column:
    heading: str
    rank: int = 0  # On a narrow screen, the column with the highest rank goes first. 0 stays.
    is_number: bool = False


@dataclass(frozen=True, slots=True)
class _Table:
    columns: tuple[_Column, ...]
    rows: list[list[str]]
    if_empty: str


_MODELS = (
    _Column("MODEL"),
    _Column("STATE", 1),
    _Column("MEMORY", 0, True),
    _Column("PROCESSOR", 4),
    _Column("KV CACHE", 5, True),
    _Column("SLOTS", 3, True),
    _Column("QUEUED", 2, True),
)
_REQUESTS = (
    _Column("ID", 7, True),
    _Column("MODEL", 4),
    _Column("PHASE"),
    _Column("PROMPT", 0, True),
    _Column("", 6),
    _Column("CACHED", 2, True),
    _Column("REPLY", 3, True),
    _Column("TOK/S", 1, True),
    _Column("TIME", 5, True),
)
_MISSES = (_Column("MISSED", 2), _Column("MODEL", 3), _Column("COMPUTED", 1, True), _Column("WHY"))


def summary(activity: JsonReply) -> str:
    requests = activity["requests"]
    waiting = sum(each["phase"] in _WAITING for each in requests)
    return f"{len(requests) - waiting} running, {waiting} waiting"


def lines(activity: JsonReply, width: float = math.inf, height: float = math.inf) -> list[Line]:
    requests = sorted(activity["requests"], key=lambda each: each["phase"] in _WAITING)
    tables = [
        _Table(_MODELS, list(map(_model_row, activity["models"])), "No model is loaded."),
        _Table(_REQUESTS, list(map(_request_row, requests)), "No request is running."),
        _Table(_MISSES, list(map(_miss_row, activity["misses"])), "No large cache miss so far."),
    ]
    shown: list[Line] = []
    for table, count in zip(tables, _share_rows(tables, height), strict=True):
        shown += [Line(""), *_table_lines(table, count, width)]
    return [line._replace(text=fitted(line.text, width)) for line in shown]


def fitted(text: str, width: float) -> str:
    """One line that cannot steer the terminal. If it had to be cut, it ends in an ellipsis."""
    text = _CONTROLS.sub("?", text)
    return text if cell_len(text) <= width else set_cell_size(text, max(0, int(width) - 1)) + "…"


def _model_row(model: JsonReply) -> list[str]:
    if model["state"] == "loading":
        return [model["model"], "loading", "", "", "", "", ""]
    busy = model["slots_processing"]
    return [
        model["model"],
        model["state"],
        formats.size(model["size"]),
        processor(model),
        str(model["kv_capacity"]),
        f"{busy}/{busy + model['slots_idle']}",
        str(model["queued"]),
    ]


def _request_row(request: JsonReply) -> list[str]:
    total, done = request.get("prompt_tokens"), request.get("prompt_tokens_done")
    progress = [str(total or ""), "", "", "", ""]
    if total and done is not None:
        filled, speed = _BAR_CELLS * done // total, request["tokens_per_second"]
        progress = [
            f"{done}/{total}",
            ("#" * filled).ljust(_BAR_CELLS, "."),
            f"{100 * request['cached_tokens'] // total}%",
            str(request["generated_tokens"] or ""),
            f"{speed:.{int(speed < 100)}f}" if speed else "",
        ]
    elapsed = _elapsed(request["seconds"]) if "seconds" in request else ""
    return [str(request.get("id", "")), request["model"], request["phase"], *progress, elapsed]


def _miss_row(miss: JsonReply) -> list[str]:
    return [
        f"{_elapsed(miss['seconds_ago'])} ago",
        miss["model"],
        f"{miss['computed_tokens']}/{miss['prompt_tokens']}",
        miss.get("cause", "another client's: see the log"),
    ]


def _elapsed(seconds: float) -> str:
    minutes, seconds = divmod(max(0, int(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _share_rows(tables: list[_Table], height: float) -> list[int]:
    """The tables take lines in turn, so that none crowds out the others. Requests take two."""
    counts, left = [0] * len(tables), height - 2 * len(tables)
    while left > 0 and any(counts[i] < len(table.rows) for i, table in enumerate(tables)):
        for index in (1, 0, 2, 1):
            if left > 0 and counts[index] < len(tables[index].rows):
                counts[index] += 1
                left -= 1
    return counts


def _table_lines(table: _Table, count: int, width: float) -> list[Line]:
    if not table.rows:
        return [Line(table.if_empty, "note")]
    rows = table.rows[: count - 1 if 1 < count < len(table.rows) else count]
    grid = [[column.heading for column in table.columns]]
    grid += [[fitted(cell, math.inf) for cell in row] for row in rows]
    widths = _column_widths(table.columns, grid, width)

    def written(row: list[str]) -> str:
        cells = (_cell(row[index], size, table.columns[index]) for index, size in widths.items())
        return _GAP.join(cells).rstrip()

    more = [Line(f"and {len(table.rows) - len(rows)} more", "note")] if len(rows) < count else []
    return [Line(written(grid[0]), "heading"), *map(Line, map(written, grid[1:])), *more]


def _column_widths(
    columns: tuple[_Column, ...], grid: list[list[str]], width: float
) -> dict[int, int]:
    """Shorten the models' names, and drop columns only if that is not enough."""
    widths = dict(enumerate(max(map(cell_len, cells)) for cells in zip(*grid, strict=True)))
    name = next(index for index, column in enumerate(columns) if column.heading == "MODEL")
    while (excess := sum(widths.values()) + len(_GAP) * (len(widths) - 1) - width) > 0:
        last = max(widths, key=lambda index: columns[index].rank)
        if widths.get(name, 0) - excess >= _MIN_NAME_CELLS:
            widths[name] -= int(excess)
        elif columns[last].rank:
            del widths[last]
        else:
            break
    return widths


def _cell(text: str, size: int, column: _Column) -> str:
    if cell_len(text) > size:  # The end of a model's name tells more than its registry does.
        text = "…" + text[len(text) - size + 1 :]
    padding = " " * (size - cell_len(text))
    return padding + text if column.is_number else text + padding
