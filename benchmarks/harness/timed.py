"""The readings that the timed suites have in common. A suite names its grid, and adds readings of its own."""

import abc

from benchmarks.harness import measure
from benchmarks.harness.cases import case_named
from benchmarks.harness.sets import Grid
from benchmarks.harness.suite import Samples, samples, unit


class Timed(abc.ABC):
    param_names = ("case", "variant")
    timeout = 180

    # asv passes over abstract classes when it looks for suites.
    @property
    @abc.abstractmethod
    def grid(self) -> Grid: ...

    def prepare(self, case: str, variant: str) -> None:
        measure.prepare(case_named(case), variant, self.grid.device, self.grid.pass_)

    def checked(self, case: str, variant: str) -> measure.Checked:
        return measure.checked(case_named(case), variant, self.grid.device, self.grid.pass_)

    def timing(self, case: str, variant: str) -> measure.Timing:
        return measure.timing(case_named(case), variant, self.grid.device, self.grid.pass_)

    @unit("seconds")
    def track_seconds(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).seconds)

    @unit("relative error")
    def track_error(self, case: str, variant: str) -> float:
        return self.checked(case, variant).error


class OnGpu(Timed):
    """Device time, against cuDNN."""

    @unit("time / cuDNN's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).ratios())

    @unit("bytes")
    def track_peak_memory(self, case: str, variant: str) -> int | None:
        return self.checked(case, variant).peak_bytes


class OnCpu(Timed):
    """Time on one thread, against PyTorch's scaled_dot_product_attention."""

    @unit("time / SDPA's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(self.timing(case, variant).ratios())
