"""How a search tells whoever watches what it is doing."""

from typing import TYPE_CHECKING

from pretune.store.run import Run

if TYPE_CHECKING:
    from pretune.decision.search import Search


class Observer:
    """Is told of progress and notes. This one ignores them all, and the terminal's displays show them."""

    def note(self, text: str) -> None:
        """The user should know this."""

    def stage(self, text: str) -> None:
        """A slow step of the set-up begins."""

    def images(self, doing: str, done: int, total: int) -> None:
        """So many images have been through a slow step."""

    def checking(self, done: int, total: int) -> None:
        self.images("Checking images", done, total)

    def begin(self, search: "Search") -> None:
        """A search is about to train, and this is what its folder holds so far."""

    def plan(self, finished: list[Run], runs: int, searched: list[str]) -> None:
        """Training begins, towards so many runs in all, the finished ones included."""

    def update(self, run: Run) -> None:
        """A run has started, trained another epoch, or ended."""
