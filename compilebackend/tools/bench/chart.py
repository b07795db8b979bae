"""Draws comparisons as bars of speedup over eager."""

from __future__ import annotations

import os
from collections.abc import Sequence

from compilebackend.tools.bench.results import Record, geomeans

try:
    from matplotlib.figure import Figure
except ImportError as missing:
    raise ImportError("a chart needs matplotlib: pip install 'compilebackend[bench]'") from missing

# One hue for each compiler, which the colour-blind can tell apart too.
SHADES = {
    "inductor": ("#e08214", "#fdb863", "#b35806", "#7f3b08"),
    "cb": ("#2166ac", "#67a9cf", "#b3d5ea", "#053061", "#5e4fa2", "#35978f"),
}
BAR_INCHES = 0.17


def save_chart(records: Sequence[Record], path: str | os.PathLike[str]) -> None:
    groups, means = [(record["name"], record["results"]) for record in records], geomeans(records)
    if len(records) > 1:
        groups.append(("geomean", {n: mean for n, mean in means.items() if all(n in g for _, g in groups)}))
    names = [name for name in means if name != "eager"]
    shades = {compiler: iter(colours) for compiler, colours in SHADES.items()}
    colours = {name: next(shades[name.partition(":")[0]]) for name in names}

    height = sum(len(group.keys() - {"eager"}) + 1 for _, group in groups)
    figure = Figure(figsize=(8, 1.6 + BAR_INCHES * height), dpi=150, layout="constrained")
    axes = figure.subplots()
    line, centres, legend = 0, [], {}
    for _, group in groups:
        speedups = {name: group[name]["speedup_over_eager"] for name in names if name in group}
        centres.append(line + (len(speedups) - 1) / 2)
        for name, speedup in speedups.items():
            legend[name] = bar = axes.barh(line, speedup or 0, 0.9, color=colours[name], zorder=2)
            text = f"{speedup:.2f}" if speedup else "failed"
            axes.bar_label(bar, [text], padding=2, fontsize=7, bbox={"color": "white", "pad": 0.3})
            line += 1
        line += 1
    axes.axvline(1, color="0.3", linewidth=0.8, linestyle="--", zorder=1)
    axes.set_yticks(centres, [label for label, _ in groups])
    axes.set_ylim(line - 1, -1)
    axes.set_xlabel("speedup over eager (longer is faster)")
    axes.set_title(records[0]["hardware"], fontsize=10, loc="left")
    axes.margins(x=0.08)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path)
