"""Draws a verdict's errors by token and head."""

from pathlib import Path

import numpy as np

from dcp_cupy._verify.verdict import Verdict


def draw(verdict: Verdict, path: Path) -> None:
    """The final output and, if an earlier stage is wrong, the first such."""
    try:
        from matplotlib import colormaps, colors, ticker
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError('--plot needs matplotlib: install the "plot" extra') from error
    shown = [*[stage for stage in verdict.stages[:-1] if not stage.is_right][:1], verdict.stages[-1]]
    figure = Figure(figsize=(6.5 * len(shown), 4.5), layout="constrained")
    for axes, stage in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        scale = colors.LogNorm(stage.limit / 100, stage.limit * 100)  # the limit is white
        palette = colormaps["RdBu_r"].with_extremes(bad="black")
        image = axes.imshow(
            np.maximum(stage.errors, 0.01) * stage.limit,
            palette,
            scale,
            aspect="auto",
            interpolation="nearest",
        )
        figure.colorbar(image, ax=axes, label=f"error; the limit is {stage.limit:g}, and black is not finite")
        title = stage.name + f" of rank {stage.rank}" * (stage.rank is not None)
        axes.set(xlabel="head", ylabel="token", title=f"{title}: {'right' if stage.is_right else 'wrong'}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot write {path}: {error}") from error
