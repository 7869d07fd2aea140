"""Measured rows as Markdown tables, and as the README's plot."""

import itertools
import math
import statistics

from matplotlib.figure import Figure

RACE_COLUMNS = "work", "case", "psd", "peer", "floor", "ratio"


def line(*cells):
    return f"| {' | '.join(cells)} |"


def header(*columns):
    return f"{line(*columns)}\n{'|---' * len(columns)}|"


def _short(number):
    """Three digits, with no exponent."""
    return f"{float(f'{number:.3g}'):g}"


def quantity(value, unit="seconds"):
    if value is None:
        return ""
    scales = {
        "seconds": {"s": 1, "ms": 1e-3, "µs": 1e-6},
        "bytes": {"GB": 1e9, "MB": 1e6, "kB": 1e3},
    }
    if unit not in scales:
        return f"{value:.4g} {unit}"
    fitting = [name for name, scale in scales[unit].items() if value >= scale]
    name = fitting[0] if fitting else [*scales[unit]][-1]
    return f"{_short(value / scales[unit][name])} {name}"


def _ratio(ratio):
    return f"{ratio:.2f}" if ratio else "missed"


def _timing(row):
    return row["case"], *(quantity(row[key]) for key in ("psd", "peer", "floor"))


def race_line(row):
    return line(row["work"], *_timing(row), _ratio(row["ratio"]))


def every_case(races):
    return "\n".join([header(*RACE_COLUMNS), *map(race_line, races)])


def _grouped(rows, key):
    groups = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _ratios(rows):
    """The least, the geometric mean and the greatest. A missed target counts as 0."""
    ratios = [row["ratio"] or 0 for row in rows]
    return min(ratios), statistics.geometric_mean(ratios) if all(ratios) else 0, max(ratios)


def _summary_line(work, rows):
    least, mean, greatest = map(_ratio, _ratios(rows))
    spread = f"{mean} ({least} to {greatest})" if len(rows) > 1 else mean
    worst = min(rows, key=lambda row: row["ratio"] or 0)
    return line(work, worst["against"], str(len(rows)), spread, *_timing(worst))


def summary(races):
    """One line for each work, and then one for each case that psd loses."""
    columns = "work", "against", "cases", "times faster", "worst case", "psd", "peer", "floor"
    lines = [header(*columns), *itertools.starmap(_summary_line, _grouped(races, "work").items())]
    losses = [row for row in races if (row["ratio"] or 0) < 1]
    lines.append(f"\npsd loses {len(losses)} of {len(races)} cases{':' if losses else '.'}")
    return "\n".join(lines + (["", every_case(losses)] if losses else []))


def figure_tables(figures):
    """A table for each benchmark that has no peer."""
    for work, rows in _grouped(figures, "work").items():
        cells = ([row["case"], *(quantity(*f) for f in row["figures"].values())] for row in rows)
        yield "\n".join([header(work, *rows[0]["figures"]), *itertools.starmap(line, cells)])


def draw(races, path):
    """Each headline's mean ratio as a bar from 1, with the range of its cases."""
    groups = _grouped([row for row in races if row["headline"] and row["ratio"]], "headline")
    if not groups:
        raise ValueError("the plot needs figures of the headline races")
    bars = sorted((_ratios(rows)[1], name, rows) for name, rows in groups.items())
    figure = Figure((8, 1 + 0.36 * len(bars)), layout="constrained")
    ax = figure.add_subplot(xscale="log", xlabel="times faster than the peer: mean and range")
    for place, (mean, _, rows) in enumerate(bars):
        least, _, greatest = _ratios(rows)
        ax.barh(place, mean - 1, left=1, height=0.66, color="#7fb2dc" if mean >= 1 else "#e8957f")
        ax.hlines(place, least, greatest, color="#1b3a57")
        text = f"{mean:.2f}" if mean < 1.5 else f"{mean:.1f}"
        ax.text(1.04 * max(greatest, 1), place, f"{text}x {rows[0]['against']}", va="center")
    ax.set_yticks(range(len(bars)), [name for _, name, _ in bars])
    _scale_axis(ax, *_ratios([row for rows in groups.values() for row in rows])[::2])
    figure.savefig(path, dpi=130)


def _scale_axis(ax, least, greatest):
    powers = range(math.floor(math.log2(min(least, 1))), math.ceil(math.log2(max(greatest, 2))) + 1)
    ax.set_xticks([2.0**power for power in powers], [f"{2.0**power:g}" for power in powers])
    ax.set_xlim(min(least, 1))
    ax.axvline(1, color="black", linewidth=0.8)
    ax.minorticks_off()
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(axis="y", length=0)
