"""Finding hot loops in SASS, and comparing them."""

import random

import pytest

pytest.importorskip("networkx")

from tracking.results.fingerprint import Kernel, Launch
from tracking.runner.inspection import Code
from tracking.why import loops, sass

MMA = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR16], R24"


def listing(*statements):
    """As nvdisasm prints them. A number sets the source line, and a name with a colon is a label."""
    lines = []
    for index, statement in enumerate(statements):
        if isinstance(statement, int):
            lines.append(f'\t//## File "/a b/kernel.py", line {statement}')
        elif statement.endswith(":"):
            lines.append(f".L_{statement}")
        else:
            # This upper word is that of a real instruction, whose stall count is 2.
            lines += [f"  /*{16 * index:04x}*/  {statement} ;  /* 0x00000a00ff017b82 */", "  /* 0x000fe40000000800 */"]
    return "\n".join(lines)


def branch(label, predicate="@P0"):
    return f"{predicate} BRA `(.L_{label})"


def names(instructions):
    return [each.name for each in instructions]


def test_each_role_has_its_loop_and_waits_and_masks_are_set_apart():
    consumer, producer = sass.hot_loops(
        listing(
            *("roles:", "USETMAXREG.DEALLOC.CTAPOOL 0x78", 'BRX R6 -0x2a0 (*"BRANCH_TARGETS .L_tile,.L_load,.L_end"*)'),
            *("tile:", "LDS R1, [R2]", "block:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0", branch("spin")),
            *("ready:", MMA, "BRA P2, `(.L_unmasked)", "FSEL R1, R2, R3, P0", "unmasked:", "MUFU.EX2 R1, R1"),
            *(branch("block"), "STG.E [R2], R1", branch("tile"), branch("roles", "")),
            *("load:", "UTMALDG.4D [UR8], [UR4]", branch("load"), branch("roles", ""), "end:", "EXIT"),
            *("spin:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0", branch("spin"), branch("ready", ""), "NOP"),
        )
    )
    assert (consumer.kind, names(consumer.always)) == ("MMA", ["SYNCS", "BRA", "HGMMA", "BRA", "MUFU", "BRA"])
    assert names(consumer.sometimes) == ["FSEL", "SYNCS", "BRA", "BRA"]
    assert names(consumer.around) == ["LDS", "STG", "BRA"]
    assert (producer.kind, names(producer.always), producer.around) == ("copy", ["UTMALDG", "BRA"], [])
    assert {each.stall for each in consumer.always} == {2}


@pytest.mark.parametrize("seed", range(20))
def test_what_always_runs_is_every_mma_and_the_shorter_arm_of_each_other_branch(seed):
    draw, body, expected = random.Random(seed), [MMA], 2
    for at in range(draw.randint(1, 8)):
        arms = [["FADD R1, R1, R1"] * draw.randint(1, 9) for _ in range(2)]
        arms[0] += [MMA] * (has_mma := draw.random() < 0.3)
        body += [branch(f"else{at}"), *arms[0], branch(f"end{at}", ""), f"else{at}:", *arms[1], f"end{at}:"]
        expected += 1 + (len(arms[0]) + 1 if has_mma else min(len(arms[0]) + 1, len(arms[1])))
    (loop,) = sass.hot_loops(listing("S2R R0, SR_TID.X", "loop:", *body, branch("loop"), "EXIT"))
    assert len(loop.always) == expected and names(loop.always).count("HGMMA") == body.count(MMA)
    assert len(loop.always) + len(loop.sometimes) == 1 + sum(not line.endswith(":") for line in body)


def code(*body, sources):
    text = listing("loop:", *body, branch("loop"), "EXIT")
    places = {("/a b/kernel.py", line): ("consume", source) for line, source in sources.items()}
    return Code(Launch(Kernel("kernel", "", {}), (1,), {}), {"sass": text}, places)


def test_a_change_is_put_on_its_line_and_moved_or_reworded_lines_are_not_blamed():
    wait, maxima = "WARPGROUP.DEPBAR.LE gsb0, 0x0", ["FMNMX R1, R1, R2, !PT"] * 20
    before = code(1, MMA, MMA, 2, *maxima, 3, wait, "MOV R1, R2", sources={1: "mma()", 2: "top = max(s)", 3: "wait()"})
    after = code(
        *(11, MMA, "IMAD.MOV.U32 R1, RZ, RZ, R2", "STL [R1], R2", 13, MMA, wait, 12, *maxima, "MOV R1, R2"),
        sources={11: "mma()", 12: "row_max = max(s)", 13: "wait()"},
    )
    lines = [" ".join(line.split()) for line in "\n".join(loops.compared(before, after, full=False)).splitlines()]
    assert "MMA loop in consume 25 -> 27 50 -> 54 0 0 0 -> 1" in lines
    assert "base MMA*2 [20: FMNMX] wait_mma(0)" in lines and "head MMA*2 wait_mma(0) [22: FMNMX]" in lines
    assert "always kernel.py:11 mma() +1 MOV, +1 STL" in lines
    assert not [line for line in lines if line.startswith("always") and ("FMNMX" in line or "HGMMA" in line)]
