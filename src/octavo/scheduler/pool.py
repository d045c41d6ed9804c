"""A pool of numbered things: rows, pages or slots."""


class Pool:
    """Hands out the numbers from 1 to `size`, the last returned first, so that untouched memory stays untouched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, 0, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.size - len(self._free)

    def take(self) -> int:
        return self._free.pop()

    def give_back(self, *numbers: int) -> None:
        self._free.extend(reversed(numbers))
