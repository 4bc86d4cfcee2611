"""Every backend against the model's own forward pass."""

import os
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from geep_nb.backends import device as device_module
from geep_nb.backends import matmul
from geep_nb.backends.cpu import CpuEncoder
from geep_nb.backends.cpu_attention import AttentionLayout, compute_attention
from geep_nb.backends.cuda_graphs import EAGER_CALL_COUNT, GraphCache
from geep_nb.backends.device import get_device, tune_process
from geep_nb.backends.gpu import GpuEncoder, create_bin_layout
from geep_nb.backends.packing import Example, iter_micro_batches, pack_examples
from geep_nb.backends.padded import PaddedEncoder
from geep_nb.backends.reference import ReferenceEncoder
from geep_nb.backends.registry import create_encoder, select_backend
from geep_nb.errors import InputError
from geep_nb.models.masked_lm import MaskedLanguageModel

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
BERT_FAMILY = ["bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert", "albert"]
EXTRA_OPTIONS = {
    "albert": {"embedding_size": 16},
    "convbert": {"embedding_size": 32},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "eurobert": {"num_key_value_heads": 4, "mask_token_id": 4},
    "llama": {"num_key_value_heads": 2},
    "longformer": {"attention_window": 32},  # wider than the verification probe, narrower than the test examples
    "luke": {"entity_vocab_size": 10, "entity_emb_size": 8},
    "modernbert": {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "rembert": {"input_embedding_size": 16, "output_embedding_size": 24},
}


def create_model(model_type, model_class=AutoModel, **options):
    options = {
        "vocab_size": 101,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "max_position_embeddings": 256,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
        **EXTRA_OPTIONS.get(model_type, {}),
        **options,
    }
    torch.manual_seed(0)
    model = model_class.from_config(AutoConfig.for_model(model_type, **options)).eval().requires_grad_(False)
    for parameter in model.parameters():  # at the default scale, no token would affect its neighbours
        parameter += parameter.shape[-1] ** -0.5 * torch.randn_like(parameter) / 2
    return model


def create_examples(seed=0, lengths=(7, 45, 7, 19, 1, 140)):
    rng = random.Random(seed)
    examples = []
    for length in lengths:
        positions = rng.choices(range(length), k=3)
        examples.append(Example(rng.choices(range(5, 101), k=length), positions, rng.choices(range(101), k=3)))
    return examples


def encode_separately(body, batch, embeddings):
    sequences = embeddings.split(batch.lengths)
    return torch.cat([body(inputs_embeds=sequence[None])[0][0] for sequence in sequences])[batch.output_positions]


def compute_outputs_and_gradients(encode, body, examples):
    batch = pack_examples(examples, body.device)
    embeddings = body.get_input_embeddings()(batch.ids).detach().requires_grad_()
    outputs = encode(batch, embeddings)
    sources = [embeddings, *(parameter for parameter in body.parameters() if parameter.requires_grad)]
    gradients = torch.autograd.grad(outputs.sin().sum(), sources, materialize_grads=True)
    return outputs.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_matches_own_forward_pass(encoder, tolerance):
    body = encoder.body
    actual = compute_outputs_and_gradients(encoder, body, create_examples())
    expected = compute_outputs_and_gradients(lambda *args: encode_separately(body, *args), body, create_examples())
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert actual_values.dtype == torch.float32
        assert (actual_values - expected_values).norm() < tolerance * expected_values.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("backend", [CpuEncoder, GpuEncoder, PaddedEncoder, ReferenceEncoder])
def test_backend_matches_own_forward_pass(backend, dtype, tolerance, trainable, device):
    if backend is CpuEncoder and device != "cpu":
        pytest.skip("CPU only")
    body = create_model("roberta").to(device).requires_grad_(trainable)
    assert_matches_own_forward_pass(backend(body, dtype), tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", BERT_FAMILY)
def test_bert_family_uses_packed_backends(model_type, device):
    body = create_model(model_type).to(device)
    assert select_backend(body) is (CpuEncoder if device == "cpu" else GpuEncoder)
    assert_matches_own_forward_pass(create_encoder(body, torch.float32), 1e-4)
    assert_matches_own_forward_pass(GpuEncoder(body, torch.float32), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mpnet", "modernbert"])
def test_other_bodies_use_padded_backend(model_type, device):
    encoder = create_encoder(create_model(model_type).to(device), torch.float32)
    assert isinstance(encoder, PaddedEncoder)
    assert_matches_own_forward_pass(encoder, 1e-4)
    assert_matches_own_forward_pass(PaddedEncoder(encoder.body, torch.bfloat16), 0.05)


def test_causal_bert_is_not_packed():
    assert select_backend(create_model("bert", is_decoder=True)) is PaddedEncoder


@pytest.mark.parametrize("backend", [CpuEncoder, GpuEncoder, PaddedEncoder, ReferenceEncoder])
def test_backend_reads_token_types(backend):
    body = create_model("bert")
    batch = pack_examples([Example([5, 6, 7, 8], [0, 3], [], [0, 0, 1, 1])])
    expected = body(batch.ids[None], token_type_ids=batch.token_type_ids[None])[0][0, [0, 3]]
    assert_close(backend(body, torch.float32)(batch, body.get_input_embeddings()(batch.ids)), expected)


@pytest.mark.parametrize("backend", [CpuEncoder, GpuEncoder, PaddedEncoder, ReferenceEncoder])
def test_dropout_follows_training_mode(backend):
    body = create_model("bert")
    encoder = backend(body, torch.float32)
    batch = pack_examples(create_examples())
    embeddings = body.get_input_embeddings()(batch.ids)
    expected = encoder(batch, embeddings)
    body.train()
    assert not torch.allclose(encoder(batch, embeddings), expected, atol=0.1)
    body.eval()
    assert torch.equal(encoder(batch, embeddings), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "model_type", ["longformer", "luke", "rembert", "deberta-v2", "fnet", "convbert", "eurobert", "roformer", "bert"]
)
def test_log_probs_equal_own_logits(model_type, device):
    model = create_model(model_type, AutoModelForMaskedLM).to(device)
    examples = create_examples(lengths=(7, 45, 7, 19))
    batch = pack_examples(examples, device)
    logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in batch.ids.split(batch.lengths)])
    expected = logits[batch.output_positions].log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
    assert_close(MaskedLanguageModel(model, precision="float32")(batch), expected, atol=1e-3, rtol=1e-4)


def test_head_without_linear_output_layer_is_rejected_by_name():
    with pytest.raises(InputError, match="deberta-v2"):
        MaskedLanguageModel(create_model("deberta-v2", AutoModelForMaskedLM, legacy=False))


def test_repeated_ids_count_once():
    model = create_model("bert", AutoModelForMaskedLM)
    features = torch.randn(2, 32)
    ids = torch.tensor([[7, 7, 0], [9, 8, 9]])
    expected = model.get_output_embeddings()(features).log_softmax(1).gather(1, ids)
    assert_close(MaskedLanguageModel(model, precision="float32").compute_log_probs(features, ids), expected)


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_int8_changes_only_gradients(model_type):
    if not matmul.is_matmul_supported(matmul.create_int8_matmul, torch.float32):
        pytest.skip("needs oneDNN on x86")
    body = create_model(model_type, hidden_size=128, intermediate_size=256)
    exact, approximate = (
        compute_outputs_and_gradients(create_encoder(body, torch.float32, allowed), body, create_examples())
        for allowed in (False, True)
    )
    assert torch.equal(approximate[0], exact[0])
    assert 1e-4 < (approximate[1] - exact[1]).norm() / exact[1].norm() < 0.05


@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.float32), ("prepacked", torch.bfloat16)])
@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_broken_private_operator_falls_back(monkeypatch, name, dtype, fault):
    def create_broken_matmul(weight, bias=None):
        if fault == "missing":
            raise AttributeError("no such operator")
        return lambda inputs: inputs @ weight.T / 2

    monkeypatch.setattr(matmul, f"create_{name}_matmul", create_broken_matmul)
    weight = torch.randn(128, 128, dtype=dtype)
    assert torch.equal(matmul.create_matmul(weight, approximate=True)(torch.eye(128, dtype=dtype)), weight.T)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(("seed", "head_width"), list(enumerate([4, 8, 26, 64])))
def test_cpu_attention_separates_sequences(seed, head_width, dtype, tolerance):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 100) for _ in range(rng.randint(1, 9))]
    qkv = torch.randn(sum(lengths), 9 * head_width, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    actual = compute_attention(qkv.to(dtype), AttentionLayout(lengths, head_count=3), dropout=0).float()
    sequences = (sequence.view(-1, 3, 3, head_width).permute(1, 2, 0, 3) for sequence in qkv.split(lengths))
    expected = torch.cat([scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1) for parts in sequences])
    gradient, expected_gradient = (torch.autograd.grad(output.square().sum(), qkv)[0] for output in (actual, expected))
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80))
def test_bin_layout_keeps_each_sequence_in_one_bin(lengths):
    slots, example_indices = create_bin_layout(lengths)
    assert len(set(slots)) == (example_indices >= 0).sum() == sum(lengths)
    for index, example_slots in enumerate(np.split(slots, np.cumsum(lengths)[:-1])):
        assert set(example_indices.flat[example_slots]) == {index}
        assert len(set(example_slots // example_indices.shape[1])) == 1


@given(st.lists(st.integers(1, 512), max_size=30))
def test_micro_batches_hold_every_example_once(lengths):
    examples = [Example([index] * length, [length - 1], [index]) for index, length in enumerate(lengths)]
    seen_indices = []
    for indices, batch in iter_micro_batches(examples, CPU):
        assert batch.ids[batch.output_positions].tolist() == batch.targets.tolist() == indices
        seen_indices += indices
    assert sorted(seen_indices) == list(range(len(lengths)))


def test_regression_targets_are_float32():
    assert pack_examples([Example([5], [0], [np.float64(0.5)])]).targets.dtype == torch.float32


def create_graphed_encoder(body, dtype):
    """Return a `GpuEncoder` with a graph cache. On a CPU, a replay calls the recorded function again."""
    encoder = GpuEncoder(body, dtype)
    if body.device == CPU:
        recorder = SimpleNamespace(device=CPU, recording=nullcontext, capture=lambda function: function)
        encoder.run_layers = GraphCache(encoder.run_layers, recorder)
    return encoder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("model_type", "trainable"), [("bert", False), ("bert", True), ("albert", True)])
def test_graph_replay_equals_eager_execution(model_type, trainable, dtype, device):
    body = create_model(model_type).to(device).requires_grad_(trainable)
    body.train(device == "cuda")  # only real graphs can keep the warm-up from consuming random numbers
    graphed = create_graphed_encoder(body, dtype)
    for step in range(2 * EAGER_CALL_COUNT + 4):
        examples = create_examples(step, lengths=[20] * (4, 20)[step % 2])
        results = []
        for encoder in (graphed, GpuEncoder(body, dtype)):
            torch.manual_seed(step)
            results.append(compute_outputs_and_gradients(encoder, body, examples))
        assert_close(*results, atol=0, rtol=0)
        for parameter in body.parameters():
            parameter.detach().mul_(0.99 if trainable else 1)
    assert len(graphed.run_layers.recorded_passes) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_graph_survives_other_passes_before_backward(device):
    body = create_model("bert").to(device)
    encoder = create_graphed_encoder(body, torch.float32)
    batch = pack_examples(create_examples(), device)
    embeddings = body.get_input_embeddings()(batch.ids).requires_grad_()
    (expected,) = torch.autograd.grad(encoder(batch, embeddings).sin().sum(), embeddings)
    for _ in range(EAGER_CALL_COUNT + 1):
        encoder(batch, embeddings)
        encoder(batch, embeddings.detach())
    assert len(encoder.run_layers.recorded_passes) == 2

    loss = encoder(batch, embeddings).sin().sum()
    assert encoder.run_layers.leases
    encoder(batch, 2 * embeddings)
    encoder(batch, 3 * embeddings.detach())
    for retain_graph in (True, False):
        assert_close(torch.autograd.grad(loss, embeddings, retain_graph=retain_graph)[0], expected)
    assert not encoder.run_layers.leases


def test_unavailable_device_is_rejected():
    with pytest.raises(InputError, match=r"device='tpu'.*cpu"):
        get_device("tpu")


@pytest.mark.skipif(not device_module.IS_GLIBC, reason="needs glibc")
def test_tune_process_restores_allocator(monkeypatch):
    calls = []
    monkeypatch.setattr(device_module, "set_malloc_options", calls.append)
    environment = dict(os.environ)
    with pytest.raises(KeyboardInterrupt), tune_process():
        with tune_process():
            MaskedLanguageModel(create_model("bert", AutoModelForMaskedLM))
        assert calls == [device_module.TUNED_MALLOC_OPTIONS]
        raise KeyboardInterrupt
    assert calls[1:] == [device_module.DEFAULT_MALLOC_OPTIONS]
    assert calls[0].keys() <= calls[1].keys()
    assert os.environ == environment

    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    with tune_process():
        assert len(calls) == 2
