"""Ray's Jobs API, with its failures turned into messages."""

import logging
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretune.cluster.credentials import safe_variables
from pretune.cluster.joined_ray import TOKEN_REMEDY
from pretune.cluster.ray_patches import RAY_ENVIRONMENT, environment, replaced
from pretune.cluster.submission import JobSubmission
from pretune.errors import InputError, cause_of

_OUT = "pretune.out"
_SECONDS_BETWEEN_LOOKS = 1


@dataclass(frozen=True)
class Job:
    """A submitted search, as Ray last reported it."""

    id: str
    """The id that `status` and `stop` take."""
    state: str
    """One of `pending`, `running`, `succeeded`, `failed` and `stopped`."""
    exit_status: int | None
    """The search's exit status, or `null` if it has none yet."""
    out: str
    """The search's folder on the head node."""
    message: str
    """What Ray says about the job."""

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


class Jobs:
    """Submits, follows and stops searches on the cluster at one address."""

    def __init__(self, address: str) -> None:
        if not re.fullmatch(r"https?://[^\s@]+", address):
            raise InputError("--address needs the Jobs API's, as in http://127.0.0.1:8265, without a password in it.")
        self.address = address = address.rstrip("/")
        # Ray would let these two variables overrule the address.
        with environment(RAY_ENVIRONMENT | dict.fromkeys(("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"), address)):
            from ray.job_submission import JobSubmissionClient

            with self._asking():
                self._client = JobSubmissionClient(address)

    def submit(self, submission: JobSubmission, note: Callable[[str], None]) -> Job:
        ray_version = str(self._client._server_ray_version)  # the client has asked for it, and has no call to tell it
        submission = replace(submission, variables=safe_variables(submission.variables, ray_version, note))
        job_id = f"pretune-{uuid.uuid4().hex[:8]}"
        with tempfile.TemporaryDirectory() as folder, self._asking():
            self._client.submit_job(
                entrypoint=submission.command,
                submission_id=job_id,
                runtime_env=submission.runtime_env(Path(folder)),
                metadata={_OUT: submission.out.as_posix()},
            )
        return self.job(job_id)

    def every(self) -> list[Job]:
        """Return pretune's jobs, the oldest first."""
        with self._asking():
            ours = [each for each in self._client.list_jobs() if _OUT in (each.metadata or {})]
        return [*map(_job_of, sorted(ours, key=lambda each: each.start_time or 0))]

    def job(self, job_id: str) -> Job:
        if found := next((job for job in self.every() if job.id == job_id), None):
            return found
        raise InputError(f"{self.address} has no search '{job_id}'. List them: pretune status --address {self.address}")

    def log(self, job_id: str) -> str:
        with self._asking():
            return str(self._client.get_job_logs(job_id))

    def follow(self, job_id: str, show: Callable[[str], object]) -> Job:
        """Show the log from its start as it grows, until the job ends."""
        shown = 0
        while True:
            job, log = self.job(job_id), self.log(job_id)
            show(log[shown:])
            shown = max(shown, len(log))
            if job.ended:
                return job
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def stop(self, job_id: str) -> Job:
        """Return once it has ended."""
        self.job(job_id)
        with self._asking():
            self._client.stop_job(job_id)
        return self.follow(job_id, len)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            with replaced(logging.root.manager, "disable", logging.WARNING):
                yield
        except AuthenticationError as error:
            raise InputError(f"{self.address} refused this machine. {TOKEN_REMEDY}.") from error
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Ray's Jobs API at {self.address} cannot be used: {cause_of(error)}. Check the address and any "
                "tunnel. The head needs pretune[cluster]. A search that is already running there goes on."
            ) from error


def _job_of(details: Any) -> Job:
    state, message = details.status.value.lower(), cause_of(details.message) if details.message else ""
    return Job(details.submission_id, state, details.driver_exit_code, details.metadata[_OUT], message)
