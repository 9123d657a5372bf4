import re
from pathlib import Path

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st

from slimcore.errors import SlimError
from sweeps.config.schema import read_settings
from sweeps.config.settings_reference import render_settings_reference

ROOT = Path(__file__).parents[3]
INPUTS = {"model": "m.pt", "data": "/d/data.yaml"}


def test_read_settings_accepts_bom_crlf_backslashes_and_empty_sections(tmp_path, monkeypatch):
    (tmp_path / "sweeps").mkdir()
    text = "model: ..\\best.pt\ndata: d/data.yaml\nsearch:\n  sparsity: [0, 1e-3]\nfinetune:\ntracking: {uri: 'sqlite:///m.db'}\n"
    (tmp_path / "sweeps/s.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    settings = read_settings("sweeps/s.yaml", {})
    assert (settings.model, settings.data) == (
        str(tmp_path / "best.pt"),
        str(tmp_path / "sweeps/d/data.yaml"),
    )
    assert settings.get_search_dimensions()["sparsity"] == [0, 0.001]
    assert settings.tracking.uri == f"sqlite:///{tmp_path}/sweeps/m.db"


def test_overrides_take_precedence_across_search_and_stage_sections(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "search: {ratio: [0.2, 0.4]}\nprune: {align: 4, layer_cap: 0.9}\ntrials: 3"
    )
    settings = read_settings(
        tmp_path / "s.yaml", INPUTS | {"prune.ratio": 0.7, "search.align": [16], "trials": 9}
    )
    assert (settings.get_search_dimensions()["ratio"], settings.get_search_dimensions()["align"]) == (
        0.7,
        [16],
    )
    assert (settings.trials, settings.prune.layer_cap) == (9, 0.9)


def test_resolve_trial_settings_routes_values_to_their_sections():
    settings = read_settings(None, INPUTS | {"sparse.epochs": 3, "search.rounding": ["up", "nearest"]})
    sparse, prune = settings.resolve_trial_settings(
        {"sparsity": 0.1, "schedule": "step", "rounding": "nearest", "mode": "layers"}
    )
    assert (sparse.sparsity, sparse.schedule, sparse.epochs) == (0.1, "step", 3)
    assert (prune.rounding, prune.mode) == ("nearest", "layers")


def test_config_dict_round_trips_with_password_redacted(tmp_path):
    overrides = {
        "prune.align": 4,
        "prune.exempt": ["model.0"],
        "tracking.uri": "http://me:s3cret@127.0.0.1:1",
    }
    config = read_settings(None, INPUTS | overrides).to_config_dict()
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(config))
    assert read_settings(tmp_path / "s.yaml", {}).to_config_dict() == config
    assert config["search"]["align"] == 4
    assert "s3cret" not in str(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trails": 3}, "`trails` is not a setting. Did you mean `trials`"),
        ({"finetune.epoch": 3}, "finetune: `epoch` is not a setting. Did you mean `epochs`"),
        ({"search.ratios": 0.5}, "Did you mean `ratio`"),
        ({"search.ratio": 50}, "`search.ratio` is 50: .* less than 1"),
        ({"search.ratio": {"low": 0.9, "high": 0.2}}, "low 0.9 above high 0.2"),
        ({"search.ratio": {"min": 0.1, "max": 0.2}}, "`low` and `high`"),
        ({"search.schedule": ["linear", "cos"]}, "`search.schedule` is 'cos'.*'cosine'"),
        ({"search.schedule": {"low": "step", "high": "step"}}, "not a number"),
        ({"search.align": []}, "`search.align` is empty"),
        ({"search.epochs": [1, 2]}, "cannot be searched"),
        ({"search.align": 8, "prune.align": 16}, "both `search` and `prune`"),
        ({"sampler": "cmaes"}, "`sampler` is 'cmaes'.*'nsga2'"),
        ({"trials": 0}, "`trials` is 0"),
        ({"trials": True}, "`trials` is True"),
        ({"sparse.lr": float("nan")}, "finite"),
        ({"resources.gpus": 2}, "`resources.gpus` is 2"),
        ({"targets.jetson.runtime": "tflite"}, "'onnxruntime'"),
        ({"tracking.uri": "./mlruns"}, "file store"),
        ({"tracking": "http://me:s3cret@host"}, "`tracking`"),
    ],
)
def test_invalid_override_raises_single_line_error_with_cause(overrides, message):
    with pytest.raises(SlimError, match=message) as error_info:
        read_settings(None, INPUTS | overrides)
    assert "\n" not in str(error_info.value)
    assert "s3cret" not in str(error_info.value)


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    """Return a function that loads a file with `text` from line 3, and returns settings or the error."""
    file = tmp_path_factory.mktemp("sweep") / "s.yaml"

    def load_text(text, overrides=None):
        file.write_text(f"model: m.pt\ndata: d.yaml\n{text}\n", encoding="utf-8-sig", newline="\r\n")
        try:
            return read_settings(file, overrides or {})
        except SlimError as error:
            return str(error).replace(str(file), "FILE")

    return load_text


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("trails: 3", 3, "Did you mean `trials`?"),
        ("epochs: 3", 3, "It belongs under `base` or under `sparse` or under `finetune`."),
        ("batch_size: 8", 3, "`batch`, which belongs under `train`?"),
        ("runtime: ncnn", 3, "under `targets.NAME`"),
        ("train.batch: 8", 3, "`batch`, which belongs under `train`?"),
        ("train:\n  seed: 1\n  imgsz: 64", 5, "It belongs at the top level."),
        ("train: {batch:8}", 3, "Did you mean `batch`? Put a space"),
        ("train:\n  seed: 1\n  batch: yes", 5, "not a switch"),
        ("finetune:\n  epochs: 2\n\n  lr: -1e-3", 6, "`finetune.lr` is -0.001"),
        ("finetune:\n  lr:", 4, "`finetune.lr` is empty"),
        ("search:\n  align: 8\n  batch: [8, 16]", 5, "It belongs under `train`."),
        ("search:\n  align:\n    - 8\n    - 0", 6, "`search.align` is 0"),
        ("search:\n  ratio:\n    low: 0.1\n    high: 90", 6, "`search.ratio` is 90"),
        ("search:\n  ratio:\n    low: 0.1\n    max: 0.9", 6, "`low` and `high`"),
        ("search: {align: 8}\nprune:\n  align: 4", 5, "both `search` and `prune`"),
        ("search: off", 3, "not a switch"),
        ("prune: off", 3, "not a switch"),
        ("prune:\n  ratio: [0.3, 0.5]", 4, "goes under `search`"),
        ("prune:\n  exempt: model.0, model.1", 4, "Give a list"),
        ("objectives:\n  - params\n  - size", 5, "'gflops'"),
        ("resources:\n  gpus: 2", 4, "`resources.gpus` is 2"),
        ("targets:\n  pi.local:\n    ssh: pi\n    threads: 0", 6, "`targets.pi.local.threads` is 0"),
        ("targets:\n  a:\n  b: {ssh: b, resource: b}", 5, "Keep one"),
        ("time: 90", 3, "with a unit"),
        ("tracking:\n  uri: ./mlruns", 4, "file store"),
        ("references: https://example.invalid/a.pt", 3, "s3://BUCKET"),
        ('references:\n  - "weights\\best.pt"', 4, "double quotes"),
        ("train: images\nnames: [a]", 4, "--data"),
    ],
)
def test_invalid_file_value_reports_line_number(load_text, text, line, cause):
    message = load_text(text, {"finetune.echo": 1} if "finetune" in text else {"drafts": 1})
    assert message.startswith(f"FILE:{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("trials: 3", {"trials": 0}),
        ("finetune: {epochs: 3}", {"finetune.epochs": 0}),
        ("finetune: {epochs: 3}", {"finetune.epoch": 1}),
        ("search: {align: [8, 16]}", {"search.align": [8, 0]}),
        ("search: {ratio: {low: 0.5, high: 0.9}}", {"search.ratio.high": 0.2}),
        ("targets: {pi: {ssh: pi}}", {"targets.pi.resource": "pi"}),
        ("tracking: {uri: 'sqlite:///a.db'}", {"tracking.uri": "./mlruns"}),
        ("", {"model": "https://example.invalid/m.pt"}),
    ],
)
def test_invalid_override_error_omits_file_location(load_text, text, overrides):
    assert not isinstance(load_text(text), str)
    message = load_text(text, overrides)
    assert isinstance(message, str)
    assert "FILE" not in message.replace("sqlite:///FILE", "")


def test_misspelled_model_key_is_reported_before_missing_key(tmp_path):
    (tmp_path / "s.yaml").write_text("data: d.yaml\nmodle: m.pt")
    with pytest.raises(SlimError, match=r"s\.yaml:2: .*Did you mean `model`"):
        read_settings(tmp_path / "s.yaml", {})


def test_values_are_coerced_by_case_and_type(load_text):
    settings = load_text(
        "finetune: {optimizer: AdamW}\nprune: {exempt: model.0}\n"
        "search: {schedule: [Linear], sparsity: Auto}\n"
        "targets: {4090: {runtime: TensorRT}}\ntracking: {experiment: 2024.10}\nreferences: 1.10",
        {"targets.4090.precision": "FP16"},
    )
    assert (settings.finetune.optimizer, settings.prune.exempt) == ("adamw", ("model.0",))
    assert settings.search == {"schedule": ["linear"], "sparsity": "auto"}
    assert (settings.targets["4090"].runtime, settings.targets["4090"].precision) == ("tensorrt", "fp16")
    assert (settings.tracking.experiment, Path(settings.references[0]).name) == ("2024.10", "1.10")


def test_file_paths_resolve_against_file_not_working_directory(tmp_path, monkeypatch):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps/s.yaml").write_text("model: yolo11n.yaml\ndata: data.yaml")
    (tmp_path / "data.yaml").touch()
    monkeypatch.chdir(tmp_path)
    settings = read_settings("sweeps/s.yaml", {})
    assert (settings.model, settings.data) == ("yolo11n.yaml", str(tmp_path / "sweeps/data.yaml"))
    assert read_settings("sweeps/s.yaml", {"data": "data.yaml"}).data == str(tmp_path / "data.yaml")


SECRETS = [
    "'http://me:s3cret@host'",
    "me:s3cret@host",
    "[me:s3cret@host]",
    "{password:s3cret}",
    "{s3cret@host}",
]
KEYS = "x trials time references search search.ratio prune prune.exempt"
KEYS += " targets targets.a targets.a.ssh tracking tracking.uri"
VALUES = [
    "",
    "0",
    "1e-3",
    "yes",
    "a",
    "~a/b",
    "[]",
    "[[1]]",
    "{}",
    "{1: 2}",
    "{low: 0, high: a}",
    ".nan",
    *SECRETS,
]


@hypothesis.settings(max_examples=200, derandomize=True, deadline=None, database=None)
@hypothesis.given(st.sampled_from(KEYS.split()), st.sampled_from(VALUES))
def test_arbitrary_value_parses_or_reports_line_without_password(load_text, key, value):
    parts = key.split(".")
    result = load_text("\n".join(f"{'  ' * depth}{part}:" for depth, part in enumerate(parts)) + f" {value}")
    if isinstance(result, str):
        assert re.fullmatch(rf"FILE:{2 + len(parts)}: .+", result)
        assert "s3cret" not in result


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_example_files_use_channel_measure(example):
    assert read_settings(example, INPUTS).prune.measure == "channels"


def test_settings_page_matches_rendered_reference():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == render_settings_reference()


def test_size_limit_alone_lowers_the_default_ratio_bound():
    def get_ratio(overrides):
        return read_settings(None, {"model": "m", "data": "d", **overrides}).get_search_dimensions()["ratio"]

    assert get_ratio({"limits.max_latency_ms": 5}) == {"low": 0.1, "high": 0.95}
    assert get_ratio({"limits.max_latency_ms": 5, "limits.max_map_drop": 0.02}) == {"low": 0.3, "high": 0.95}
    assert get_ratio({"limits.max_latency_ms": 5, "prune.ratio": 0.4}) == 0.4
