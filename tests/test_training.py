"""The trainer, checkpoints, and the paper's methods."""

import json
import multiprocessing
import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from geep_nb.backends import registry
from geep_nb.backends.gpu import GpuEncoder
from geep_nb.data.corpus import build_corpus, open_builtin_source
from geep_nb.errors import InputError
from geep_nb.methods.base import MethodConfig, TrainingInputs
from geep_nb.methods.geep import calibrate_added_tokens, create_random_embeddings
from geep_nb.methods.masked_lm import MaskedBatchSampler, compute_masked_lm_losses
from geep_nb.methods.registry import METHODS, resolve_method_config
from geep_nb.models.loading import load_masked_lm
from geep_nb.models.masked_lm import MaskedLanguageModel
from geep_nb.models.tiny import create_tiny_model
from geep_nb.training import checkpointing
from geep_nb.training.checkpointing import Checkpoint, run_steps
from geep_nb.training.trainer import TrainingConfig, train

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
PROFESSIONS = ["nurse", "pilot", "taxi driver"]
PAPER_METHODS = ["geep", "sppa", "sppa-npe"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(scope="module")
def corpus():
    return build_corpus(open_builtin_source(PROFESSIONS), PROFESSIONS)


def load_tiny_model(family="roberta", device="cpu"):
    base = load_masked_lm(create_tiny_model(family))
    base.model.to(device)
    return base


def sample_batch(corpus, base, batch_size):
    tokenizer, embeddings = create_random_embeddings(base, PROFESSIONS, seed=0)
    sampler = MaskedBatchSampler(corpus, base, tokenizer, embeddings, MethodConfig(1, batch_size))
    return embeddings, sampler.sample_examples(0, random.Random(0))


def compute_expected_loss(model, embeddings, examples):
    """Return the loss of one example at a time through transformers, with the vocabulary extended by hand."""
    new_weight = embeddings.weight[embeddings.embedding_indices]
    base_layer = model.get_input_embeddings()
    table = torch.cat([base_layer.weight, new_weight])
    inputs = [
        F.embedding(torch.tensor([item.ids], device=model.device), table, base_layer.padding_idx) for item in examples
    ]
    hook = model.get_output_embeddings().register_forward_hook(
        lambda _, inputs, logits: torch.cat([logits, F.linear(inputs[0], new_weight, embeddings.bias)], -1)
    )
    with hook:
        logits = [
            model(inputs_embeds=sequence).logits[0, example.output_positions]
            for sequence, example in zip(inputs, examples, strict=True)
        ]
    targets = [target for example in examples for target in example.targets]
    return F.cross_entropy(torch.cat(logits), torch.tensor(targets, device=model.device))


def fit_weights(method, corpus, device="cpu", checkpoint=None, **overrides):
    base = load_tiny_model(device=device)
    config = resolve_method_config(method, len(PROFESSIONS), **{"steps": 6, "batch_size": 12} | overrides)
    result = METHODS[method].fit(TrainingInputs(base, PROFESSIONS, corpus), config, checkpoint)
    tensors = list(base.model.parameters())
    if result.embeddings is not None:
        tensors += [result.embeddings.input_embeddings, result.embeddings.output_bias]
    return torch.cat([tensor.flatten().cpu() for tensor in tensors])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.08)])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "albert", "modernbert"])
def test_loss_and_gradients_match_transformers(family, trainable, precision, tolerance, device, corpus):
    base = load_tiny_model(family, device)
    embeddings, examples = sample_batch(corpus, base, batch_size=16)
    model = MaskedLanguageModel(base.model.requires_grad_(trainable), embeddings, precision).eval()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = [sum(compute_masked_lm_losses(model, examples)), compute_expected_loss(base.model, embeddings, examples)]
    gradient, expected_gradient = (
        torch.cat([part.to_dense().flatten() for part in torch.autograd.grad(loss, parameters)]) for loss in losses
    )
    assert_close(*losses, rtol=tolerance, atol=0)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_gpu_backend_trains_like_cpu_backend(method, corpus, monkeypatch):
    expected = fit_weights(method, corpus, dropout=False, precision="float32")
    monkeypatch.setattr(GpuEncoder, "supports", lambda body: True)
    monkeypatch.setattr(registry, "BACKENDS", [GpuEncoder])

    class RejectFloat64(TorchDispatchMode):  # Apple's MPS has no float64
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            outputs = operator(*args, **kwargs or {})
            assert all(getattr(output, "dtype", None) != torch.float64 for output in tree_leaves(outputs)), operator
            return outputs

    with RejectFloat64():
        actual = fit_weights(method, corpus, dropout=False, precision="float32")
    assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", PAPER_METHODS)
def test_interrupted_run_ends_with_same_weights(method, device, corpus, tmp_path):
    saved_steps = []

    class InterruptingCheckpoint(Checkpoint):
        def save(self, state, losses):
            super().save(state, losses)
            saved_steps.append(len(losses))
            if len(losses) in (2, 6):
                raise KeyboardInterrupt

    checkpoint = InterruptingCheckpoint(tmp_path / "checkpoint", interval_seconds=0)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_weights(method, corpus, device, checkpoint)
    resumed = fit_weights(method, corpus, device, checkpoint)
    assert saved_steps == [1, 2, 3, 4, 5, 6]
    assert torch.equal(resumed, fit_weights(method, corpus, device))
    assert not torch.equal(resumed, fit_weights(method, corpus, device, seed=1))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")
def test_prefetching_does_not_change_weights(corpus, monkeypatch):
    expected = fit_weights("geep", corpus, dropout=True)
    children = set(multiprocessing.active_children())
    monkeypatch.setattr("geep_nb.methods.geep.select_worker_count", lambda device: 2)
    assert torch.equal(fit_weights("geep", corpus, dropout=True), expected)
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("method", PAPER_METHODS)
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_losses_match_first_release(family, method):
    config = resolve_method_config(method, len(PROFESSIONS), steps=4, batch_size=16, precision="float32")
    result = METHODS[method].fit(TrainingInputs(load_masked_lm(FIXTURES / f"base_{family}"), PROFESSIONS), config)
    expected = json.loads((FIXTURES / "recorded_metrics.json").read_text())[f"{family}/{method}"]["losses"]
    assert result.losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fit_ignores_and_restores_caller_state(context, corpus):
    inputs = TrainingInputs(load_tiny_model(), PROFESSIONS, corpus)
    config = resolve_method_config("geep", len(PROFESSIONS), steps=2, batch_size=4, dropout=True)
    expected = METHODS["geep"].fit(inputs, config)
    rng_state = torch.get_rng_state()
    with context():
        actual = METHODS["geep"].fit(inputs, config)
        assert not torch.is_grad_enabled()
    assert torch.equal(actual.embeddings.input_embeddings, expected.embeddings.input_embeddings)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_calibration_lowers_only_overpredicted_added_tokens(corpus):
    base = load_tiny_model("bert")
    embeddings, examples = sample_batch(corpus, base, batch_size=16)
    model = MaskedLanguageModel(base.model, embeddings, "float32").eval()
    is_added = torch.tensor([token.is_added for token in embeddings.tokens])
    original_bias = embeddings.bias.clone()
    embeddings.bias += 30
    calibrate_added_tokens(model, embeddings, examples)
    assert is_added.any()
    assert (embeddings.bias - original_bias)[is_added].max() < 15
    assert_close(embeddings.bias[~is_added], original_bias[~is_added] + 30)


def test_trainer_matches_plain_adamw():
    config = TrainingConfig(steps=8, batch_size=1, learning_rate=0.3, weight_decay=0.1)
    actual, expected = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    train([actual], lambda step, rng: iter([(5**step * actual - 2).square().sum()]), config)
    optimizer = torch.optim.AdamW([expected], weight_decay=0.1)
    for step in range(8):
        optimizer.zero_grad()
        (5**step * expected - 2).square().sum().backward()
        expected.grad /= expected.grad.norm().clamp(min=1)
        optimizer.param_groups[0]["lr"] = 0.3 * (8 - step) / 8
        optimizer.step()
    assert_close(actual, expected)


def test_format_1_checkpoint_resumes(tmp_path):
    """The first release numbered the parameters in the model's order, which differs from the optimizer's here."""

    def train_layers(checkpoint):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
        config = TrainingConfig(steps=2, batch_size=1, learning_rate=0.1, weight_decay=0)
        losses = train(layers.parameters(), lambda *_: iter([0 * layers(torch.ones(2)).sum()]), config, checkpoint)
        return losses, list(layers.parameters())

    tensors = {"format": torch.tensor(1), "losses": torch.tensor([7.0], dtype=torch.float64)}
    for index, shape in enumerate([(3, 2), (3,), (1, 3), (1,)]):
        values = {"weight": torch.zeros(shape), "exp_avg": torch.full(shape, index), "exp_avg_sq": torch.ones(shape)}
        tensors |= {f"{index}.{name}": value.float() for name, value in (values | {"step": torch.tensor(1)}).items()}
    save_file(tensors, tmp_path / "checkpoint")
    losses, parameters = train_layers(Checkpoint(tmp_path / "checkpoint"))
    update = 0.05 * (0.9 / (1 - 0.9**2)) / (0.999 / (1 - 0.999**2)) ** 0.5  # Adam's second step, with zero gradient
    assert losses == [7, 0]
    for index, parameter in enumerate(parameters):
        assert_close(parameter, torch.full_like(parameter, -index * update))
    assert load_file(tmp_path / "checkpoint").keys() == tensors.keys()


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: b"", lambda data: b"<html>" * 9])
def test_damaged_checkpoint_restarts_with_warning(damage, tmp_path, capsys):
    checkpoint = Checkpoint(tmp_path / "checkpoint")
    checkpoint.save({"weight": torch.ones(2)}, [5.0])
    checkpoint.path.write_bytes(damage(checkpoint.path.read_bytes()))
    state = {"weight": torch.zeros(2)}
    assert run_steps(lambda index, rng: float(index), [1, 1], state, 0, checkpoint) == [0, 1]
    assert not state["weight"].any()
    assert f"{checkpoint.path} is damaged" in capsys.readouterr().err


def test_incompatible_checkpoint_is_named_and_kept(tmp_path, monkeypatch):
    checkpoint = Checkpoint(tmp_path / "checkpoint")
    checkpoint.save({"weight": torch.ones(2)}, [5.0])
    with pytest.raises(InputError, match="checkpoint does not match"):
        checkpoint.restore({"other": torch.ones(2)})
    monkeypatch.setattr(checkpointing, "CHECKPOINT_FORMAT", 0)
    with pytest.raises(InputError, match="checkpoint has format 1"):
        checkpoint.restore({})
    assert checkpoint.path.exists()


def test_non_finite_loss_stops_run_and_is_not_saved(tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint", interval_seconds=0)
    with pytest.raises(InputError, match="step 3 is not finite"):
        run_steps(lambda index, rng: [1.0, 2.0, float("nan")][index], [1] * 5, {}, 0, checkpoint)
    assert checkpoint.restore({}) == [1.0, 2.0]


def test_non_finite_gradient_stops_run():
    weight = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(InputError, match="step 1 is not finite"):
        train([weight], lambda step, rng: iter([weight.sqrt().sum()]), TrainingConfig(1, 1, 0.1))


def test_full_disk_leaves_last_checkpoint(tmp_path, monkeypatch):
    checkpoint = Checkpoint(tmp_path / "checkpoint")
    state = {"weight": torch.ones(2)}
    checkpoint.save(state, [1.0])

    def write_partially(tensors, path):
        path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpointing, "save_file", write_partially)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save({"weight": state["weight"].zero_()}, [1.0, 2.0])
    assert checkpoint.restore(state) == [1.0]
    assert state["weight"].all()
    assert list(tmp_path.iterdir()) == [checkpoint.path]


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("gep", {}, "method='gep' is unknown"),
        ("sppa", {"embedding_learning_rate": 0.1}, "row_rate=0.1.*'sppa-npe'"),
        ("geep", {"budget": 0.1}, "does not use budget"),
    ],
)
def test_invalid_method_parameters_are_rejected(method, overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_method_config(method, 3, **overrides)
