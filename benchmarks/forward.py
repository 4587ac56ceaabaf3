"""The forward pass: time, accuracy and memory of each variant and peer."""

from benchmarks.harness import measure, sets
from benchmarks.harness.cases import CASES
from benchmarks.harness.suite import Samples, samples, unit


class Gpu:
    """Device time, against cuDNN."""

    # Raise it when the method changes: asv then sets the older results aside.
    version = "1"
    params = sets.FORWARD_GPU.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        measure.prepare(CASES[case], variant, "cuda")

    @unit("seconds")
    def track_seconds(self, case: str, variant: str) -> Samples:
        return samples(measure.timing(CASES[case], variant, "cuda").seconds)

    @unit("time / cuDNN's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(measure.timing(CASES[case], variant, "cuda").ratios())

    @unit("relative error")
    def track_error(self, case: str, variant: str) -> float:
        return measure.trial(CASES[case], variant, "cuda").error

    @unit("bytes")
    def track_peak_memory(self, case: str, variant: str) -> int | None:
        return measure.trial(CASES[case], variant, "cuda").peak_bytes


class Cpu:
    """Time on one thread, against PyTorch's scaled_dot_product_attention."""

    version = "1"
    params = sets.FORWARD_CPU.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        measure.prepare(CASES[case], variant, "cpu")

    @unit("seconds")
    def track_seconds(self, case: str, variant: str) -> Samples:
        return samples(measure.timing(CASES[case], variant, "cpu").seconds)

    @unit("time / SDPA's")
    def track_ratio(self, case: str, variant: str) -> Samples:
        return samples(measure.timing(CASES[case], variant, "cpu").ratios())

    @unit("relative error")
    def track_error(self, case: str, variant: str) -> float:
        return measure.trial(CASES[case], variant, "cpu").error
