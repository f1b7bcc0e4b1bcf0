import torch
from pytest import approx

from raysuite.config.loader import load_settings
from raysuite.training.config_resolution import resolve_training_defaults
from raysuite.training.job import TrainingState
from raysuite.training.objective import (
    compute_bias_correction,
    compute_learning_rate_factor,
    compute_ramp_factor,
)


def test_learning_rate_factor_warms_up_and_decays():
    expected = [1 / 2, 1, 3 / 4, 2 / 4, 1 / 4]
    assert [compute_learning_rate_factor(step, 5, warmup=0.4) for step in range(1, 6)] == approx(
        expected
    )
    delayed = [compute_learning_rate_factor(step, 5, warmup=0.4, delay=2) for step in range(1, 6)]
    assert delayed == approx([0, 0, 1 / 2, 1, 1 / 2])
    assert compute_learning_rate_factor(1, 1, warmup=0) == 1


def test_training_defaults_depend_on_corpus_and_keep_explicit_settings():
    def resolve_defaults(row_count, character_count, **overrides):
        return resolve_training_defaults(
            load_settings(overrides), row_count, character_count, hidden_size=768, max_length=512
        )

    large = resolve_defaults(9600, 3_000_000)
    assert (large.train.epochs, large.train.eval_steps, large.model.encoder_dropout) == (1, 100, 0)
    assert (large.train.head_steps, resolve_defaults(96_000, 10**8).train.head_steps) == (90, 100)
    small = resolve_defaults(320, 30_000)
    assert (small.train.epochs, small.train.eval_steps, small.model.encoder_dropout) == (
        10,
        10,
        None,
    )
    # The texts are long, but an epoch has only ten steps.
    assert resolve_defaults(320, 3_000_000).train.epochs == 5
    assert resolve_defaults(9600, 3_000_000, model={"freeze_encoder": True}).train.epochs == 8
    explicit = resolve_defaults(
        320, 30_000, train={"epochs": 1, "lr": 0.5}, model={"encoder_dropout": 0.2}
    )
    assert (explicit.train.epochs, explicit.train.lr, explicit.model.encoder_dropout) == (
        1,
        0.5,
        0.2,
    )


def test_aspect_models_default_to_four_epochs_and_iega_weight_ramps_up():
    actual = resolve_training_defaults(
        load_settings({"model.head": "spc"}), 1400, 150_000, hidden_size=384, max_length=512
    )
    assert (actual.train.epochs, actual.train.head_steps, actual.model.encoder_dropout) == (4, 0, 0)
    assert [compute_ramp_factor(step, 5, ramp=0.5) for step in range(1, 6)] == approx(
        [0.4, 0.8, 1, 1, 1]
    )
    assert compute_ramp_factor(1, 5, ramp=0) == 1


def test_best_step_uses_opinion_share_only_with_enough_annotated_rows():
    def select_best_step(row_count, history):
        state = TrainingState()
        for state.step, (macro_f1, opinion_share) in enumerate(history, 1):
            iega_metrics = (
                {"opinion_share": opinion_share, "annotated_rows": row_count}
                if opinion_share
                else {}
            )
            state.losses.append({"step": state.step} | iega_metrics)
            state.record_evaluation({"macro_f1": macro_f1, "loss": 1})
        return state.best_step

    assert select_best_step(40, [(0.8, 0.2), (0.793, 0.5), (0.795, None), (0.6, 0.6)]) == 3
    assert select_best_step(40, [(0.52, 0.2), (0.43, 0.6)]) == 1
    # The tolerance is relative to the highest macro-F1, so that small decreases cannot accumulate.
    assert select_best_step(40, [(0.8, 0.2), (0.793, 0.4), (0.786, 0.6)]) == 2
    # The weights of step 1 are gone once step 2 is selected.
    assert select_best_step(40, [(0.8, 0.5), (0.793, 0.6), (0.805, 0.2)]) == 3
    assert select_best_step(2, [(0.9, 0.55), (0.901, 0.3), (0.902, 0.35)]) == 3
    assert select_best_step(12, [(0.9, 0.55), (0.8, 0.3), (0.8, 0.35)]) == 1


def test_best_step_maximizes_macro_f1_then_minimizes_loss():
    state = TrainingState()
    for state.step, macro_f1, loss in [(1, 0.8, 0.1), (2, 0.9, 0.5), (3, 0.9, 0.4), (4, 0.7, 0.1)]:
        state.record_evaluation({"macro_f1": macro_f1, "loss": loss})
    assert (state.best_step, state.evaluations_since_best) == (3, 1)


def test_bias_correction_matches_adam_started_after_delay():
    def train_weights(delay):
        weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        optimizer = torch.optim.Adam([weight], eps=1e-30)
        generator, (group,) = torch.Generator().manual_seed(0), optimizer.param_groups
        for step in range(1, delay + 21):
            weight.grad = torch.zeros_like(weight)
            if step > delay:
                weight.grad.normal_(generator=generator)
            group["lr"] = 0.1 * compute_bias_correction(step, delay, group["betas"])
            optimizer.step()
        return weight.tolist()

    assert train_weights(delay=100) == approx(train_weights(delay=0))
