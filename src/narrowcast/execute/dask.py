"""Doing the slabs on a Dask cluster. Scheduling and retries are Dask's."""

import itertools
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from narrowcast.codec.threads import Item, Result, Scratch, thread_count
from narrowcast.errors import FileError, InvalidValueError, NarrowcastError
from narrowcast.execute.executors import Kept
from narrowcast.extras import require
from narrowcast.version import VERSION

_SLABS_PER_TASK = 16
_WAIT_SECONDS = 30
_own = threading.local()


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client, self.machines, self.sees_output = client, 1, True

    def require_sight_of(self, sources: Iterable[Path], stagings: list[Path], may_hand_back: bool) -> None:
        """Every worker must have this version and read these files. Unless it may hand back, it must write here."""
        sizes = {str(path.absolute()): path.stat().st_size for path in sources if path.is_file()}
        tokens = [staging / f"seen-{uuid.uuid4().hex}" for staging in stagings]
        for token in tokens:
            token.touch()
        try:
            problems = self._client.run(_inspector(), VERSION, sizes, list(map(str, tokens)), on_error="return")
        finally:
            for token in tokens:
                token.unlink()
        self.sees_output = not any(problems.values())
        if may_hand_back and not self.sees_output:
            problems = self._client.run(_inspector(), VERSION, sizes, [], on_error="return")
        for worker, problem in problems.items():
            if isinstance(problem, BaseException):
                raise FileError(
                    f"The Dask worker {worker} cannot run a task ({problem!r}). Give it this Python's version."
                )
            if problem:
                raise FileError(f"The Dask worker {worker} {problem}")
        self.machines = len(problems)

    def map(
        self, work: Callable[[Item, Scratch], Result], items: Iterable[Item], then: Callable[[Item, Result], Kept]
    ) -> list[Kept]:
        distributed = require("distributed", "--scheduler")
        queue = iter(items)
        batches = list(iter(lambda: list(itertools.islice(queue, _SLABS_PER_TASK)), []))
        # Wrapped, so that Dask does not look for keys of its own among the items.
        futures = {self._client.submit(_Batch(work, batch), pure=False): batch for batch in batches}
        results = {}
        try:
            for future, result in distributed.as_completed(futures, with_results=True, loop=self._client.loop):
                if isinstance(result, BaseException):
                    raise result
                results[future] = list(map(then, futures[future], result))
        except NarrowcastError:
            raise
        except Exception as error:
            raise FileError(
                f"The Dask cluster lost the work: {str(error) or type(error).__name__}. Look at its workers' logs, "
                "then run the same command again to resume."
            ) from error
        finally:
            if self._client.status == "running":
                self._client.cancel(list(futures))
        return [result for future in futures for result in results[future]]


class _Batch:
    def __init__(self, work: Callable[[Any, Scratch], Any], items: list[Any]) -> None:
        self.work, self.items, self.version = work, items, VERSION

    def __call__(self) -> list[Any]:
        if self.version != VERSION:  # a worker may join after the others were checked
            raise NarrowcastError(f"A Dask worker has narrowcast {VERSION}, not {self.version}. Install the same one.")
        scratch = vars(_own).setdefault("scratch", Scratch())
        return [self.work(item, scratch) for item in self.items]


@contextmanager
def connect(scheduler: str, threads: int | None) -> Iterator[Cluster]:
    distributed = require("distributed", "--scheduler")
    if scheduler != "local":
        _require_address(distributed, scheduler)
    with ExitStack() as stack:
        try:
            address = stack.enter_context(_local(distributed, threads)) if scheduler == "local" else scheduler
            client = stack.enter_context(distributed.Client(address, timeout=_WAIT_SECONDS, set_as_default=False))
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise FileError(
                f"No Dask scheduler with a worker answers at {scheduler} ({error}). "
                "Start one, or give --scheduler local."
            ) from error
        except RuntimeError as error:
            raise FileError(
                f"The Dask cluster did not start ({error}). A script that starts one needs its work under "
                "if __name__ == '__main__'."
            ) from error
        yield Cluster(client)


def _require_address(distributed: Any, scheduler: str) -> None:
    # A client that fails on its address hangs for a minute when Python exits.
    try:
        distributed.comm.get_address_host_port(scheduler, strict=False)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InvalidValueError(
            f"--scheduler '{scheduler}' is no Dask address ({error}). Write it as tcp://HOST:8786, or give 'local'."
        ) from None


def _local(distributed: Any, threads: int | None) -> Any:
    loopback = "127.0.0.1"
    return distributed.LocalCluster(
        n_workers=thread_count(threads),
        threads_per_worker=1,
        processes=True,
        host=loopback,
        protocol="tcp://",
        dashboard_address=f"{loopback}:0",
        worker_dashboard_address=f"{loopback}:0",
        silence_logs=logging.CRITICAL,
    )


def _inspector() -> Callable[[str, dict[str, int], list[str]], str | None]:
    # A nested function travels by value, so it runs even on a worker that lacks narrowcast.
    def inspect(version: str, sources: dict[str, int], tokens: list[str]) -> str | None:
        try:
            from narrowcast.version import VERSION as found
        except ImportError:
            return f"has no narrowcast. Install version {version} there."
        if found != version:
            return f"has narrowcast {found}, not {version}. Install the same version everywhere."
        for path, size in sources.items():
            if not os.access(path, os.R_OK) or os.path.getsize(path) != size:
                return f"cannot see {path}. Mount the source at the same path on every worker."
        for token in tokens:
            if not os.access(token, os.W_OK):
                return f"cannot see or write {os.path.dirname(token)}. Mount the output's folder at the same path."
        return None

    return inspect
