"""`nccl-tuner evaluate`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from nccl_tuner.client import DEFAULT_URL
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.reports.blocks import Block, Table, interval
from nccl_tuner_service.cli import log, options
from nccl_tuner_service.cli.display import note, print_result, progress, write_report

if TYPE_CHECKING:
    from nccl_tuner.learning.evidence.gains import Gain
    from nccl_tuner_offline.evaluation import Evaluation, Target

EXIT_CANNOT_TELL = 3
MOST_REASONS_SHOWN = 3
ON_PLANS_ADVICE = "`nccl-tuner status` shows the gain that they prove, and `nccl-tuner replay` can try other policies."


def evaluate(
    file: Annotated[Path | None, Argument(metavar="[LOG]", help="What `nccl-tuner log` printed.")] = None,
    workload: options.LoggedWorkload = None,
    url: options.Url = DEFAULT_URL,
    policy: options.Policies = None,
    action: Annotated[list[str] | None, Option(help="Always this action, where it was allowed.")] = None,
    table: Annotated[list[Path] | None, Option(help="A table in the form that `export` prints.")] = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Estimate what other choices would have earned on logged decisions. Exits 3 if the log cannot tell for any."""
    from nccl_tuner_offline import evaluation
    from nccl_tuner_offline.formats.decision_log import read_log
    from nccl_tuner_offline.reports import sections

    if (file is None) == (workload is None):
        raise InvalidInputError("give either a LOG file or --workload")
    targets = _targets(policy or [], table or [], action or [])

    evaluations = {}
    with progress("Evaluating", len(targets) + 1) as advance:
        logged = list(read_log(file) if file else log.fetch(str(workload), url))
        for name, target in targets.items():
            advance()
            evaluations[name] = evaluation.evaluate(logged, target)

    probes = sum(entry.choice.probe for entry in logged)
    blocks: list[Block]
    if logged and probes == len(logged):
        blocks = [f"Cannot tell: {evaluation.ONLY_PROBES}.", ON_PLANS_ADVICE]
    else:
        blocks = list(_describe(evaluations))
        if probes:
            note(f"left out {probes} probes: only decisions ran on the job's own data")
    if report:
        measurements = evaluation.as_measurements(logged)
        write_report(report, "Evaluation", [*blocks, *sections.measured(measurements, learning=True)])
    rows = [{"target": name, **asdict(result)} for name, result in evaluations.items()]
    print_result({"targets": rows}, blocks, as_json)
    if not any(result.doubly_robust for result in evaluations.values()):
        raise Exit(EXIT_CANNOT_TELL)


def _targets(policies: Sequence[str], tables: Sequence[Path], actions: Sequence[str]) -> dict[str, Target]:
    """By the name under which each is shown. With none asked for, it is `default`."""
    from nccl_tuner_offline import evaluation
    from nccl_tuner_offline.formats.fixed_table import read_fixed_table
    from nccl_tuner_service.cli import sources

    def always(action: Action) -> Target:
        return evaluation.fixed(lambda _entry: action)

    targets = {}
    for name, settings in sources.policy_settings(policies).items():
        targets[f"policy {name}"] = evaluation.learning(settings)
    for path in tables:
        targets[f"table {path}"] = evaluation.fixed(read_fixed_table(path))
    for action in map(Action, actions):
        targets[f"always {action}"] = always(action)
    return targets or {"always default": always(Action.DEFAULT)}


def _describe(evaluations: Mapping[str, Evaluation]) -> Iterator[Block]:
    rewards = next(iter(evaluations.values())).rewards  # All are of one log.
    yield f"Gain in speed over what was logged, with 95% intervals, from {rewards} rewards."
    rows = [
        [name, _gain(result.self_normalised), _gain(result.doubly_robust), f"{result.effective_samples:.0f}"]
        for name, result in evaluations.items()
    ]
    yield Table(["target", ">self-normalised", ">doubly robust", ">effective samples"], rows)
    for name, result in evaluations.items():
        if result.reasons:
            verdict = "leaves out minor sizes" if result.doubly_robust else "cannot be judged"
            yield f"{name} {verdict}: {_first_reasons(result.reasons)}."
    if not all(result.doubly_robust for result in evaluations.values()):
        yield "A log can judge only what it tried often. `nccl-tuner replay` can try the rest on a simulated cluster."


def _gain(gain: Gain | None) -> str:
    return interval(asdict(gain)) if gain else "cannot tell"


def _first_reasons(reasons: Sequence[str]) -> str:
    shown = list(reasons[:MOST_REASONS_SHOWN])
    if len(reasons) > MOST_REASONS_SHOWN:
        shown.append(f"and {len(reasons) - MOST_REASONS_SHOWN} more sizes")
    return "; ".join(shown)
