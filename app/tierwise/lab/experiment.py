"""Loads the traces, route and grader for a sweep, a fit or a certification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tierwise.config.load import ConfigSource as ConfigSource
from tierwise.config.schema import Config
from tierwise.core.errors import UsageError
from tierwise.lab.grading import Grader, GradingSource
from tierwise.lab.origin import find_gate_files, read_provenance
from tierwise.lab.routes import build_route, is_gate_file, override_signals, resolve_route_name
from tierwise.lab.traces import Trace, read_traces, reprice_trace
from tierwise.routing.route import Route, TierSettings


@dataclass(frozen=True)
class TraceDataset:
    path: Path
    route: Route
    traces: list[Trace]
    grader: Grader
    parse_errors: list[str] = field(default_factory=list)  # rows that could not be read
    notes: list[str] = field(default_factory=list)  # about valid rows that were excluded
    config: Config | None = None
    gate_files: Sequence[Path] = ()
    ordered: bool = True  # False if the tiers are all models of the file, unordered
    configured_tiers: tuple[TierSettings, ...] = ()  # including the local ones, which `route` omits

    @property
    def tiers(self) -> tuple[str, ...]:
        return tuple(tier.model for tier in self.route.tiers)

    @property
    def domain(self) -> str:
        return self.path.name.partition(".")[0]


def load_dataset(
    path: Path,
    tiers: Sequence[str] = (),
    signals: Sequence[str] = (),
    config: Path | None = None,
    route: str | None = None,
    *,
    labels: GradingSource | None = None,
    prices: Mapping[str, tuple[float, float]] | None = None,
    fitted: Sequence[Path] = (),
) -> TraceDataset:
    """Load traces. Without `tiers` or `config`, the tiers are all models of the file.

    Tasks that the route's gate files, or those in `fitted`, were fitted on are excluded.
    """
    if tiers and (config or route):
        raise UsageError("give either --tiers or a configuration's route, not both")
    files = [*fitted, *(Path(signal) for signal in signals if is_gate_file(signal))]
    settings, selected_route = None, build_route(tiers) if tiers else None
    if config or route:
        source = ConfigSource(config)
        settings = source.load_config()
        selected_route = settings.routes[resolve_route_name(settings, route)]
        files += find_gate_files(source.file) if source.file and not signals else []
    configured_tiers = selected_route.tiers if selected_route else ()
    selected_route = selected_route.remove_local_tiers() if selected_route else None
    traces, parse_errors = read_traces(
        path, [tier.model for tier in selected_route.tiers] if selected_route else ()
    )
    notes = [
        f"The `{tier.model}` tier is trained on live traffic, and is excluded here."
        for tier in configured_tiers
        if tier.is_local
    ]
    ordered = selected_route is not None
    if selected_route is None:
        selected_route = _build_all_models_route(traces)
        complete_traces = [
            trace
            for trace in traces
            if all(tier.model in trace.answers for tier in selected_route.tiers)
        ]
        traces = _record_exclusions(traces, complete_traces, "lack some model's answer", notes)
    if unknown_models := (prices or {}).keys() - traces[0].answers.keys():
        raise UsageError(
            f"--price: {min(unknown_models)!r} is none of {', '.join(traces[0].answers)}"
        )
    if prices:
        traces = [reprice_trace(trace, prices) for trace in traces]
    if fitted_fingerprints := {
        fingerprint for file in files for fingerprint in read_provenance(file).seen.split()
    }:
        unseen_traces = [trace for trace in traces if trace.fingerprint not in fitted_fingerprints]
        traces = _record_exclusions(traces, unseen_traces, "were used to fit the gate", notes)
    selected_route = override_signals(selected_route, signals)
    grader = Grader.from_traces(traces, selected_route, labels)
    traces = _record_exclusions(
        traces, grader.filter_gradable(traces), "have no grade against gold", notes
    )
    return TraceDataset(
        path,
        selected_route,
        traces,
        grader,
        parse_errors,
        notes,
        settings,
        files,
        ordered,
        configured_tiers,
    )


def _build_all_models_route(traces: list[Trace]) -> Route:
    models = list(dict.fromkeys(model for trace in traces for model in trace.answers))
    models.sort(key=lambda model: model == traces[0].reference)
    return build_route(models, max_tiers=len(models))


def _record_exclusions(
    before: list[Trace], after: list[Trace], reason: str, notes: list[str]
) -> list[Trace]:
    if not after:
        raise UsageError(f"no row is left: all {len(before):,} {reason}")
    if len(after) < len(before):
        notes.append(f"{len(before) - len(after):,} rows {reason}, and are left out.")
    return after
