"""The sentences at the foot of a report: what a reader needs in order to trust its figures."""

from collections.abc import Iterator

from attn_rewrite.inspection.forecast import Extrapolation, Forecast
from attn_rewrite.report.report import Report
from attn_rewrite.report.units import format_bytes

UNROLLS = (
    "The model loops over positions in Python, and torch.compile unrolls such loops, so long"
    " inputs compile slowly. Build masks with tensor operations."
)


def too_large(need: int, room: int) -> str:
    return (
        f"Not run at this size: the original needs {format_bytes(need)}, and only"
        f" {format_bytes(room)} is safe to use here."
    )


def on_graph_breaks(report: Report, forecast: Forecast, graphs: int) -> Iterator[str]:
    length = forecast.workload.length
    follows = not isinstance(forecast, Extrapolation)
    suspect = follows and forecast.original(length).softmaxes > len(report.sites)
    if suspect and (missed := forecast.softmaxes_outside_graphs()):
        yield (
            f"{missed} softmax call{'s' * (missed > 1)} ran outside any graph, where attention"
            " cannot be rewritten. TORCH_LOGS=graph_breaks shows what stops torch.compile."
        )
    elif graphs > 1:
        yield (
            f"Graph breaks cut the model into {graphs} graphs. Layers that share a graph count as"
            " one site. TORCH_LOGS=graph_breaks lists the breaks."
        )


def on_peaks(report: Report, forecast: Forecast) -> Iterator[str]:
    workload = forecast.workload
    peaks = [x for x in (report.memory, *report.lengths) if x]
    if report.budget or not all(x.measured for x in peaks):
        yield from _on_predictions(forecast)
    saves_little = all(x.rewritten_bytes > 0.9 * x.original_bytes for x in peaks)
    if saves_little and report.sites and all(site.rewritten for site in report.sites):
        yield "At this size the peak is set by weights or other layers, not by attention."
    if workload.train:
        yield "Training peaks hold weights, activations and gradients, but no optimizer state."


def _on_predictions(forecast: Forecast) -> Iterator[str]:
    here = forecast.workload.device.type
    if isinstance(forecast, Extrapolation):
        yield (
            f"Predictions are rough: {forecast.why}, so they are extrapolated from short inputs"
            f" on the {'CPU' if here == 'cpu' else 'GPU'}."
        )
    elif forecast.original(forecast.workload.length).guessed:
        yield "The model branches on values. Predictions take its checks to pass."
    if forecast.target != here:
        yield (
            "This machine lacks that GPU. The peaks are predicted for one, without the CUDA"
            " context's own memory. The kernels in the table are the CPU's."
        )
