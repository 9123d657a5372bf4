"""The model card's notes on decoders, which come from the released network itself."""

import shutil

import slimsweep
from slimcore.pruning.transforms.level_removal import remove_detection_heads
from slimcore.yolo.checkpoint import load_checkpoint, save_checkpoint


def test_card_of_a_checkpoint_that_lost_a_level_lists_the_decoders_to_change(
    trained_checkpoint_path, get_dataset_path, empty_database, output_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_database, tmp_path)}")
    pruned = load_checkpoint(trained_checkpoint_path)
    remove_detection_heads(pruned.model, ("P3",))
    save_checkpoint(pruned, tmp_path / "pruned.pt")
    inputs = {"base": trained_checkpoint_path, "data": get_dataset_path("detect")}
    released = slimsweep.release(tmp_path / "pruned.pt", output_directory, max_map_drop=1, **inputs)
    assert released.remaining_strides == (8,)
    card = (output_directory / "MODEL_CARD.md").read_text()
    for expected in (
        "The head's strides are [8].",
        "Use 64 anchors",
        "rknn_model_zoo",
        "Hailo",
        "Coral",
        "IMX500",
    ):
        assert expected in card


def test_release_warns_if_the_architecture_misses_the_profile_with_no_level_removed(
    create_sweep, output_directory
):
    directory = create_sweep(board={"profile": "rknn"})
    released = slimsweep.release(directory.root.path, output_directory, target="board", unmeasured=True)
    assert any("`profile: rknn`: its head has the strides [8, 16]" in text for text in released.warnings)
    assert "## Decoders" not in (output_directory / "MODEL_CARD.md").read_text()
