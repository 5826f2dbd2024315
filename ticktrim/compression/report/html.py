"""`report.html`: one offline page from which an engineer decides whether to ship."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ticktrim.compression.outcome import Outcome
from ticktrim.compression.outliers import OUTLIER_SIZE
from ticktrim.compression.report import charts, quality
from ticktrim.compression.report.text import format_rate
from ticktrim.units import format_us


@dataclass(frozen=True)
class Check:
    """One line of the recommendation. A check that is not `required` can only ask for a closer look."""

    passed: bool
    text: str
    required: bool = False


def render(outcome: Outcome) -> str:
    """The whole page, with its charts inline."""
    manifest = outcome.manifest
    measured = quality.assess(
        outcome.signals,
        outcome.dense_signals,
        outcome.labels,
        window=manifest.signature.window,
        outputs=manifest.signature.meaning.outputs,
        realised=outcome.realised,
    )
    checks = checks_of(outcome, measured)
    figures = {
        "ladder": charts.ladder_chart(manifest),
        "stretches": charts.stretches_chart(measured.stretches, manifest.min_fidelity),
    }
    if outcome.curves:
        figures["curves"] = charts.curves_chart(outcome.curves, {row.layer: row.width for row in outcome.layers})
    if outcome.trade_off:
        figures["trade_off"] = charts.trade_off_chart(outcome)
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    pages.filters["us"] = format_us
    pages.filters["rate"] = format_rate
    return pages.get_template("report.html.jinja").render(
        outcome=outcome,
        manifest=manifest,
        quality=measured,
        checks=checks,
        recommendation=recommendation(checks),
        charts={name: Markup(charts.svg(figure)) for name, figure in figures.items()},  # matplotlib escapes
    )


def checks_of(outcome: Outcome, measured: quality.Quality) -> list[Check]:
    """What the recommendation rests on: latency, fidelity and the scores against labels."""
    manifest = outcome.manifest
    model = manifest.model
    floor = manifest.min_fidelity
    budget = format_us(manifest.budget_us)

    def latency_check(p99_us: float, spacing: str, required: bool) -> Check:
        inside = p99_us <= manifest.budget_us
        text = f"p99 is {format_us(p99_us)} {spacing}: {'inside' if inside else 'over'} the budget of {budget}."
        return Check(inside, text, required)

    def fidelity_check(value: float, where: str, required: bool = False) -> Check:
        side = "above" if value >= floor else "below"
        return Check(value >= floor, f"Fidelity is {value:.4f} {where}: {side} the floor of {floor:g}.", required)

    checks = [latency_check(model.latency.p99_us, f"at {manifest.rate_hz:,g} ticks/s", required=True)]
    if outcome.speedup_asked is not None:
        text = f"The engine does {outcome.speedup:.2f}× less work per tick; {outcome.speedup_asked:g}× was asked for."
        checks.append(Check(outcome.speedup >= outcome.speedup_asked, text, required=True))
    if outcome.recorded:
        checks.append(latency_check(outcome.recorded.p99_us, "at the data's recorded spacing", required=False))
    checks.append(fidelity_check(measured.fidelity, "on the test rows", required=True))
    checks.append(fidelity_check(measured.worst_stretch, "in their worst stretch"))
    if outcome.outlier_fidelity is not None:
        where = f"with a value {OUTLIER_SIZE:,} times the usual in each window"
        checks.append(fidelity_check(outcome.outlier_fidelity, where))
    checks += _class_order_checks(measured)
    for score in (*measured.scores, *filter(None, [measured.trading])):
        worse = score.compressed.value < score.dense.low
        finding = f"{'below' if worse else 'not below'} the dense model's {quality.CONFIDENCE:.0%} interval"
        values = f"{score.compressed.value:.3f} against {score.dense.value:.3f}"
        checks.append(Check(not worse, f"{score.name} is {values}: {finding}."))
    return checks


def _class_order_checks(measured: quality.Quality) -> list[Check]:
    remedy = "Name the outputs in the model's metadata."
    assumed = f"The outputs have no names, so their order is assumed to be {', '.join(measured.class_names)}."
    if measured.looks_reversed:
        finding = "The dense model's up goes with the market's down, so the order looks reversed"
        if measured.is_order_assumed:
            return [Check(False, f"{assumed} {finding}, as in models trained on FI-2010's own labels. {remedy}")]
        return [Check(False, f"{finding}: check the outputs' names and the labels.")]
    return []


def recommendation(checks: list[Check]) -> str:
    """`hold` if a required check fails, `look` if only others do, and otherwise `ship`."""
    failed = [check for check in checks if not check.passed]
    if any(check.required for check in failed):
        return "hold"
    return "look" if failed else "ship"
