"""How long the host takes to queue a call. The other suites leave that out."""

from benchmarks.harness import host_time, measure, sets
from benchmarks.harness.cases import case_named
from benchmarks.harness.suite import Samples, samples, unit


class ForwardGpu:
    version = "1"
    grid = sets.HOST_FORWARD_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        measure.check_alone(case_named(case), variant, self.grid.device, self.grid.pass_)

    @unit("seconds")
    def track_host_seconds(self, case: str, variant: str) -> Samples:
        return samples(self._timing(case, variant).seconds)

    @unit("host time / SDPA's")
    def track_ratio_to_sdpa(self, case: str, variant: str) -> Samples:
        return samples(self._timing(case, variant).ratios())

    def _timing(self, case: str, variant: str) -> measure.Timing:
        return host_time.timing(case_named(case), variant, self.grid.device, self.grid.pass_)


class TrainingGpu(ForwardGpu):
    version = "1"
    grid = sets.HOST_TRAINING_GPU
    params = grid.axes
