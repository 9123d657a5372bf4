import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slimcore.config.yaml_loader import MAX_FILE_MIB, read_mapping
from slimcore.errors import SlimError

FAST_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def load_yaml(tmp_path_factory):
    file = tmp_path_factory.mktemp("yaml") / "a.yaml"

    def load_yaml(text):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_mapping(file)

    return load_yaml


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffa: 1\r\nb: [2]\r\n", {"a": 1, "b": [2]}),
        ("# nothing", {}),
        ("a: [1e-3, 5E+2, 1.5e3, -0.5, 1_000, '1e-3']", {"a": [0.001, 500, 1500, -0.5, 1000, "1e-3"]}),
        ("a: [2024-13-45, 12:30, 010]", {"a": ["2024-13-45", "12:30", "010"]}),
        ("a: [no, True, null, None]", {"a": [False, True, None, "None"]}),
        ("names: {0: no, 1: 007}\non: 1", {"names": {0: "no", 1: "007"}, "on": 1}),
        ("a: &x {k: 1, j: 2}\nb: {<<: *x, k: 3}", {"a": {"k": 1, "j": 2}, "b": {"k": 3, "j": 2}}),
    ],
)
def test_read_mapping_parses_values(load_yaml, text, expected):
    assert load_yaml(text) == expected


@pytest.mark.parametrize(
    "line",
    [
        "uri: x: hunter2",
        "\turi: hunter2",
        "uri: 'hunter2\nb: 1",
        'uri: "C:\\hunter2"',
        "uri: *hunter2",
        "uri: !hunter2 x",
        "uri: !!python/name:hunter2 x",
        "uri: hunter2\0",
        "a: hunter2",
        "b: {hunter2: 1, hunter2: 2}",
        "[hunter2]: 1",
        "uri: &x [hunter2, *x]",
        "uri: " + "[" * 40 + "hunter2" + "]" * 40,
    ],
)
def test_error_reports_line_without_its_content(load_yaml, line):
    with pytest.raises(SlimError, match=r"^[^\n]*a\.yaml:2: [^\n]*$") as error:
        load_yaml(f"a: 船船\n{line}\n")
    assert "hunter2" not in str(error.value)
    assert error.value.__context__ is None or error.value.__suppress_context__


@pytest.mark.parametrize("text", ["a:\n\tb: 1", "a: 1\nb:\xa02\nc: 3"])
def test_error_identifies_tab_and_no_break_space(load_yaml, text):
    with pytest.raises(SlimError, match="Line 2 has a tab or a no-break space"):
        load_yaml(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\na: 1\n```", "Markdown"),
        *((f"a: 1\nb{colon}2\nc: 3", "Line 2 needs") for colon in ":\uff1a="),
    ],
)
def test_error_identifies_common_syntax_mistakes(load_yaml, text, cause):
    with pytest.raises(SlimError, match=cause):
        load_yaml(text)


def test_non_mapping_and_missing_files_are_rejected(load_yaml, tmp_path):
    with pytest.raises(SlimError, match="key: value"):
        load_yaml("model:best.pt")
    with pytest.raises(SlimError, match="cannot be read"):
        read_mapping(tmp_path / "missing.yaml")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 500_000, "nest"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "aliases"),
        ("a: [" + "1," * 900_000 + "]", "values"),
        ("#" * (MAX_FILE_MIB << 20) + "\n", "limit"),
    ],
    ids=["nesting", "aliases", "values", "size"],
)
def test_oversized_yaml_is_rejected_within_resource_limits(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    code = (
        "import resource as r, sys, pathlib; from slimcore.config.yaml_loader import read_mapping;"
        "r.setrlimit(r.RLIMIT_AS, (300 << 20,) * 2); r.setrlimit(r.RLIMIT_CPU, (10, 10));"
        "read_mapping(pathlib.Path(sys.argv[1]))"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "a.yaml"], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("slimcore.errors.SlimError")
    assert cause in last_line.rpartition("a.yaml")[2]


SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(allow_nan=False)
KEYS = st.text("abc :#船", max_size=4)
VALUES = st.recursive(SCALARS | KEYS, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=6)


@FAST_SETTINGS
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_dumped_yaml_round_trips(load_yaml, values):
    assert load_yaml(yaml.safe_dump(values, allow_unicode=True)) == values


TOKENS = [
    "a: ",
    "names: ",
    "\n",
    "  ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    "&x ",
    "*x",
    "<<: ",
    "!!int ",
    "!!map ",
    "1",
]


@FAST_SETTINGS
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join) | st.binary())
def test_arbitrary_text_returns_mapping_or_one_line_error(load_yaml, text):
    try:
        is_valid = isinstance(load_yaml(text), dict)
    except SlimError as error:
        is_valid = len(str(error).splitlines()) == 1
    assert is_valid


@pytest.mark.parametrize(("text", "encoding"), [("données", "cp1252"), ("数据", "gbk")])
def test_non_utf8_text_is_accepted_only_in_comments(load_yaml, text, encoding):
    assert load_yaml(f"# {text}\nnames: [a]  # {text}\nnc: 1".encode(encoding)) == {"names": ["a"], "nc": 1}
    with pytest.raises(SlimError, match=":2: this is not UTF-8"):
        load_yaml(f"nc: 1\nnames: [{text}]".encode(encoding))
    with pytest.raises(SlimError, match=r":1: .*UTF-16"):
        load_yaml(f"nc: 1\nnames: [{text}]".encode("utf-16"))
