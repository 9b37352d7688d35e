"""The unit in which a network learns values, so that one step size serves rewards of any size."""

from dataclasses import dataclass

#: The scale changes only when it is off by this factor, since the network must then adjust.
_TOLERANCE = 4


@dataclass
class RewardSizes:
    """The sizes of all rewards so far, other than those of 0."""

    count: int = 0
    total: float = 0.0
    largest: float = 0.0

    def note(self, reward: float) -> None:
        """Count one reward."""
        if size := abs(reward):
            self.count += 1
            self.total += size
            if size > self.largest:
                self.largest = size

    def scale(self, current: float) -> float:
        """Return the mean size of a reward, or the current scale if that is near enough.

        Where tiny rewards lead up to a rare prize, the prize must stay within the network's reach.
        """
        if not self.count:
            return current
        wanted = max(self.total / self.count, self.largest / 100)
        is_near = current / _TOLERANCE <= wanted <= current * _TOLERANCE
        return current if is_near else float(f"{wanted:.1g}")
