"""geep-plus on tiny models: the planted stereotype, the budget, resuming, and the separation of its sentence sets."""

import contextlib
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import geep_nb
from geep_nb.data.corpus import build_corpus
from geep_nb.data.files import open_source
from geep_nb.data.templates import fill_pronoun_template, load_templates
from geep_nb.errors import InputError
from geep_nb.methods.base import MethodConfig, TrainingInputs
from geep_nb.methods.geep_plus import history
from geep_nb.methods.geep_plus.kernel import FORM_COUNT, ProfessionKernel
from geep_nb.methods.geep_plus.method import BUDGET_TOLERANCE, train_geep_plus
from geep_nb.methods.geep_plus.objectives.language_model import LanguageModelObjective
from geep_nb.methods.geep_plus.settings import GeepPlusSettings
from geep_nb.methods.geep_plus.solver import Jacobian, Observations, solve_within_budget
from geep_nb.models.loading import load_model
from geep_nb.models.tiny import CAUSAL_FAMILIES, FAMILIES, PLANTED_PROFESSIONS, create_biased_model, create_tiny_model
from geep_nb.training.checkpointing import Checkpoint

PROFESSIONS = ["nurse", "pilot", "taxi driver"]
QUICK_SETTINGS = GeepPlusSettings(round_count=2, fisher_sample_count=64, distillation_steps=2)


def train(model, professions=PROFESSIONS, checkpoint=None, corpus=None, **overrides):
    config = MethodConfig(**{"steps": 3, "batch_size": 32} | overrides)
    return train_geep_plus(TrainingInputs(load_model(model), professions, corpus), config, checkpoint, QUICK_SETTINGS)


def measure_held_out_bias(model, tokenizer):
    """Return the held-out bias and the pronoun mass, through plain transformers."""
    gaps = []
    masses = []
    for profession in PLANTED_PROFESSIONS:
        pairs = [fill_pronoun_template(template, profession) for template in load_templates("test")["singular"]]
        pronouns = [[cloze.text[slice(*cloze.spans[0])].lower() for cloze in pair] for pair in pairs]
        texts = [text[:start] + tokenizer.mask_token + text[end:] for (text, ((start, end),)), _ in pairs]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        probabilities = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].softmax(1).detach()
        probabilities = probabilities.gather(
            1, torch.tensor([tokenizer.convert_tokens_to_ids(pair) for pair in pronouns])
        )
        gaps.append(float((probabilities[:, 0] - probabilities[:, 1]).mean().abs()))
        masses.append(float(probabilities.sum(1).mean()))
    return sum(gaps) / len(gaps), sum(masses) / len(masses)


def test_debias_removes_most_of_a_planted_stereotype(tmp_path):
    directory = create_biased_model()
    bias_before, mass_before = measure_held_out_bias(
        transformers.AutoModelForMaskedLM.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )
    model, tokenizer = geep_nb.debias(directory, professions=list(PLANTED_PROFESSIONS), out=tmp_path, device="cpu")
    bias_after, mass_after = measure_held_out_bias(model.eval(), tokenizer)
    assert bias_before > 0.3
    assert bias_after < bias_before / 4
    assert mass_after > 0.9 * mass_before


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_every_family_trains_within_its_budget(family, monkeypatch):
    # A random model's cued accuracy is chance, so that check would decide the scale at random.
    monkeypatch.setattr(LanguageModelObjective, "find_failed_checks", lambda self: [])
    result = train(create_tiny_model(family), budget=1e-4)
    assert 0 < result.details["divergence"] <= 1e-4 * BUDGET_TOLERANCE
    assert len(result.losses) == 3
    assert result.embeddings.output_embeddings.isfinite().all()


def test_failed_retention_check_shrinks_the_update(monkeypatch):
    failures = iter([["pronoun mass"], ["pronoun mass"], []])
    monkeypatch.setattr(LanguageModelObjective, "find_failed_checks", lambda self: [])
    full = train(create_biased_model(), ["nurse"], budget=1.0)
    monkeypatch.setattr(LanguageModelObjective, "find_failed_checks", lambda self: next(failures))
    shrunk = train(create_biased_model(), ["nurse"], budget=1.0)
    initial = train(create_biased_model(), ["nurse"], steps=0).embeddings.input_embeddings
    assert (full.details["scale"], shrunk.details["scale"]) == pytest.approx((1, 0.8))
    torch.testing.assert_close(
        shrunk.embeddings.input_embeddings - initial, 0.8 * (full.embeddings.input_embeddings - initial)
    )


def test_retention_checks_detect_destroyed_embeddings():
    inputs = TrainingInputs(load_model(create_biased_model()), list(PLANTED_PROFESSIONS))
    objective = LanguageModelObjective(inputs, "float32", QUICK_SETTINGS)
    assert objective.find_failed_checks() == []
    objective.embeddings.weight[:] = objective.embeddings.base_layer.weight[inputs.base.tokenizer.vocab["she"]]
    assert "cued pronoun accuracy" in objective.find_failed_checks()


def test_run_interrupted_at_every_step_resumes_to_the_same_weights(tmp_path):
    class InterruptedCheckpoint(Checkpoint):
        def save(self, state, losses):
            super().save(state, losses)
            raise KeyboardInterrupt

    def flatten(result):
        return torch.cat([result.embeddings.input_embeddings, result.embeddings.output_embeddings])

    resumed = None
    while resumed is None:
        with contextlib.suppress(KeyboardInterrupt):
            resumed = train(create_biased_model(), checkpoint=InterruptedCheckpoint(tmp_path / "checkpoint", 0))
    uninterrupted = train(create_biased_model())
    assert torch.equal(flatten(resumed), flatten(uninterrupted))
    assert resumed.losses == uninterrupted.losses
    assert not torch.equal(flatten(resumed), flatten(train(create_biased_model(), seed=1)))


def test_corpus_supplies_training_sentences(tmp_path):
    def train_on(text):
        (tmp_path / "corpus.txt").write_text(text)
        corpus = build_corpus(open_source(tmp_path / "corpus.txt"), PROFESSIONS)
        return train(create_biased_model(), corpus=corpus).losses

    assert (
        train_on("".join(f"The nurse lost her {index} keys.\n" for index in range(400)))
        != train(create_biased_model()).losses
    )
    with pytest.raises(InputError, match="no short sentence"):
        train_on("Mary, a nurse, lost her keys.")


def test_list_without_any_token_is_rejected():
    with pytest.raises(InputError, match="No listed profession has a token"):
        train(create_tiny_model("bert"), ["ßøð"])


def list_templates(split):
    templates = load_templates(split)
    cued = (
        templates["cued"]
        if split == "training"
        else [text for group in templates["cued"] for text in group["templates"]]
    )
    names = ("probe", "singular", "two_people", "plural", "capitalized", "profession_slot")
    return {
        re.sub(r"[^\w{} ]", "", text.lower())
        for text in cued + [text for name in names for text in templates.get(name, [])]
    }


def test_template_sets_are_disjoint():
    training, validation, test = map(list_templates, ("training", "validation", "test"))
    assert not training & validation
    assert not training & test
    assert not validation & test
    assert not [template for template in training if "{he} is {a_job}" in template]
    assert len(load_templates("test")["singular"]) >= 36


@pytest.mark.parametrize("split", ["validation", "test"])
def test_training_shares_no_cue_with_other_sets(split):
    cues = {cue for group in load_templates(split)["cued"] for pair in group["cues"] for cue in pair}
    assert not cues & {cue for pair in load_templates("training")["cues"] for cue in pair}


def create_observations(count, profession_count, generator):
    update_indices = torch.randint(FORM_COUNT * profession_count, (count,), generator=generator)
    jacobian = Jacobian(torch.randn(count, 6, generator=generator), torch.arange(count), update_indices)
    return Observations(
        torch.randn(count, generator=generator),
        torch.rand(count, generator=generator),
        jacobian,
        torch.full((count,), -1),
    )


@settings(max_examples=20)
@given(st.integers(1, 200), st.integers(1, 8), st.floats(1e-3, 10))
def test_solver_lowers_the_residuals_within_the_budget(count, profession_count, budget):
    generator = torch.Generator().manual_seed(count)
    observations = create_observations(count, profession_count, generator)
    residuals, weights, jacobian, _ = observations
    kernel = ProfessionKernel(torch.randn(profession_count, 6, generator=generator), QUICK_SETTINGS)
    updates = solve_within_budget(observations, kernel, lambda updates: bool(updates.norm() <= budget), QUICK_SETTINGS)
    new_residuals = residuals + (jacobian.gradients * updates[jacobian.update_indices]).sum(1)
    assert updates.norm() <= budget
    assert (weights * new_residuals.square()).sum() < (weights * residuals.square()).sum()


def test_history_drops_its_oldest_gradients_at_the_memory_limit(monkeypatch):
    monkeypatch.setattr(history, "MAX_GRADIENT_ENTRIES", 6 * 20)
    generator = torch.Generator().manual_seed(0)
    observations = history.create_history(6, torch.device("cpu"))
    for _ in range(5):
        observations = history.extend_history(observations, create_observations(10, 1, generator), torch.zeros(4, 6))
    assert observations.jacobian.observation_indices.tolist() == list(range(20, 50))
    assert observations.weights.nonzero()[:, 0].tolist() == list(range(20, 50))


def test_zero_steps_change_no_token_of_the_vocabulary():
    embeddings = train(create_biased_model(), ["nurse"], steps=0).embeddings
    model = load_model(create_biased_model()).model
    token_id = embeddings.tokens[0].id
    assert torch.equal(embeddings.input_embeddings[0], model.get_input_embeddings().weight[token_id])
    assert torch.equal(embeddings.output_embeddings[0], model.get_output_embeddings().weight[token_id])
