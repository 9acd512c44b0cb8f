"""Runs of format 3 that used a setting, or a kind of digest, that has since gone."""

import numpy as np
import pytest
import store_models

from tfa_ext import Kfac
from tfa_ext.configuration import digests
from tfa_ext.run_folder import migrations
from tfa_ext.run_folder.history import Difference, Setup


@pytest.mark.parametrize(
    ("weight", "epochs", "now"), [("%W", "None", "0"), ("None", "None", "None"), ("0.5", "3", "3")]
)
def test_settings_keep_their_critic_and_their_trust_region(weight, epochs, now):
    kept = {"W": "0.5", "AcktrAgent.value_coefficient": weight}
    then = {"AcktrAgent.critic_epochs": epochs, "AcktrAgent.target_kl": "0.02"}
    then |= {
        "Kfac.kl_clip": "None",
        "Kfac.wide_input": "'kronecker'",
        "AcktrAgent.fit_step": "True",
    }
    expected = {"AcktrAgent.critic_epochs": now, "Kfac.kl_clip": "0.04"}
    assert migrations.upgrade_settings(kept | then, 3) == kept | expected


def test_block_diagonal_factors_start_anew_and_all_else_stays(capsys):
    kfac = Kfac(store_models.make_model(), max_factor_width=store_models.WIDTH)
    fresh = {f"kfac/{name}": x for name, x in kfac.state_variables().items()}
    stored = np.load(store_models.FORMAT_3 / "natural_blocks.npz")
    arrays = migrations.upgrade_state(3, stored, fresh, {})
    assert "anew" in capsys.readouterr().err
    assert all(arrays[name].shape == variable.shape for name, variable in fresh.items())
    assert (arrays["kfac/step"], arrays["kfac/factor_updates"]) == (3, 0)
    np.testing.assert_array_equal(arrays["predictions"], stored["predictions"])


def test_a_digest_of_bytecode_is_no_other_task_and_one_of_data_still_is():
    def text(value):
        return f"#{digests.digest(value)[:8]}"

    task = {"code": "#c00e0fdd", "env_kwargs.map": text("4x4")}
    header = migrations.upgrade_header({"format_version": 3, "settings": {}, "task": task})
    then = Setup({}, header["task"])
    assert Difference(then, then).names == []
    for name, changed in [("4x4", []), ("8x8", ["task.env_kwargs.map"])]:
        now = Setup({}, {"code": text(lambda: 1), "env_kwargs.map": text(name)})
        assert Difference(then, now).names == changed
