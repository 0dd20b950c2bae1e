"""A work counter, so that solvers stop at the same point on every machine."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fieldwise.core.results import Status


class BudgetExhaustedError(Exception):
    """Raised inside a solver when it must stop. Public functions catch it and report ``status``."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


class WorkBudget:
    """Counts work in units of roughly one nanosecond, estimated from array sizes.

    ``deadline`` is a ``time.perf_counter()`` value.
    """

    def __init__(self, limit: float = math.inf, deadline: float = math.inf) -> None:
        self.limit, self.deadline, self.spent = limit, deadline, 0.0
        self.on_charge: Callable[[], object] = lambda: None

    def charge(self, work: float) -> None:
        """Account for a step that is about to run, or raise ``BudgetExhaustedError``."""
        if self.spent > self.limit:
            raise BudgetExhaustedError(Status.MAX_ITER)
        if self.is_past_deadline():
            raise BudgetExhaustedError(Status.TIME_LIMIT)
        self.spent += work
        self.on_charge()

    @contextmanager
    def limit_work(self, work: float) -> Iterator[None]:
        """Leave the block early, without an exception, once it has spent ``work``."""
        limit, self.limit = self.limit, min(self.limit, self.spent + work)
        try:
            yield
        except BudgetExhaustedError as error:
            if error.status == Status.TIME_LIMIT or self.limit == limit:
                raise
        finally:
            self.limit = limit

    def is_past_deadline(self) -> bool:
        return self.deadline < math.inf and time.perf_counter() >= self.deadline

    def get_remaining_seconds(self) -> float | None:
        """Return the ``time_limit`` to pass to another solver: None if there is no deadline."""
        return None if self.deadline == math.inf else max(self.deadline - time.perf_counter(), 0)


@contextmanager
def display_progress(
    visible: bool, title: str, budget: WorkBudget, describe_state: Callable[[], str] = str
) -> Iterator[None]:
    """Show ``title``, the elapsed time and ``describe_state()`` on stderr during the block."""
    if not visible:
        yield
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, bar_format="{desc} [{elapsed}{postfix}]", leave=False, miniters=1) as bar:

        def update() -> None:
            bar.set_postfix_str(describe_state(), refresh=False)
            bar.update()

        budget.on_charge = update
        yield
