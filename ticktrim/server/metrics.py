"""The runtime's counters in Prometheus's terms. A scrape does this work, so that ticks need not."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Info, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)

from ticktrim.runtime.histogram import Histogram
from ticktrim.runtime.runtime import Runtime
from ticktrim.server.calls import OpenCalls

_OF_THE_PROCESS = ("process_", "ticktrim_streams")  # the same in each model's registry


def new_registry(runtime: Runtime, calls: OpenCalls, replica: str) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(runtime, calls))
    ProcessCollector(registry=registry)
    Info("ticktrim_replica", "This process.", registry=registry).info({"replica": replica, "process": replica})
    return registry


class _Collector:
    def __init__(self, runtime: Runtime, calls: OpenCalls) -> None:
        self._runtime = runtime
        self._calls = calls

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime
        model = {"name": runtime.name, "version": runtime.model.version}
        yield InfoMetricFamily("ticktrim_model", "The model in service.", model)
        fault = bool(runtime.model.step_fault)
        yield GaugeMetricFamily("ticktrim_step_fault", "1 while the step is distrusted and onnxruntime answers.", fault)
        if runtime.budget_us is not None:
            budget = GaugeMetricFamily("ticktrim_budget_seconds", "The bound on p99.", labels=["calls"])
            budget.add_metric([runtime.counters.calls], runtime.budget_us / 1e6)
            yield budget
        yield GaugeMetricFamily("ticktrim_backlog_ticks", "Ticks with catch-up left.", runtime.backlog)
        yield GaugeMetricFamily("ticktrim_streams", "Open streams.", self._calls.streams)
        yield GaugeMetricFamily("ticktrim_symbols", "Symbols and sequences held.", len(runtime.symbols))
        state_bytes = len(runtime.symbols) * runtime.symbol_bytes
        yield GaugeMetricFamily("ticktrim_state_bytes", "Memory that symbols hold.", state_bytes)

        counters = runtime.counters
        latency = HistogramMetricFamily(
            "ticktrim_tick_latency_seconds", "From a tick's arrival to its reply.", labels=["calls"]
        )
        for calls, histogram in counters.latencies.items():
            latency.add_metric([calls], _buckets(histogram), histogram.sum_ns / 1e9)
        yield latency
        yield _histogram("ticktrim_tick_age_seconds", "From a tick's send time to its reply.", counters.age)
        yield _histogram("ticktrim_loop_lag_seconds", "How late the serving loop runs a timer.", counters.lag)
        yield CounterMetricFamily("ticktrim_ticks", "Ticks and whole windows accepted.", counters.ticks)
        yield CounterMetricFamily("ticktrim_expired", "Ticks past their deadline.", counters.expired)
        yield CounterMetricFamily("ticktrim_loop_busy_seconds", "Time the loop was not idle.", counters.busy_s)
        yield GaugeMetricFamily("ticktrim_loop_load", "The busy share of the last second.", counters.load)
        yield _labelled("ticktrim_errors", "Error replies.", "reason", counters.errors)
        yield _labelled("ticktrim_flags", "Replies that were flagged.", "flag", counters.flags)
        recorder = runtime.recorder
        recorded = {"written": recorder.written if recorder else 0, "dropped": recorder.dropped if recorder else 0}
        yield _labelled("ticktrim_recorded_ticks", "Ticks given to the recording.", "result", recorded)
        yield _labelled("ticktrim_actions", "Symbols primed or reset.", "action", counters.actions)


def _histogram(name: str, meaning: str, histogram: Histogram) -> HistogramMetricFamily:
    return HistogramMetricFamily(name, meaning, buckets=_buckets(histogram), sum_value=histogram.sum_ns / 1e9)


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return [("+Inf" if edge_s == float("inf") else repr(edge_s), count) for edge_s, count in histogram.cumulative()]


def _labelled(name: str, meaning: str, label: str, counts: Mapping[Any, int]) -> CounterMetricFamily:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def joined(registries: Mapping[str, CollectorRegistry]) -> CollectorRegistry:
    """What a server exports, from each of its models' registries by name. Several are told apart by a `model` label."""
    if len(registries) == 1:
        return next(iter(registries.values()))
    registry = CollectorRegistry()
    registry.register(_ByModel(registries))
    return registry


class _ByModel:
    def __init__(self, registries: Mapping[str, CollectorRegistry]) -> None:
        self._registries = registries

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, registry in self._registries.items():
            for family in registry.collect():
                if family.name.startswith(_OF_THE_PROCESS):
                    families[family.name] = family
                    continue
                samples = [sample._replace(labels={**sample.labels, "model": name}) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        yield from families.values()
