"""What each kernel uses once compiled. These figures need no GPU and have no noise."""

from benchmarks.harness import sets
from benchmarks.harness.cases import CASES, Pass
from benchmarks.harness.resources import resources
from benchmarks.harness.suite import unit


class Sm90:
    version = "1"
    params = sets.COMPILED_SM90.axes
    param_names = ("case", "variant")
    timeout = 180
    _pass = Pass.FORWARD

    def prepare(self, case: str, variant: str) -> None:
        resources(CASES[case], variant, self._pass)

    @unit("registers")
    def track_registers(self, case: str, variant: str) -> int:
        return resources(CASES[case], variant, self._pass).usage.registers

    @unit("bytes")
    def track_spills(self, case: str, variant: str) -> int:
        return resources(CASES[case], variant, self._pass).usage.spill_bytes

    @unit("bytes")
    def track_shared_memory(self, case: str, variant: str) -> int:
        return resources(CASES[case], variant, self._pass).usage.shared_bytes

    @unit("instructions")
    def track_instructions(self, case: str, variant: str) -> int:
        return resources(CASES[case], variant, self._pass).instructions


class BackwardSm90(Sm90):
    version = "1"
    params = sets.COMPILED_BACKWARD_SM90.axes
    _pass = Pass.BACKWARD


class DecodeSm90(Sm90):
    version = "1"
    params = sets.COMPILED_DECODE_SM90.axes


class PrefillSm90(Sm90):
    """The forward kernels on a cache, and on other dtypes."""

    version = "1"
    params = sets.COMPILED_PREFILL_SM90.axes
