import pytest
import torch

import attnkern


@pytest.mark.parametrize("causal", [False, True])
def test_default_variant_matches_float64(causal):
    q, k, v = torch.randn(3, 2, 300, 2, 32, generator=torch.Generator().manual_seed(0))
    exact = (t.double().transpose(1, 2) for t in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=causal).transpose(1, 2)
    torch.testing.assert_close(attnkern.attention(q, k, v, causal=causal), want.float())
