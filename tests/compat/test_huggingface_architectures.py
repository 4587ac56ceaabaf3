"""What a model is told when it is built, and a sample of `nox -s architectures`."""

import copy
import pickle
import warnings

import pytest
import torch

import attnkern
from tests.compat.huggingface_models import build, tokens, transformers, watch_calls
from tests.support.machine import DEVICE

# isort: split
# These need transformers, which the import above has found.
from tests.compat.architectures.compare import compare

TEXT = ["plain", "right padding", "left padding", "packed by positions", "packed by offsets", "default cache"]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    # TF32 in a vision tower's convolution would be coarser than the tolerance.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    return watch_calls(monkeypatch)


@pytest.mark.parametrize(
    ("name", "kind", "cases"),
    [
        pytest.param("qwen3_vl", "image", TEXT, id="qwen3_vl: the text's offsets reach the vision tower"),
        pytest.param("idefics3", "image", TEXT, id="idefics3: they reach one that has a mask"),
        pytest.param("gemma3", "image", TEXT, id="gemma3: an image's tokens see each other"),
        pytest.param("bridgetower", "image", TEXT[:3], id="bridgetower: a layer is marked causal and is not"),
        pytest.param("deepseek_v4", "text", TEXT, id="deepseek_v4: the mask is extended if it is a tensor"),
        pytest.param("deepseek_v32", "text", TEXT, id="deepseek_v32: selected keys"),
        pytest.param("informer", "text", ["plain"], id="informer: no mask where eager has none"),
        pytest.param("blt", "text", TEXT, id="blt: padded places are read"),
        pytest.param("whisper", "audio", ["plain", "default cache", "static cache"], id="whisper"),
    ],
)
def test_an_architecture_gives_eagers_values(name, kind, cases):
    result = compare(name, DEVICE)
    assert (result["outcome"], result["reason"], result["not reached"]) == ("equal", "", [])
    assert {case: result["cases"][f"{kind}, {case}"] for case in cases} == dict.fromkeys(cases, "equal")
    assert "cannot honour output_attentions" in result["cases"][f"{kind}, weights"]


@pytest.mark.parametrize("name", ["gpt_neo", "git", "sam_vision_model", "falcon", "gptj"])
def test_a_model_with_its_own_table_of_attentions_is_refused(name):
    result = compare(name, DEVICE)
    # Later releases of transformers moved these two to `AttentionInterface`.
    if not (name in ("falcon", "gptj") and result["outcome"] == "equal"):
        assert result["outcome"] == "refused" and "from its own table" in result["reason"]


@pytest.mark.parametrize("name", ["bloom", "mpt", "deberta-v2", "mpnet"])
def test_a_model_that_never_calls_us_gets_one_warning(name):
    result = compare(name, DEVICE)
    assert (result["outcome"], result["cases"]["text, left padding"]) == ("warned", "equal")


def test_the_comparison_finds_a_wrong_mask(monkeypatch):
    def never_causal(*tensors, **options):
        return attnkern.attention(*tensors, **options | {"causal": False}, variant="torch")

    monkeypatch.setattr("attnkern.compat.huggingface.layer.attention", never_causal)
    assert compare("llama", DEVICE)["outcome"] == "wrong"


def test_switching_a_model_that_has_no_attention_warns_once():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1], hidden_sizes=[8]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.set_attn_implementation("attnkern")
    assert ["never calls attnkern" in str(warning.message) for warning in caught] == [True]


def test_weights_that_the_config_asks_for_are_refused_at_construction():
    config = copy.deepcopy(build("llama", "eager").config)
    config.output_attentions = True
    with pytest.raises(attnkern.Unsupported, match="output_attentions in the config"):
        transformers.AutoModel.from_config(config, attn_implementation="attnkern")


def test_a_copied_model_that_is_switched_back_gives_weights():
    model = pickle.loads(pickle.dumps(build("llama")))
    model.set_attn_implementation("eager")
    assert len(model(tokens(), output_attentions=True).attentions) == 2


def offsets():
    return dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 9, 20], device=DEVICE))


def test_offsets_are_refused_for_an_encoder_with_a_decoder():
    with pytest.raises(attnkern.Unsupported, match="both the encoder's and the decoder's tokens"):
        build("t5")(tokens(1), decoder_input_ids=tokens(1, 13), **offsets())


def test_offsets_leave_cross_attention_alone_though_it_has_as_many_keys(calls):
    memory = torch.randn(1, 20, 128, device=DEVICE)
    kept = {"encoder_attention_mask": torch.ones(1, 20, device=DEVICE)}
    build("bert_decoder")(tokens(1), encoder_hidden_states=memory, **kept, **offsets())
    # A packed call has no batch axis.
    assert [q.ndim for (q, *_), _ in calls] == [3, 4, 3, 4]


def eager_attention_forward(module, query, key, value, attention_mask, temperature=None, **kwargs):
    raise NotImplementedError


ATTENTIONS = transformers.AttentionInterface()


class Prefixed(transformers.PreTrainedModel):
    """A user's own model. It puts a token before its input, and its eager attention has a further option."""

    def __init__(self, config):
        super().__init__(config)
        self.layer = Layer(config)
        self.post_init()

    def forward(self, input_ids, **keywords):
        return self.layer(torch.ones(1, 1, input_ids.shape[1] + 1, 64, device=DEVICE), **keywords)


class Layer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x, **keywords):
        attend = ATTENTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        return attend(self, x, x, x, x.new_zeros(x.shape[2], x.shape[2]), **keywords)[0]


def test_a_users_model_is_refused_only_what_would_be_wrong():
    model = Prefixed(transformers.PreTrainedConfig(attn_implementation="attnkern"))
    torch.testing.assert_close(model(tokens(1), unread=2.0), torch.ones(1, 21, 1, 64, device=DEVICE))
    with pytest.raises(attnkern.Unsupported, match="temperature: the model's own attention function reads it"):
        model(tokens(1), temperature=2.0)
    with pytest.raises(attnkern.Unsupported, match="adds to the tokens that the offsets count"):
        model(tokens(1), **offsets())
