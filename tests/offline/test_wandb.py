import imageio_ffmpeg

import covey
from tests.support.runs import rows


def test_only_the_first_worker_logs_metrics_and_videos_and_a_resumed_run_keeps_its_id(tmp_path):
    keywords = {"num_envs": 20, "out": tmp_path, "wandb": "robots", "algo_args": {"rollout_steps": 10}, "workers": 2}
    covey.train("navigation", steps=400, **keywords)
    (first,) = tmp_path.glob("wandb/offline-run-*")
    log = next(first.glob("*.wandb")).read_bytes()
    assert b"robots" in log
    assert str(rows(tmp_path)[-1]["agents/value_loss"])[:8].encode() in log
    videos = list(first.rglob("*.mp4"))
    assert [imageio_ffmpeg.count_frames_and_secs(video)[0] for video in videos] == [101, 101]
    covey.train("navigation", steps=600, **keywords)
    assert [run.name.split("-")[-1] for run in tmp_path.glob("wandb/offline-run-*")] == [first.name.split("-")[-1]] * 2
