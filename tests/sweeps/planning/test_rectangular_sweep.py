import pytest
import torch

from slimcore.errors import SlimError
from slimcore.yolo.checkpoint import save_checkpoint
from sweeps.config.schema import read_settings
from sweeps.planning import resume
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from tracking.storage.sweep_directory import SweepDirectory


@pytest.fixture
def create_plan(trained_checkpoint_path, get_dataset_path):
    def create_plan(file=None, **settings):
        inputs = {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}
        return run_preflight(read_settings(file, inputs | settings), [NodeResources(cpus=2, gpus=0)])

    return create_plan


def test_rectangular_imgsz_is_stored_and_compared_on_resume(create_plan, tmp_path):
    (tmp_path / "wide.yaml").write_text("imgsz: [64, 128]")
    plan, square_plan = create_plan(tmp_path / "wide.yaml"), create_plan(imgsz=[64, 64])
    assert plan.report.model_dump(mode="json")["imgsz"] == [64, 128]
    assert plan.report.gflops == pytest.approx(2 * square_plan.report.gflops)

    directory = SweepDirectory(tmp_path / "sweep")
    resume.write_sweep(directory, plan, None)
    assert resume.read_resumable_sweep(directory, create_plan(imgsz="64,128")).imgsz == (64, 128)
    with pytest.raises(SlimError, match=r"imgsz = \[64, 128\], not 64"):
        resume.read_resumable_sweep(directory, square_plan)


def test_reference_has_its_own_input_size_if_it_records_one(create_plan, trained_model_and_dataset, tmp_path):
    model = trained_model_and_dataset[0]
    save_checkpoint(model.with_input_size([32, 96]), tmp_path / "wide.pt")
    torch.save({"model": model.model}, tmp_path / "bare.pt")
    plan = create_plan(imgsz=128, references=[tmp_path / "wide.pt", tmp_path / "bare.pt"])
    assert [reference.model.imgsz for reference in plan.references.values()] == [(32, 96), 128]
