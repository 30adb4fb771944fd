"""The timed simulator, for a caller in Python."""

from os import PathLike
from pathlib import Path
from typing import Any

from chairlift.config import ENGINE_OPTIONS, EngineOptions
from chairlift.errors import OptionError, brief
from chairlift.loading.profile import Profile
from chairlift.options import options_of, refuse_unknown
from chairlift.simulate.run import NOT_SIMULATED, simulate_range
from chairlift.simulate.traffic_options import TrafficOptions


def simulate_workload(
    profile: str | PathLike[str], *, seed: int = 0, **options: Any
) -> dict[str, Any]:
    """The figures of `chairlift simulate --json`, for one workload.

    It takes the command's traffic flags and engine options as keywords:

    simulate_workload("profile.json", input="32-128", output="8-256", rate=2, slots=4)
    """
    declared = options_of(TrafficOptions)
    refuse_unknown(options, [*declared, *ENGINE_OPTIONS])
    if not isinstance(seed, int) or seed < 0:
        raise OptionError(f"seed must be a whole number from 0 up, not {brief(seed)}")
    for name in options.keys() & set(NOT_SIMULATED):
        raise OptionError(f"a simulation cannot vary {name}")
    given = {name: options.pop(name) for name in options.keys() & declared.keys()}
    traffic = TrafficOptions(
        **{name: declared[name].parse(str(x)) for name, x in given.items() if x is not None}
    )
    workload, *others = traffic.workloads(seed)
    if others:
        raise OptionError("simulate_workload takes one workload")
    resolved = EngineOptions.resolve(workload.options(options))
    return simulate_range(workload, Profile.load(Path(profile)), resolved, traffic.targets)
