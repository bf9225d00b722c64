from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Option
lazy import msgspec

from tierwise.cli import lab_options as lab
from tierwise.cli.options import RouteName
from tierwise.core.errors import TierwiseError, UsageError
from tierwise.core.formatting import format_percent, format_single_line
lazy from tierwise.lab import certify as certification
lazy from tierwise.lab.certify import CertificationResult, compute_min_example_count
lazy from tierwise.lab.origin import GateProvenance, save_gate
lazy from tierwise.lab.report.terminal import render_table
lazy from tierwise.routing.certificate import Certificate
lazy from tierwise.stats.intervals import compute_wilson_interval


def run_command(
    traces: lab.TracesFile,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE")] = Path("certificate.json"),
    config: lab.RouteFile = None,
    route: RouteName = None,
    tiers: lab.TierNames = None,
    signal: lab.Signals = None,
    tolerance: lab.Tolerance = None,
    by_group: Annotated[bool, Option("--by-group", help="Certify each group alone.")] = False,
    labels: Annotated[
        Literal["reference", "gold"], Option(help="Certify the route's `audit.metric`, or error.")
    ] = "reference",
    price: lab.Prices = None,
    preflight: Annotated[Path | None, Option(metavar="FILE", help="From `train`.")] = None,
    reuse: Annotated[
        Path | None, Option(metavar="FILE", help="Test this certificate on other models.")
    ] = None,
    domain: Annotated[
        str | None, Option(help="What kind of traffic this is. Default: the file's name.")
    ] = None,
) -> None:
    """Certify thresholds for a tolerance. With -c, the certificate can start that route."""
    if (config or route) and (signal or by_group or tolerance is not None):
        raise UsageError(
            "--signal, --by-group and --tolerance conflict with -c and --route: "
            "a route's certificate takes its signals, groups and tolerance from it"
        )
    if not (config or route or tiers):
        raise UsageError("name the route with -c FILE, or the models with --tiers A,B")
    fitted_paths = [path for path in (preflight, reuse) if path]
    dataset = lab.load_trace_dataset(
        traces, tiers, signal, config, route, labels, price, fitted_paths
    )
    dataset = certification.override_route_settings(dataset, tolerance, by_group)
    lab.print_warnings([*dataset.parse_errors, *dataset.notes])
    if reuse:
        result = certification.reuse_certificate(dataset, domain or dataset.domain, reuse)
    else:
        result = certification.certify_route(dataset, domain or dataset.domain, preflight)
    metric_name = dataset.route.audit.metric if labels == "reference" else "error"
    tolerance_text = format_percent(dataset.route.tolerance)
    objective = f"{metric_name} of at most {tolerance_text} among cheaply served answers"
    print(f"Tested on {result.example_count:,} labels, for {objective}.")
    for line in _format_result_lines(result, dataset.route.tolerance):
        print(line)
    if result.certificate is None:
        raise TierwiseError(_format_failure_reason(result, metric_name, dataset.route.tolerance))
    _save_certificate(result.certificate, result.provenance, out)


def _format_failure_reason(result: CertificationResult, metric_name: str, tolerance: float) -> str:
    if result.failure_reason:
        return f"no cheap tier is certified: {result.failure_reason}"
    return (
        f"nothing is certified. Even with no {metric_name}, a threshold must serve "
        f"{compute_min_example_count(tolerance)} labels or more; add tasks, or raise the tolerance"
    )


def _save_certificate(certificate: Certificate, provenance: GateProvenance, out: Path) -> None:
    save_gate(out, provenance, certificate=msgspec.to_builtins(certificate))
    if certificate.binding:
        print(f"Wrote {out}. Add `certificate: {out}` to the route, and it starts certified.")
    else:
        print(f"Wrote {out}. To start a route, certify it against its reference, with -c FILE.")


def _format_result_lines(result: CertificationResult, tolerance: float) -> Iterator[str]:
    if result.missing_verdict_count:
        yield (
            f"{result.missing_verdict_count:,} answers have no verdict, and count as bad. "
            "`eval` asks a judge."
        )
    if result.pooled:
        yield from _format_certificate("Pooled", result.pooled)
    if result.certificate and result.certificate is not result.pooled:
        yield from _format_certificate(
            "By group" if result.pooled_by_group else "Certified", result.certificate
        )
    exceeding_groups = [
        f"{format_single_line(group)} ({counts.disagreements} of {counts.served})"
        for group, counts in result.pooled_by_group.items()
        if group
        and counts.served
        and compute_wilson_interval(counts.disagreements, counts.served).low > tolerance
    ]
    if exceeding_groups:
        groups_text = ", ".join(exceeding_groups)
        yield f"The pooled thresholds are clearly above the tolerance on {groups_text}."


def _format_certificate(title: str, certificate: Certificate) -> Iterator[str]:
    share, saving = format_percent(certificate.share), format_percent(certificate.saving)
    yield f"{title}: {share} served cheaply, saving {saving} after drafts and audits."
    rows = [["Group", "Thresholds", "Labels served", "Bad", "Better"]]
    for group, certified in certificate.groups.items():
        gates = (
            f"{t} {certificate.gates[t].signal['type']} ≥ {v:.8g}"
            for t, v in certified.thresholds.items()
        )
        rows.append(
            [
                group or "(none)",
                ", ".join(gates),
                str(certified.labels),
                str(certified.disagreements),
                str(certified.better),
            ]
        )
    yield from render_table(rows)
