"""An index that finds, among many patterns, the few that could match a name.

A pattern's outline is the literal text that it requires, in order, with a `GAP` wherever anything may stand. There may
also be anything before and after it, and letter case does not count. So whatever a pattern matches fits its outline.
"""

from collections.abc import Iterator

GAP = "\0"

_FEW_PIECES = 8  # up to here, looking for each piece is quicker than going by the name's letters


class _Branch:
    """The outlines that begin with the same pieces of text."""

    __slots__ = ("_lengths", "finished", "following")

    def __init__(self) -> None:
        self.finished: list[int] = []
        self.following: dict[str, _Branch] = {}
        self._lengths: dict[str, set[int]] | None = None  # of the following pieces, by their first letter

    def follow(self, piece: str) -> "_Branch":
        if piece not in self.following:
            self.following[piece] = _Branch()
            if self._lengths is not None:
                self._lengths.setdefault(piece[0], set()).add(len(piece))
            elif len(self.following) > _FEW_PIECES:
                self._lengths = {}
                for known in self.following:
                    self._lengths.setdefault(known[0], set()).add(len(known))
        return self.following[piece]

    def found_in(self, name: str, start: int) -> Iterator[tuple["_Branch", int]]:
        """The branch of each following piece that the name holds from `start` on, and where the piece first ends."""
        if self._lengths is None:
            for piece, branch in self.following.items():
                if (position := name.find(piece, start)) >= 0:
                    yield branch, position + len(piece)
            return
        ends: dict[str, int] = {}
        for letter in self._lengths.keys() & name:
            position = name.find(letter, start)
            while position >= 0:
                for length in self._lengths[letter]:
                    piece = name[position : position + length]
                    if piece in self.following:
                        ends.setdefault(piece, position + len(piece))
                position = name.find(letter, position + 1)
        for piece, end in ends.items():
            yield self.following[piece], end


class OutlineIndex:
    def __init__(self) -> None:
        self._root = _Branch()

    def add(self, outline: str, number: int) -> None:
        branch = self._root
        for piece in _folded(outline).split(GAP):
            if piece:
                branch = branch.follow(piece)
        branch.finished.append(number)

    def fitting(self, name: str) -> list[int]:
        """The numbers, in order, of the outlines that a name fits."""
        name = _folded(name)
        numbers: set[int] = set()
        reached = [(self._root, 0)]
        while reached:
            branch, start = reached.pop()
            numbers.update(branch.finished)
            if branch.following:
                reached += branch.found_in(name, start)
        return sorted(numbers)


def _folded(text: str) -> str:
    # `(?i)i` also matches the dotted and the dotless Turkish letter, which casefold keeps apart.
    return text.replace("\u0130", "i").replace("\u0131", "i").casefold()
