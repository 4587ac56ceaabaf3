"""A model's config and a file from `attnkern.record`, as cases."""

import json

import pytest
import torch

import attnkern
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.passes import make_call
from tests.support.machine import DEVICE
from tracking import SetupError
from tracking.choice import cases_named

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "float16"}


@pytest.fixture
def read(tmp_path):
    def cases(contents, name="config.json", passes=()):
        (tmp_path / name).write_bytes((contents if isinstance(contents, str) else json.dumps(contents)).encode())
        return cases_named([str(tmp_path / name)], passes, lambda: "cuda")

    return cases


def test_a_config_gives_a_prefill_a_decode_and_a_training_step(read, tmp_path):
    expected = {
        "b1-h32-kv8-d128-s8192-fp16-causal": [Pass.FORWARD],
        "b16-h32-kv8-d128-k8192-fp16-causal-decode": [Pass.FORWARD],
        "b2-h32-kv8-d128-s8192-fp16-causal": [Pass.BOTH],
    }
    assert read(LLAMA) == read("\ufeff" + json.dumps(LLAMA, indent=2).replace("\n", "\r\n\r\n")) == expected
    assert cases_named([str(tmp_path)], (), lambda: "cuda") == expected
    assert list(read(LLAMA, passes=[Pass.BACKWARD]).values()) == [[Pass.BACKWARD]] * 2


@pytest.mark.parametrize(
    ("config", "forward"),
    [
        ({"model_type": "gpt2"}, ["b1-h12-kv12-d64-s1024-bf16-causal", "b16-h12-kv12-d64-k1024-bf16-causal-decode"]),
        ({"model_type": "bert"}, ["b1-h12-kv12-d64-s512-bf16"]),
        ({"model_type": "falcon"}, ["b1-h71-kv1-d64-s2048-bf16-causal", "b16-h71-kv1-d64-k2048-bf16-causal-decode"]),
        (
            {"model_type": "deepseek_v3"},
            ["b1-h128-d192-v128-s4096-bf16-causal", "b16-h128-kv1-d576-v512-mla-page64-k4096-bf16-causal-decode"],
        ),
        (
            {"model_type": "gpt_oss", "layer_types": ["sliding_attention"], "num_hidden_layers": 1},
            [
                "b1-h64-kv8-d64-s8192-bf16-causal-sinks-window127",
                "b16-h64-kv8-d64-k8192-bf16-causal-sinks-window127-decode",
            ],
        ),
        (
            # Its head dim is not the hidden size over the heads, and the file leaves it to the class.
            {"text_config": {"model_type": "gemma2", "hidden_size": 3840, "num_attention_heads": 16}},
            [
                f"b{batch}-h16-kv4-d256-{length}8192-bf16-causal-softcap50{window}{end}"
                for window in ("", "-window4095")
                for batch, length, end in ((1, "s", ""), (16, "k", "-decode"))
            ],
        ),
    ],
)
def test_the_attention_of_a_model_is_read_with_its_defaults(read, config, forward):
    pytest.importorskip("transformers")
    assert [case for case, passes in read(config).items() if passes == [Pass.FORWARD]] == forward


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", "{", "line 1 column 2"),
        ("config.json", [], "not a JSON object"),
        ("config.json", {"hidden_size": 64}, "lacks num_attention_heads"),
        ("config.json", LLAMA | {"head_dim": "128"}, "head_dim is '128'"),
        ("config.json", LLAMA | {"num_key_value_heads": 5}, "not a multiple"),
        ("config.json", LLAMA | {"is_encoder_decoder": True}, "encoder-decoder"),
        ("calls.txt", "# nothing\n", "lists no shape"),
        ("calls.txt", "h2-s8\n3 forwards h2-s8", "line 2 is '3 forwards h2-s8'"),
        ("calls.txt", "\nh2-s8-x", "line 2: cannot read the shape"),
        ("calls.txt", "training h2-k8-decode", "line 1: .* has only a forward pass"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, name, contents, message):
    with pytest.raises(SetupError, match=f"{name}: .*{message}"):
        read(contents, name)


def test_a_missing_file_is_not_taken_for_a_case():
    with pytest.raises(SetupError, match=r"cannot read /.*/absent\.json: No such file"):
        cases_named(["absent.json"], (), lambda: "cuda")


def test_a_list_that_was_edited_by_hand_reads_like_a_clean_one(read):
    found = read("\ufeff 3\ttraining  h2-s8 # mine\r\n\r\nh2-s8\r\nheadline-128", "calls.txt")
    assert found == {"h2-s8": [Pass.BOTH, Pass.FORWARD], "headline-128": [Pass.FORWARD]}


@pytest.mark.parametrize(
    ("shape", "pass_"),
    [
        ("b2-h4-kv2-s8-k12-d16-v8-causal-window3-softcap2.5-sinks-alibi-fp16", Pass.FORWARD),
        ("b2-h2-s8-d16-dropout0.125-deterministic-fp32", Pass.BOTH),
        ("h2-d16-2x3on5-4on4-causal", Pass.BOTH),
        ("h2-s8-d16-e4m3-out=fp32", Pass.FORWARD),
        ("b3-h4-kv2-k20-d16-decode-cache=e4m3", Pass.FORWARD),
        ("b2-h2-s3-k20-d16-causal-cache-write", Pass.FORWARD),
        ("h4-kv1-d16-1on9-5on30-causal-page4-packed-write", Pass.FORWARD),
        ("h4-kv1-d24-v16-1on9-1on30-mla-page8", Pass.FORWARD),
    ],
)
def test_a_recorded_call_reads_back_as_the_same_case(tmp_path, shape, pass_):
    call, path = make_call("default", make_inputs(case_named(shape), "cpu"), pass_), tmp_path / "calls.txt"
    with attnkern.record(path):
        call()
    ((recorded, passes),) = cases_named([str(path)], (), lambda: "cpu").items()
    assert (case_named(recorded), passes) == (case_named(shape), [pass_])


def test_a_record_counts_repeated_and_compiled_calls_and_names_what_it_leaves_out(tmp_path):
    q, path = torch.randn(1, 8, 2, 16, device=DEVICE), tmp_path / "calls.txt"
    compiled = torch.compile(lambda: attnkern.attention(q, q, q), backend="eager", fullgraph=True)
    for _ in range(4):
        compiled(), attnkern.attention(q, q, q)
    with pytest.raises(KeyError), attnkern.record(path):
        attnkern.attention(q, q, q, mask_mod=lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, window=(None, 2))
        for _ in range(4):
            compiled(), attnkern.attention(q, q, q)
        raise KeyError
    attnkern.attention(q, q, q)
    assert path.read_text().splitlines()[1:] == [
        "8 forward b1-s8-k8-h2-kv2-d16-fp32",
        "1 forward b1-s8-k8-h2-kv2-d16-fp32  # without mask_mod, a window to the right",
    ]
