import base64

import imageio_ffmpeg
import pytest
from commands import Python
from google.protobuf.json_format import MessageToDict
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugins.hparams import metadata

import tfa_ext
from tfa_ext.cli import main
from tfa_ext.reporting import events


@pytest.mark.usefixtures("_once_without_xla", "_once_without_exports")
def test_montezuma_gets_scores_rooms_a_video_and_a_page(tmp_path):
    root = tmp_path / "run"
    tfa_ext.train_eval(
        root,
        env_name="MontezumaRevenge-v0",
        num_parallel_environments=2,
        rollout_length=8,
        num_environment_steps=16,
        num_eval_episodes=1,
        max_eval_episode_steps=30,
        gin_param="Preprocessing.size = (42, 42)",
    )
    assert b"Preprocessing.size" in (root / events.SETTINGS_FILE).read_bytes()
    flags = [f"--root_dir={root}", "--num_eval_episodes=2", f"--video={tmp_path / 'a.mp4'}"]
    output = Python(tmp_path, "-m", "tfa_ext", "evaluate", *flags).finish(0)
    assert "42x42" in output and "Mean return 0" in output and "Rooms visited: 1" in output
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")[0] == 31
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(root), f"--output={tmp_path / 'page.html'}"])
    page = (tmp_path / "page.html").read_text()
    assert "<td>run</td><td>1</td><td>1</td>" in page and "mathdefault" not in page
    assert base64.b64encode((root / "routes.png").read_bytes()).decode() in page


def test_settings_reach_tensorboards_hparams_with_their_types(tmp_path):
    settings = {
        "A.rate": "0.001",
        "A.on": "True",
        "A.name": "'x'",
        "A.bonus": "@B()",
        "A.n": "(1,)",
    }
    (tmp_path / "events").write_bytes(events.settings_events(settings))
    _, event = EventFileLoader(str(tmp_path / "events")).Load()
    content = event.summary.value[0].metadata.plugin_data.content
    found = MessageToDict(metadata.parse_session_start_info_plugin_data(content))["hparams"]
    assert found == {"A.rate": 0.001, "A.on": True, "A.name": "x", "A.bonus": "@B()", "A.n": "(1,)"}


@pytest.mark.parametrize("command", [["report", "nowhere"], ["evaluate", "--root_dir=nowhere"]])
def test_a_folder_that_is_no_run_exits_2(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "Give the root_dir of a run" in capsys.readouterr().err
