"""Who is asking."""

from dataclasses import dataclass, field

from chairlift.errors import OptionError, brief

WEIGHTS = (0.001, 1000.0)


@dataclass(frozen=True, slots=True)
class Client:
    """Busy clients get the machine's time in proportion to their weights."""

    name: str = ""
    weight: float = 1.0
    salt: bytes = field(default=b"", repr=False)  # only clients with the same one share a cache

    def __post_init__(self) -> None:
        least, most = WEIGHTS
        if not isinstance(self.weight, int | float) or not least <= self.weight <= most:
            raise OptionError(
                f"the weight of {brief(self.name)} must be a number from {least:g} to {most:g}, "
                f"not {brief(self.weight)}"
            )


ANYONE = Client()
