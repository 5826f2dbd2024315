import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from ticktrim.bundle.manifest import Latency, Manifest, Rung
from ticktrim.compression.outcome import Curve, LayerChange, Outcome, Point, TradeOff
from ticktrim.compression.report.charts import curves_chart
from ticktrim.compression.report.html import render
from ticktrim.graph.signature import Meaning, Signature

MARKUP = '<script>alert("$x^$")</script>'


def curve(name, steepness, kind="filters"):
    points = (
        Point(ratio, round(64 * (1 - ratio)), 1 - steepness * ratio**4, 0.6 - 0.1 * steepness * ratio**4)
        for ratio in np.arange(10) / 10
    )
    return Curve(name, kind, 64, tuple(points))


def rung(version, fidelity, p99_us):
    return Rung("model.onnx", version, fidelity, fidelity, Latency(p99_us / 2, p99_us, p99_us / 2), 32, {}, {})


def outcome(noise=0.05, budget_us=80.0, **changes):
    random = np.random.default_rng(0)
    logits = random.normal(size=(4000, 3))
    signature = Signature("window", "signal", 64, 20, "float32", "batch,time,features", 1, (3,))
    ladder = (rung("slow", 0.998, 120), rung("chosen", 0.99, 60), rung("fast", 0.96, 35))
    manifest = Manifest(
        1,
        {},
        signature,
        (),
        (),
        1.0,
        "window",
        1000.0,
        budget_us,
        0.95,
        "a CPU",
        rung("dense", 1, 400),
        ladder,
        1,
    )
    plain = Outcome(
        name="tcn",
        manifest=manifest,
        speedup_asked=None,
        speedup=6.2,
        capacity_hz=18_400.0,
        dense_capacity_hz=4_600.0,
        trade_off=(TradeOff(2.0, 0.999), TradeOff(6.0, 0.98), TradeOff(14.0, 0.8)),
        curves=(curve("history", 0.05, "history"), curve("conv1", 0.4), curve("conv2", 2.0)),
        layers=(
            LayerChange("history", "history", 64, 32),
            LayerChange("conv1", "filters", 64, 16, "float", "static", 210.0, 19.0, "1.8× faster"),
        ),
        dense_signals=softmax(logits, 1),
        signals=softmax(logits + noise * random.normal(size=logits.shape), 1),
        bundle=Path("bundle"),
        labels=(logits + random.normal(size=logits.shape)).argmax(1),
    )
    return replace(plain, **changes)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def sections(self):
        return {attributes["id"]: attributes.get("class") for tag, attributes in self.tags if tag == "section"}


@pytest.fixture(scope="module")
def html():
    return render(outcome())


def test_the_recommendation_comes_first_and_the_evidence_follows(html):
    page = Page(html)
    assert list(page.sections) == ["recommendation", "signal", "trade-off", "ladder", "layers", "curves"]
    assert page.sections["recommendation"] == "ship"
    assert [tag for tag, _ in page.tags].count("svg") == 4
    for text in ("p99 is 60.0 µs", "64 → 16 filters", "210 µs → 19.0 µs", "float → int8 static", "Macro F1"):
        assert text in page.text
    for text in ("Latency, p5030.0 µsdense: 200 µs", "Capacity4.0×about 18,000 ticks/s", "4,600 ticks/s", "14.0×"):
        assert text in page.text


def test_the_page_fetches_nothing(html):
    links = [
        value
        for _, attributes in Page(html).tags
        for name, value in attributes.items()
        if name.endswith(("href", "src"))
    ]
    assert all(link.startswith("#") for link in links + re.findall(r"url\((.*?)\)", html))


@pytest.mark.parametrize(
    ("changes", "recommendation", "reason"),
    [
        ({"budget_us": 50.0}, "hold", "over the budget of 50.0 µs"),
        ({"noise": 0.4}, "hold", "on the test rows: below the floor"),
        ({"outlier_fidelity": 0.5}, "look", "1,000 times the usual in each window: below the floor"),
        ({"speedup_asked": 7.0}, "hold", "7× was asked for"),
        ({"recorded": Latency(30, 95, 30)}, "look", "recorded spacing: over the budget"),
    ],
)
def test_the_recommendation_names_what_fell_short(changes, recommendation, reason):
    page = Page(render(outcome(**changes)))
    assert page.sections["recommendation"] == recommendation
    assert reason in page.text


def test_a_class_order_that_is_unknown_or_looks_reversed_is_said_to_be(html):
    assert "that order is assumed" in Page(html).text and "reversed" not in Page(html).text
    page = Page(render(outcome(labels=2 - outcome().labels)))
    assert page.sections["recommendation"] == "look"
    assert "looks reversed" in page.text and "FI-2010" in page.text


def test_names_stay_text():
    plain = outcome()
    signature = replace(plain.manifest.signature, meaning=Meaning(outputs=(MARKUP, "b", "c")))
    page = Page(
        render(
            replace(
                plain,
                name=MARKUP,
                manifest=replace(plain.manifest, cpu=MARKUP, signature=signature),
                curves=(curve(MARKUP, 1),),
                layers=(LayerChange(MARKUP, "filters", 64, 8, reason=MARKUP),),
                notes=(MARKUP,),
            )
        )
    )
    assert "script" not in [tag for tag, _ in page.tags]
    assert f"{MARKUP} (64 filters)" in page.text


def test_a_model_left_whole_without_labels_says_so_and_names_simulated_data():
    plain = outcome(noise=0, curves=(), layers=(), trade_off=(), labels=None, simulated=True)
    whole = replace(plain.manifest, ladder=(plain.manifest.dense,), chosen=0, budget_us=1000.0)
    page = Page(render(replace(plain, manifest=whole)))
    assert page.sections == {"recommendation": "ship", "signal": None, "ladder": None}
    assert "left whole" in page.text and "simulated" in page.text and "Macro F1" not in page.text


def test_twenty_curves_are_all_named_and_look_different():
    figure = curves_chart([curve(f"_layer{index}", index / 5) for index in range(20)])
    figure.draw_without_rendering()
    legend = figure.legends[0]
    assert [text.get_text() for text in legend.get_texts()] == [f"_layer{i} (64 filters)" for i in range(20)]
    assert figure.bbox.contains(*legend.get_window_extent().min)
    for one, other in combinations(legend.get_lines(), 2):
        assert one.get_linestyle() != other.get_linestyle() or tuple(one.get_color()) != tuple(other.get_color())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_opens_the_page_without_complaint(html, tmp_path):
    (tmp_path / "report.html").write_text(html, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--enable-logging=stderr"]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (tmp_path / "report.html").as_uri(),
    ]
    browser = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=240)
    assert Page(browser.stdout).sections == Page(html).sections
    assert "CONSOLE" not in browser.stderr
