"""The file and the memory of a video."""

import imageio_ffmpeg
import numpy as np
import psutil
import pytest

import tfa_ext
from tfa_ext.reporting import video as video_lib
from tfa_ext.reporting.video import Video

SCREEN = np.random.default_rng(0).integers(256, size=(21, 16, 3), dtype=np.uint8)


def test_the_encoder_keeps_no_backlog_of_frames(tmp_path):
    """One that looks ahead grows by a frame's worth at each of its first 40, like a leak."""
    others, sizes = set(psutil.Process().children()), []
    video = Video(tmp_path / "a.mp4", 15, "bonus")
    for step in range(64):
        video.add(np.roll(SCREEN, step, 0), step % 3)
        (encoder,) = set(psutil.Process().children()) - others
        sizes.append(encoder.memory_info().rss)
    assert sizes[-1] - sizes[15] < 25 * 2**20
    video.close()
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")[0] == 64


def test_a_file_that_was_not_written_is_an_error(tmp_path):
    video = Video(tmp_path / "missing" / "a.mp4", 15, "")
    with pytest.raises(tfa_ext.TrainingError, match="video"):
        video.add(SCREEN, None)
        video.close()


def test_the_plot_of_a_long_episode_keeps_a_spike_of_one_step():
    bonuses = np.zeros(20_001)
    bonuses[10_000] = 1
    is_line = (video_lib._plot(bonuses, "") == video_lib._LINE).all(2)
    assert np.flatnonzero(is_line[100]).tolist() == [199, 200]
