"""`puna perplexity`."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.meter import follow_measurement, with_error
from puna.cli.terminal import printable, tell, warn
from puna.cli.texts import read_file
from puna.errors import PunaError

_INTERRUPTED = 130


@dataclass(frozen=True, slots=True)
class PerplexityOptions:
    ctx: int
    chunks: int | None
    options: dict[str, Any]
    may_resume: bool
    plot: Path | None
    is_json: bool


def report_perplexity(
    client: ApiClient, models: list[str], file: Path, settings: PerplexityOptions
) -> bool:
    """False if a model has no finite figure."""
    draw = _plotter(settings.plot) if settings.plot else None
    text = read_file(file)
    lines = client.stream(
        "/api/perplexity",
        models=models,
        text=text,
        ctx=settings.ctx,
        chunks=settings.chunks,
        options=settings.options,
        resume=settings.may_resume,
    )
    try:
        results = follow_measurement(lines)["results"]
    except KeyboardInterrupt:
        tell("Interrupted. The same command goes on from the last whole chunk.")
        sys.exit(_INTERRUPTED)
    # Under the names that were typed, by which a script will look for them.
    results = [result | {"model": name} for name, result in zip(models, results, strict=True)]
    if settings.is_json:
        print("\n".join(map(_as_json, results)))
    else:
        print(printable(_table(results)), end="")
    for result in results:
        for warning in result["warnings"]:
            warn(f"{result['model']}: {warning}")
    if draw:
        draw(results)
    return all(result["perplexity"] is not None for result in results)


def _plotter(path: Path) -> Callable[[Sequence[JsonReply]], None]:
    try:
        from puna.cli.plot import check_destination, draw_curves
    except ImportError as error:
        raise PunaError(
            f"--plot needs matplotlib ({error}); install it with: pip install matplotlib"
        ) from None
    check_destination(path)
    return partial(draw_curves, path=path)


def _as_json(result: JsonReply) -> str:
    """In the API, a line with `error` is a fault, so only here does the figure have that name."""
    renamed = {"error" if key == "standard_error" else key: value for key, value in result.items()}
    return json.dumps(renamed)


def _table(results: list[JsonReply]) -> str:
    rows = [["MODEL", "SIZE", "TOKENS/S", "CHUNKS", "PERPLEXITY", "KL DIVERGENCE", "TOP AGREEMENT"]]
    for result in results:
        chunks, broken = result["chunks"], len(result["not_finite"])
        divergence, agreement = result["kl_divergence"], result["top_token_agreement"]
        rows.append([
            result["model"],
            formats.size(result["size"]),
            f"{result['tokens_per_second']:.0f}",
            f"{chunks - broken} of {chunks}" if broken else str(chunks),
            with_error(result["perplexity"], result["standard_error"]),
            "-" if divergence is None else f"{divergence:.5f}",
            "-" if agreement is None else f"{agreement:.1%}",
        ])  # fmt: skip
    return formats.table(rows if len(results) > 1 else [row[:-2] for row in rows])
