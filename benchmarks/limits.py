"""What the machine reaches on plain work: the limits that attention's rates are set against."""

from benchmarks.harness import limits, sets
from benchmarks.harness.limit_cases import LIMITS
from benchmarks.harness.suite import Samples, samples, unit


class Gpu:
    version = "1"
    grid = sets.LIMITS_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        limits.make_call(LIMITS[self.grid.device][case], self.grid.device)

    @unit("seconds")
    def track_seconds(self, case: str, variant: str) -> Samples:
        return samples(limits.seconds(LIMITS[self.grid.device][case], self.grid.device))


class Cpu(Gpu):
    version = "1"
    grid = sets.LIMITS_CPU
    params = grid.axes
