"""Where the backward kernel holds its keys in registers, they outlast each block.

ptxas has been seen to reuse the registers of such an operand within the loop, which gives a wrong result in silence.
"""

import re
from dataclasses import replace

import pytest
import torch

from attnkern.offline import compile_backward
from attnkern.triton.config import tables
from benchmarks.harness.resources import dump
from tests.support.training import EVERY_SWITCH, Packed, Step

HELD = [dims for dims, row in tables.HOPPER_BACKWARD.items() if row.keys_in_registers]


def _sass(case):
    call = case.call("cpu")
    kernels = compile_backward(call.q, call.k, call.v, variant="hopper", **call.options)
    return dump(next(kernel for kernel in kernels if kernel.name == "hopper_backward"), "-sass")


def _written(instruction):
    found = re.match(r"(\S+) (?:U?P\w+, )?R(\d+)", instruction)
    if found is None or found[1].startswith(("BAR", "ISETP", "FSETP", "R2UR", "R2P")):
        return set()
    if shape := re.match(r"HGMMA\.64x(\d+)", found[1]):
        count = int(shape[1]) // 2
    else:
        count = 4 if re.search(r"\.128|^LDSM.*\.4", found[1]) else 2 if re.search(r"\.64|WIDE|^CS2R$", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + count))


def _held_in(register, instructions):
    """The register that had its value before these instructions, if they only copied it, as with Triton 3.9."""
    for instruction in reversed(instructions):
        if register in _written(instruction):
            copied = re.fullmatch(r"(?:IMAD\.MOV\.U32 R\d+, RZ, RZ,|MOV R\d+,) R(\d+)(?:\.reuse)?", instruction)
            if copied is None:
                return None
            register = int(copied[1])
    return register


def held_operands(sass):
    """For each MMA whose operand was loaded before its loop, the instructions of that loop that overwrite it."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(.*?) ?;", sass)}
    jumps = ((re.match(r"BRA.*0x(\w+)", text), at) for at, text in code.items())
    loops = [range(int(target[1], 16), at, 16) for target, at in jumps if target]
    mmas = [at for at, text in code.items() if re.match(r"HGMMA\S+ R\d+, R\d+", text)]
    for at in mmas:
        first = int(re.match(r"\S+ R\d+, R(\d+)", code[at])[1])
        loop = min((loop for loop in loops if at in loop), key=len)
        before = [code[earlier] for earlier in range(loop.start, at, 16)]
        operand = {_held_in(register, before) for register in range(first, first + 4)}
        if None not in operand:
            yield [code[each] for each in loop if _written(code[each]) & operand]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Step(seq_k=3000), marks=pytest.mark.slow),
        pytest.param(Step(seq_k=200), marks=pytest.mark.cross_product),
        pytest.param(Packed((70, 200), **EVERY_SWITCH | {"alibi": None}), marks=pytest.mark.cross_product),
    ],
    ids=str,
)
@pytest.mark.parametrize("dims", HELD, ids=str)
def test_nothing_in_the_loop_overwrites_them(without_interpreter, dims, case):
    sass = without_interpreter(_sass, replace(case, dim=dims[0], dim_v=dims[1], dtype=torch.bfloat16))
    # An MMA takes 16 columns.
    consumers = tables.HOPPER_BACKWARD[dims].keys // 64
    assert list(held_operands(sass)) == [[]] * (consumers * dims[0] // 16)
