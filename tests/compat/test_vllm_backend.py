"""The backend inside vLLM's own layers and engine, against float64. `nox -s vllm` installs what this needs."""

import enum
import inspect
import itertools
import math
import os
import pickle
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.support.machine import DEVICE, HALF, ON_GPU

if find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
# vLLM would report its use, and look for this host's address by way of a public one.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
if not ON_GPU:
    # With no device visible vLLM keeps its own Triton kernels, which then run in the interpreter.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")

import transformers
import vllm
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention.cross_attention import create_cross_attention_backend
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec

import attnkern
from attnkern.compat.vllm import register
from attnkern.compat.vllm.backend import Backend
from attnkern.compat.vllm_flash_attn import flash_attn_varlen_func
from benchmarks.harness.oracles import cache_oracle, oracle
from tests.compat.test_vllm_flash_attn import MIXED
from tests.support.child import Child
from tests.support.formats import E4M3, E5M2, bits
from tests.support.training import Packed

STEP = replace(MIXED, append=True, descales=False, scale=0.2)
_CACHE_DTYPES = {None: "auto", E4M3: "fp8", E5M2: "fp8_e5m2"}


def _python(script, **keywords):
    return subprocess.check_output([sys.executable, "-c", script], **keywords).decode().splitlines()[-1]


def test_the_entry_point_adds_a_name_and_nothing_else():
    script = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
paths = lambda: {each.name: each.get_path() for each in Names if each.value or each.is_overridden()}
before = paths()
load_general_plugins()
print(dict(paths().items() - before.items()), "attnkern.compat.vllm.backend" in sys.modules)
"""
    assert _python(script) == "{'ATTNKERN': 'attnkern.compat.vllm.backend.Backend'} False"


def test_the_command_line_takes_the_name():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args([]).attention_backend is None
    name = parser.parse_args(["--attention-backend", "ATTNKERN"]).attention_backend
    assert vllm.config.AttentionConfig(backend=name).backend.get_class() is Backend


def test_a_spawned_engine_knows_the_name_before_it_loads_plugins():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    assert _python(script, input=pickle.dumps(register())) == "ATTNKERN"


def test_a_release_that_takes_no_new_names_is_left_alone():
    with mock.patch("vllm.v1.attention.backends.registry.AttentionBackendEnum", enum.Enum("Names", "FLASH_ATTN")):
        assert register() is None


def test_order_and_defaults_of_the_stand_in_are_the_originals():
    # Its package does not import without a driver.
    path = os.path.join(os.path.dirname(vllm.__file__), "vllm_flash_attn", "flash_attn_interface.py")
    original = runpy.run_path(path)["flash_attn_varlen_func"]
    ours, theirs = (inspect.signature(each).parameters.values() for each in (flash_attn_varlen_func, original))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        ({"has_sink": True, "has_sliding_window": True, "use_non_causal": True}, None),
        ({"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True, "attn_type": "encoder_decoder"}, None),
        ({"head_size": 512}, "head_size"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8", "capability": (8, 0)}, "sm_89"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_batch_invariant": True}, None),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
    ],
    ids=str,
)
def test_vllm_refuses_what_the_backend_lacks(wanted, reason):
    wanted = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16} | wanted
    capability = DeviceCapability(*wanted.pop("capability", (9, 0)))
    config = AttentionSelectorConfig(**wanted)._asdict()
    reasons = Backend.validate_configuration(device_capability=capability, **config)
    assert [reason in each for each in reasons] == ([True] if reason else [])


@pytest.fixture
def config():
    register()
    config = VllmConfig()
    with set_current_vllm_config(config), set_default_torch_dtype(HALF), torch.inference_mode():
        yield config


def _batch(offsets, lengths, tokens, table=None, slots=None, **others):
    sizes = (len(lengths), tokens, int(offsets.diff().max()), int(lengths.max()))
    return CommonAttentionMetadata(offsets, offsets.cpu(), lengths, *sizes, table, slots, **others)


def _builder(backend, config):
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=HALF)
    return backend.get_builder_cls()(spec, ["layer"], config, torch.device(DEVICE))


def _run(layer, config, metadata, q, k, v):
    slots = {} if metadata is None else {"layer": metadata.slot_mapping}
    with set_forward_context(metadata, config, slot_mapping=slots):
        return layer(q.flatten(1), k.flatten(1), v.flatten(1)).view(*q.shape[:2], -1)


@pytest.mark.parametrize(
    "case",
    [
        STEP,
        replace(STEP, window=(30, 0), softcap=4.0, sinks=True, alibi="heads"),
        replace(STEP, causal=False, window=(30, 30), dim_v=32),
        replace(STEP, kv_dtype=E4M3, new_dtype=HALF),
        replace(STEP, kv_dtype=E5M2, new_dtype=HALF),
    ],
    ids=str,
)
def test_a_decoder_layer_writes_its_cache_and_matches_float64(config, case):
    call = case.call()
    with torch.device(DEVICE):
        layer = Attention(
            *(case.heads, case.dim, case.scale, case.kv_heads),
            alibi_slopes=call["alibi_slopes"].tolist() if case.alibi else None,
            cache_config=CacheConfig(cache_dtype=_CACHE_DTYPES[case.kv_dtype]),
            logits_soft_cap=case.softcap,
            per_layer_sliding_window=case.window and case.window[0] + 1,
            prefix="layer",
            attn_backend=Backend,
            head_size_v=case.dim_v,
            sinks=call.get("sinks"),
        )
        if case.kv_dtype:
            # One for each head, and one for all.
            layer._k_scale, layer._v_scale = torch.tensor([0.3, 0.7]).float(), torch.tensor(0.4).float()
            shape = (len(case.seq_k), case.kv_heads)
            call |= {"k_descale": layer._k_scale.expand(shape), "v_descale": layer._v_scale.expand(shape)}
    dtype = call["k_cache"].dtype
    pool = torch.cat([bits(call["k_cache"]), bits(call["v_cache"])], 3)
    layer.kv_cache = pool.transpose(1, 2) if case.kv_dtype else pool.view(dtype).transpose(1, 2)
    call["k_cache"], call["v_cache"] = pool.view(dtype).tensor_split([case.dim], 3)

    offsets, table = call["cu_seqlens_q"], call["page_table"]
    requests = cache_oracle.locate(call["q"], pool, call["cache_seqlens"], table, call["k_new"], offsets)
    pages, places = torch.cat([request.new for request in requests], 1)
    # Some of the padding has the slot -1, and the rest has none.
    slots = torch.cat([pages * case.page_size + places, torch.tensor([-1, -1])]).to(DEVICE)
    lengths = call["cache_seqlens"] + offsets.diff()
    # As for a second group of layers, whose pages are not those of the first.
    builder = _builder(Backend, config)
    first = builder.build(0, _batch(offsets, lengths, len(call["q"]), table * 0, slots * 0, causal=case.causal))
    out = _run(layer, config, builder.update_block_table(first, table, slots), call["q"], call["k_new"], call["v_new"])
    cache_oracle.check(out, None, **call)
    assert not first.block_table.any()


@pytest.mark.parametrize("window", [None, 10])
def test_an_encoder_layer_matches_float64(config, window):
    q, k, v, *_, options, _ = Packed((30, 0, 50)).call()
    offsets = options["cu_seqlens_q"]
    layer = EncoderOnlyAttention(2, 64, 0.2, attn_backend=Backend, prefix="layer", per_layer_sliding_window=window)
    metadata = _builder(layer.attn_backend, config).build(0, _batch(offsets, offsets.diff(), len(q)))
    out = _run(layer.to(DEVICE), config, metadata, q, k, v)
    for ends in itertools.pairwise(offsets.tolist()):
        own_out, *inputs = (tensor[None, slice(*ends)] for tensor in (out, q, k, v))
        oracle.check(own_out, None, *inputs, scale=0.2, window=window and (window - 1, window - 1))


def test_cross_attention_caches_the_encoders_keys_and_matches_float64(config):
    q, k, v, *_, options, _ = Packed((3, 1), (20, 7)).call()
    of_q, of_k = options["cu_seqlens_q"], options["cu_seqlens_k"]
    backend = create_cross_attention_backend(Backend)
    layer = Attention(2, 64, 0.2, attn_backend=backend, attn_type="encoder_decoder", prefix="layer").to(DEVICE)
    layer.kv_cache = q.new_full((4, 2, 16, 128), math.nan)
    lengths = {"encoder_seq_lens": of_k.diff(), "encoder_seq_lens_cpu": of_k.diff().cpu().numpy()}
    table = of_q.new_tensor([[3, 1], [2, 0]])
    batch = _batch(of_q, of_q.diff(), len(q), table, seq_lens_cpu_upper_bound=of_q.diff().cpu(), **lengths)
    out = _run(layer, config, _builder(backend, config).build(0, batch), q, k, v)
    for rows, keys in ((slice(0, 3), slice(0, 20)), (slice(3, 4), slice(20, 27))):
        oracle.check(out[None, rows], None, q[None, rows], k[None, keys], v[None, keys], scale=0.2)


def test_a_run_that_measures_memory_gives_zeros(config):
    q = torch.full((5, 2, 64), math.nan, device=DEVICE)
    assert (_run(Attention(2, 64, 0.2, attn_backend=Backend, prefix="layer"), config, None, q, q, q) == 0).all()


@pytest.mark.parametrize("given", [{"causal": torch.ones(1)}, {"mm_req_doc_ranges": {0: [(1, 3)]}}], ids=str)
def test_a_batch_with_a_mask_that_we_lack_is_refused(config, given):
    with pytest.raises(attnkern.Unsupported, match=next(iter(given))):
        _builder(Backend, config).build(0, _batch(torch.tensor([0, 4]), torch.tensor([4]), 4, **given))


def _generate(folder, rounds):
    """Each request's tokens, their log probabilities, and how much of its prompt was found in the cache."""
    if not ON_GPU:
        # The CPU platform always picks its own backend, and the wheel lacks the op that binds its memory.
        type(current_platform).get_attn_backend_cls = lambda self, selected, **_: selected.get_path()
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
    engine = vllm.LLM(
        folder,
        attention_backend="ATTNKERN",
        dtype="float16",
        skip_tokenizer_init=True,
        enforce_eager=not ON_GPU,
        max_model_len=256,
        max_num_batched_tokens=64,
        max_num_seqs=4,
        block_size=16,
        kv_cache_memory_bytes=1 << 22,
        compilation_config={"custom_ops": ["none"]},
    )
    greedy = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, detokenize=False)
    results = []
    with mock.patch("attnkern.compat.vllm.backend.flash_attn_varlen_func", wraps=flash_attn_varlen_func) as ours:
        for prompts in rounds:
            for request in engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy):
                tokens, steps = list(request.outputs[0].token_ids), request.outputs[0].logprobs
                chances = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
                results.append((tokens, chances, request.num_cached_tokens))
    assert ours.called
    return results


def test_the_engine_generates_what_float64_does(tmp_path):
    """Prefills in chunks beside decodes, and then a prompt that goes on from the pages of an earlier one."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    # The first layer sees every key, and the second slides.
    config = transformers.Qwen2Config(**sizes, use_sliding_window=True, sliding_window=24, max_window_layers=1)
    transformers.Qwen2ForCausalLM(config).half().save_pretrained(tmp_path)
    model = transformers.Qwen2ForCausalLM.from_pretrained(tmp_path, dtype=torch.float64, attn_implementation="eager")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (5, 100, 37)]
    rounds = [prompts, [prompts[1] + prompts[2]]]

    with Child(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CACHE_ROOT=str(tmp_path / "cache")) as child:
        results = child.call(_generate, str(tmp_path), rounds)

    assert [cached for *_, cached in results] == [0, 0, 0, 96]
    for prompt, (tokens, chances, _) in zip(itertools.chain(*rounds), results, strict=True):
        exact = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert tokens == exact.argmax(1).tolist()
        # Every layer rounds to float16.
        torch.testing.assert_close(exact.new_tensor(chances), exact.amax(1), rtol=0, atol=0.01)
