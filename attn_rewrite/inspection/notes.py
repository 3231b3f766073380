"""The sentences at the foot of a report: what a reader needs in order to trust its figures."""

from collections.abc import Iterator

from attn_rewrite.inspection.forecast import Extrapolation, Forecast
from attn_rewrite.options import Options
from attn_rewrite.report.report import Report
from attn_rewrite.report.units import format_bytes

FOR_FUSE = ("outside-graph", "graph-break")
UNROLLS = (
    "The model loops over positions in Python, and torch.compile unrolls such loops, so long"
    " inputs compile slowly. Build masks with tensor operations."
)


def too_large(need: int, room: int) -> str:
    return (
        f"Not run at this size: the original needs {format_bytes(need)}, and only"
        f" {format_bytes(room)} is safe to use here."
    )


def on_graph_breaks(graphs: int) -> Iterator[str]:
    if graphs > 1:
        yield (
            f"Graph breaks cut the model into {graphs} graphs. Layers that share a graph count as"
            " one site. TORCH_LOGS=graph_breaks lists the breaks."
        )


def usage(report: Report, options: Options) -> str | None:
    default = Options(compiler=options.compiler)
    given = {k: x for k, x in vars(options).items() if x != getattr(default, k) and k != "inductor"}
    if any(site.code in FOR_FUSE for site in report.sites):
        keywords = "".join(f", {name}={x!r}" for name, x in given.items())
        return f"model = attn_rewrite.fuse(model{keywords})"
    if any(site.rewritten for site in report.sites):
        keywords = f", options={given}" if given else ""
        return f'model = torch.compile(model, backend="attn_rewrite"{keywords})'
    return None


def on_peaks(report: Report, forecast: Forecast, compiles: bool) -> Iterator[str]:
    workload = forecast.workload
    peaks = [x for x in (report.memory, *report.lengths) if x]
    if report.budget or not all(x.measured for x in peaks):
        yield from _on_predictions(forecast)
    saves_little = all(x.rewritten_bytes > 0.9 * x.original_bytes for x in peaks)
    # Only if no attention is left: none declined, none outside the graphs, and little stored.
    left = any(
        site.code or 10 * site.rewritten_bytes > peaks[0].rewritten_bytes for site in report.sites
    )
    if saves_little and report.sites and not left:
        yield "At this size the peak is set by weights or other layers, not by attention."
    if not compiles and any(x.measured for x in peaks) and any(x.rewritten for x in report.sites):
        yield "The rewritten model was measured without Inductor. --compiler inductor includes it."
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
