"""Timings as tables and as a chart."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Timing

Row = Sequence[str]


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _row(timing: Timing) -> Row:
    ours, theirs = map(_duration, timing.seconds) if timing.seconds else ("", "")
    spread = " ({:.2f}-{:.2f})".format(*timing.quartiles) if timing.quartiles else ""
    verdict = (
        timing.target and f"{timing.target:.3g}x {'met' if timing.speedup >= timing.target else 'MISSED'}"
    )
    return timing.work, timing.against, ours, theirs, f"{timing.speedup:.2f}x{spread}", verdict or ""


def timing_table(title: str, timings: Sequence[Timing]) -> tuple[Row, list[Row]]:
    return (title, "against", "ours", "theirs", "speed-up (quartiles)", "target"), list(map(_row, timings))


def markdown_table(header: Row, rows: Sequence[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def append_markdown(path: Path | None, header: Row, rows: Sequence[Row]) -> None:
    if path:
        with path.open("a") as file:
            file.write(markdown_table(header, rows) + "\n\n")


def draw_chart(timings: Sequence[Timing], path: Path) -> None:
    from matplotlib.figure import Figure  # The GPU benchmark runs without it.

    figure = Figure(figsize=(9, 1 + 0.22 * len(timings)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{timing.work} / {timing.against}: {timing.speedup:.2f}x" for timing in timings]
    speedups = [timing.speedup for timing in timings]
    colours = ["tab:blue" if timing.speedup >= timing.target else "tab:orange" for timing in timings]
    axes.barh(labels, [speedup - 1 for speedup in speedups], left=1, color=colours)
    axes.scatter([timing.target for timing in timings], labels, marker="|", color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.25, 25), xlabel="their time over ours; orange misses its target")
    axes.set_xticks([0.25, 0.5, 1, 2, 5, 10, 20], ["0.25x", "0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)
