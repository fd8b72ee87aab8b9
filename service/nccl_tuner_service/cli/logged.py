"""`nccl-tuner log` and `nccl-tuner evaluate`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nccl_tuner.client import DEFAULT_URL, Client, Json
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.reports.blocks import Block, Table, interval
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, progress, show, write_report


def log(
    workload: Annotated[str, Argument(help="A name or an id.")],
    step: Annotated[int | None, Option(min=0, help="Only what ran at this step, in each job under the hook.")] = None,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Print a workload's decisions and their rewards as JSON lines, oldest first."""
    lines = fetch(workload, url)
    for line in lines if step is None else _at_step(lines, step):
        print(json.dumps(line))


def _at_step(lines: Iterable[Json], step: int) -> Iterator[Json]:
    """The last call of each launch that took effect by then."""
    calls: dict[tuple[str, str], list[Json]] = {}
    for (workload, key), call in groupby(lines, lambda line: (line["workload"], line["key"] or "")):
        if (named := re.fullmatch(r"(.*)/step-([0-9]+)", key)) and int(named[2]) <= step:
            calls[workload, named[1]] = list(call)
    return chain.from_iterable(calls.values())


def fetch(name_or_id: str, url: str) -> Iterator[Json]:
    with Client(url, timeout=60) as client:
        for workload in client.find(name_or_id):
            identity = {"workload": workload["id"]} | {
                k: workload[k] for k in ("name", "nodes", "ranks", "fingerprint")
            }
            yield from (identity | entry for entry in client.history(workload["id"]))


def evaluate(
    file: Annotated[Path | None, Argument(metavar="[LOG]", help="What `nccl-tuner log` printed.")] = None,
    workload: Annotated[str | None, Option(help="Or fetch the log of this name or id.")] = None,
    url: options.Url = DEFAULT_URL,
    policy: options.Policies = None,
    action: Annotated[list[str] | None, Option(help="Always this action, where it was allowed.")] = None,
    table: Annotated[list[Path] | None, Option(help="A table in the form that `export` prints.")] = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Estimate what other choices would have earned on logged decisions. Exits 3 if the log cannot tell for any."""
    from nccl_tuner_offline import evaluation
    from nccl_tuner_offline.formats.decision_log import entries, read_log
    from nccl_tuner_offline.formats.fixed_table import read_fixed_table
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    if (file is None) == (workload is None):
        raise InvalidInputError("give either a LOG file or --workload")
    targets = {f"policy {name}": evaluation.learning(s) for name, s in sources.policy_settings(policy or []).items()}
    targets |= {f"table {path}": evaluation.fixed(read_fixed_table(path)) for path in table or ()}
    for always in map(Action, action or ([] if targets else ["default"])):
        targets[f"always {always}"] = evaluation.fixed(lambda _, always=always: always)  # type: ignore[misc]

    with progress("Evaluating", len(targets) + 1) as advance:
        logged = list(read_log(file) if file else entries(enumerate(fetch(str(workload), url), 1)))
        results = []
        for name, target in targets.items():
            advance()
            results.append({"target": name, **asdict(evaluation.evaluate(logged, target))})
    blocks = list(_describe(results))
    if report:
        measured = evaluation.as_measurements(logged)
        write_report(report, "Evaluation", [*blocks, *sections.measured(measured, learning=True)])
    print_json({"targets": results}) if as_json else show(blocks)
    if not any(result["doubly_robust"] for result in results):
        raise Exit(3)


def _describe(results: list[Json]) -> Iterator[Block]:
    yield f"Gain in speed over what was logged, with 95% intervals, from {results[0]['rewards']} rewards."
    estimators = "self_normalised", "doubly_robust"
    yield Table(
        ["target", ">self-normalised", ">doubly robust", ">effective samples"],
        [
            [
                r["target"],
                *(interval(r[key]) if r[key] else "cannot tell" for key in estimators),
                f"{r['effective_samples']:.0f}",
            ]
            for r in results
        ],
    )
    for result in results:
        if reasons := result["reasons"]:
            more = f"; and {len(reasons) - 3} more sizes" * (len(reasons) > 3)
            verdict = "leaves out minor sizes" if result["doubly_robust"] else "cannot be judged"
            yield f"{result['target']} {verdict}: {'; '.join(reasons[:3])}{more}."
    if not all(result["doubly_robust"] for result in results):
        yield "A log can judge only what it tried often. `nccl-tuner replay` can try the rest on a simulated cluster."
