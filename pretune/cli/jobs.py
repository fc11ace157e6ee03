"""`pretune submit` and `stop`, and what `status` shows of a cluster."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from pretune.cli import flags
from pretune.cli.flags import quoted
from pretune.cluster.jobs import Job, Jobs, JobSubmission
from pretune.config.request import load_definition

ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"
_Address = Annotated[
    str,
    Option(
        "--address",
        metavar="URL",
        envvar=ADDRESS_VARIABLE,
        help="The address of the cluster's Jobs API, as http://HOST:8265.",
    ),
]
_JOB = Argument(metavar="JOB", help="The job's id, as submit printed it.")


def submit(
    address: _Address,
    space: Annotated[str, Option("--space", metavar="FILE", help=flags.SPACE_HELP)],
    data: flags.DataListFlag = None,
    unlabelled: flags.UnlabelledFlag = None,
    backbone: flags.BackboneFlag = None,
    trials: flags.TrialsFlag = None,
    time: flags.TimeFlag = None,
    out: flags.OutFlag = None,
    assignments: flags.SetFlag = None,
    device: flags.DeviceFlag = None,
    tracking_uri: flags.TrackingFlag = None,
    experiment: flags.ExperimentFlag = None,
    variables: Annotated[
        list[str] | None,
        Option(
            "--env",
            metavar="NAME[=VALUE]",
            help="An environment variable to send to the cluster, with its value here or the one that you give. "
            "Repeat it for more. By default only the credentials that the search needs for MLflow, S3 and a gated or "
            "private model are sent.",
        ),
    ] = None,
    detach: Annotated[
        bool,
        Option(
            "--detach", help="Return as soon as the search is submitted. By default its log is shown until it ends."
        ),
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run a search on a Ray cluster.

    Paths to data, weights and results are paths on the cluster's head node. Running the same command again resumes the
    search.

    \b
    Example:
      pretune submit --address http://127.0.0.1:8265 --space encoders --data /data/photos --detach
    """
    overrides = flags.overrides(
        assignments,
        experiment=experiment,
        data=data,
        unlabelled=unlabelled,
        backbone=backbone,
        device=device,
        trials=trials,
        time=time,
    )
    definition = load_definition(space, overrides, here=False)
    for note in definition.notes:
        _note(note)
    submission = JobSubmission.of(definition, out, tracking_uri, variables or [], _note)
    jobs = Jobs(address)
    job = jobs.submit(submission, _note)
    print(f"Submitted {job.id}. Its results go to {job.out} on the head.", file=sys.stderr)
    if not detach:
        _follow(jobs, job, as_json)
    print(_commands(jobs, job), file=sys.stderr)
    print(json.dumps(asdict(job), indent=2) if as_json else job.id)


def show_jobs(address: str, job_id: str | None, follow: bool, as_json: bool) -> None:
    """Show a submitted search and the end of its log. Without one, list the cluster's searches."""
    jobs = Jobs(address)
    found = [jobs.job(job_id)] if job_id else jobs.every()
    if follow and found:
        _follow(jobs, found[-1], as_json)
    if as_json:
        print(json.dumps(asdict(found[0]) if job_id else [*map(asdict, found)], indent=2))
    else:
        log = jobs.log(job_id).splitlines()[-20:] if job_id else []
        print("\n".join([*log, *map(_line, found)]) or "No search has been submitted to this cluster.")


def stop(address: _Address, job_id: Annotated[str, _JOB], as_json: flags.JsonFlag = False) -> None:
    """Stop a search that was submitted to a cluster.

    Finished trials are saved, and the same submit command resumes the search.

    \b
    Example:
      pretune stop pretune-1a2b3c4d --address http://127.0.0.1:8265
    """
    job = Jobs(address).stop(job_id)
    print(json.dumps(asdict(job), indent=2) if as_json else _line(job))


def _follow(jobs: Jobs, job: Job, as_json: bool) -> None:
    """End as the search does."""
    try:
        job = jobs.follow(job.id, lambda text: print(text, end="", file=sys.stderr, flush=True))
    except KeyboardInterrupt:
        print(f"The search goes on.\n{_commands(jobs, job)}", file=sys.stderr)
        raise typer.Exit(130) from None
    if job.state == "failed" and job.exit_status is None:
        print(f"Error: {job.message}", file=sys.stderr)
    print(json.dumps(asdict(job), indent=2) if as_json else _line(job))
    raise typer.Exit({"succeeded": 0, "stopped": 130}.get(job.state, 2 if job.exit_status == 2 else 1))


def _note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def _line(job: Job) -> str:
    return f"{job.id}  {job.state:9}  {job.out}"


def _commands(jobs: Jobs, job: Job) -> str:
    which = f"{job.id} --address {quoted(jobs.address)}"
    return f"Follow it: pretune status {which} --follow\nStop it: pretune stop {which}"
