"""Random compositions of masks and score functions agree with float64, on random shapes."""

import random

import torch

from tests.support.draws import LONGEST
from tests.support.formats import SPLITTING
from tests.support.machine import ON_GPU
from tests.support.mods import Modded, check_modded
from tests.support.random_mods import Composed
from tests.support.serving import Cached
from tests.support.training import MAIN_KERNELS, Packed, Step, each_of


def _drawn(program, shape, kind=Step, longest=LONGEST, **fixed):
    """Only the seed of the program and the kind of case decide what is compiled."""
    draws = random.Random(f"{program} {shape}")
    kv_heads, group = draws.choice([(2, 1), (1, 3)] + [(2, 4)] * ON_GPU)
    sequences = draws.randint(1, 3 if ON_GPU else 2)
    seq_q, seq_k = (tuple(draws.randint(2, longest) for _ in range(sequences)) for _ in range(2))
    sizes = {
        Step: {"seq_q": seq_q[0], "seq_k": seq_k[0], "batch": sequences},
        Packed: {"seq_q": seq_q, "seq_k": seq_k},
        Cached: {"seq_q": 2, "seq_k": seq_k},
    }[kind]
    shared = {"heads": kv_heads * group, "kv_heads": kv_heads, "causal": draws.random() < 0.3, "seed": shape}
    return Modded(kind(**sizes, **shared, **fixed), Composed(program))


def _cases(programs, shapes=1, **keywords):
    return [_drawn(program, shape, **keywords) for program in programs for shape in range(shapes)]


ON_KERNELS = _cases(range(4), shapes=4) if ON_GPU else _cases(range(3), longest=70)


@each_of(
    (ON_KERNELS, MAIN_KERNELS),
    (_cases([5], shapes=4, kind=Packed) if ON_GPU else _cases([5], kind=Packed, longest=40), MAIN_KERNELS),
    (_cases([6, 7], shapes=4 if ON_GPU else 1, kind=Cached), SPLITTING),
    (_cases(range(24), longest=60) + _cases(range(24, 30), longest=60, dtype=torch.float64), ["torch"]),
    (_cases(range(30, 36), kind=Packed, longest=40), ["torch"]),
    (_cases(range(2), longest=60), ["flex_eager"]),
)
def test_composed_mods_match_float64(variant, case):
    check_modded(variant, case)
