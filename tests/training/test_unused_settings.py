"""A setting of the user's that has no effect is refused, unless the command turned its part off."""

import gin
import pytest

import tfa_ext
from tfa_ext.configuration import unused
from tfa_ext.training import build, train_eval

pytestmark = pytest.mark.usefixtures("_without_xla")
COUNT = "RndPpoAgent.bonus = @FirstVisitBonus()"


@pytest.fixture
def judge(tmp_path):
    """Takes presets and the texts of files, and returns what is refused and what is excused."""

    def judged(texts=(), params=(), **flags):
        paths = [
            text if text.endswith(".gin") else tmp_path / f"{i}.gin" for i, text in enumerate(texts)
        ]
        for path, text in zip(paths, texts, strict=True):
            if path != text:
                path.write_text(text)
        sources = build.Sources(paths, params, {"env_name": "CartPole-v1", **flags})
        rehearsal = train_eval.rehearse(sources)
        return rehearsal.refusals, rehearsal.unused - rehearsal.refusals.keys()

    return judged


def test_it_is_refused_with_its_line_before_anything_is_written(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'rnd/hidden_cue.gin'\nRndBonus.gamma = 0.5")
    with pytest.raises(tfa_ext.ConfigError) as refusal:
        tfa_ext.train_eval(tmp_path / "run", gin_file=tmp_path / "mine.gin", use_rnns=False)
    assert "mine.gin, line 2: this run never uses RndBonus.gamma" in str(refusal.value)
    assert "use_rnd = False comes from rnd/hidden_cue.gin" in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_switch_excuses_its_own_part_and_nothing_else(judge):
    part = (
        "BonusSum.parts = [@NovelDBonus()]\nRndPpoAgent.bonus = @BonusSum()\nNovelDBonus.ratio = %R"
    )
    others = {
        "Kfac.damping": 0.1,
        "FactoredCountBonus.levels": 4,
        "AtariProtocol.noop_max": 3,
        "load_environment.seed": 3,
        "eval/RndPpoAgent.gamma": 0.5,
        "TYPO": 3,
    }
    used = {"Adam.epsilon": 1e-6, "load_environment.max_episode_steps": 50}
    params = [f"{name} = {value}" for name, value in (others | used).items()]
    refused, excused = judge([part], [*params, "R = 0.1", "RndBonus.gamma = 0.5"], use_rnd=False)
    assert refused.keys() == others.keys()
    assert excused == {
        "RndPpoAgent.bonus",
        "BonusSum.parts",
        "NovelDBonus.ratio",
        "R",
        "RndBonus.gamma",
    }
    assert "train_eval.random_seed" in refused["load_environment.seed"]


def test_tuning_one_bonus_and_choosing_another_is_a_mistake_unless_a_later_source_chose(judge):
    tuned = "RndBonus.coefficient = 2"
    assert judge([], [tuned, COUNT])[0].keys() == {"RndBonus.coefficient"}
    macro = "RATE = 0.1\nAdam.learning_rate = %RATE"
    assert judge([f"{tuned}\n{macro}"], [COUNT, "Adam.learning_rate = 0.2"]) == (
        {},
        {"RndBonus.coefficient", "RATE"},
    )


def test_a_preset_turns_off_only_what_came_before_it(judge):
    texts = ["Kfac.damping = 0.1", "acktr/a2c.gin"]
    refused, excused = judge(texts, ["Kfac.momentum = 0.5"], use_rnd=True)
    assert (refused.keys(), excused) == ({"Kfac.momentum", "RndPpoAgent.use_rnd"}, {"Kfac.damping"})


def test_a_weight_of_the_joint_step_does_not_choose_that_step(judge):
    weight = "AcktrAgent.value_coefficient = 0.3"
    with pytest.raises(tfa_ext.ConfigError, match="critic_epochs = 0"):
        judge([], [weight], algorithm="acktr")
    assert judge([], [weight, "AcktrAgent.critic_epochs = 0"], algorithm="acktr") == ({}, set())


@gin.configurable
def called_in_training(threshold=0):
    return threshold


@gin.configurable
class Holding(tfa_ext.RndPpoAgent):
    def __init__(self, time_step_spec, action_spec, function=None):
        super().__init__(time_step_spec, action_spec, use_rnd=False)
        unused.declare(
            "this agent has no use for it", "RndPpoAgent.gamma", "RndPpoAgent.clip_ratio"
        )


def test_what_a_constructor_declares_idle_and_what_it_holds_for_later(judge):
    params = ["Holding.function = @called_in_training", "called_in_training.threshold = 3"]
    refused, excused = judge([], [*params, "RndPpoAgent.clip_ratio = 0.3"], agent=Holding)
    assert (refused.keys(), excused) == ({"RndPpoAgent.clip_ratio"}, set())  # gamma is a preset's
    assert "since this agent has no use for it" in refused["RndPpoAgent.clip_ratio"]


def test_of_what_the_program_bound_before_the_run_only_our_settings_count(judge):
    gin.parse_config("called_in_training.threshold = 3\nKfac.damping = 0.1\nMINE = 1")
    assert judge(use_rnd=False, num_threads=77)[0].keys() == {
        "Kfac.damping",
        "train_eval.num_threads",
    }
