"""`train()` with a dict and a callback, twice in one process: stop a run early, then let it finish."""

from h3core import Progress, train
from h3core.mini import draw_clips


def stop_halfway(progress: Progress) -> None:
    if progress.step == 5:
        print(f"Stopping at a loss of {progress.metrics['loss']:.3f}.")
        progress.save_and_stop()


def main() -> None:
    draw_clips("clips")
    config = {
        "pretrained_model_name_or_path": "mini",
        "output_dir": "runs/from-python",
        "max_train_steps": 10,
        "trainers": [{"trainer_name": "audio_video", "dataset_name": "clips", "resolution": 64, "num_frames": 22}],
    }
    for result in (train(config, callback=stop_halfway), train(config)):
        print(f"{result.status} at step {result.step}: {result.loras['default']}")


if __name__ == "__main__":
    main()
