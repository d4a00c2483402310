"""Help, arguments, `info` and `check`."""

import os

import pytest
from cli_support import TROUBLE, USAGE, refusal, run, run_json


@pytest.mark.parametrize("command", ["info", "inspect", "check", "bench"])
def test_help_names_each_command_and_gives_examples(command):
    assert f"\n  {command} " in run("--help").stdout
    assert f"examples:\n  nibblas {command}" in run(command, "--help").stdout
    assert run("help", command).stdout == run(command, "-h").stdout


def test_no_command_is_a_usage_error():
    assert "usage:" in run(status=USAGE).stderr


@pytest.mark.parametrize(
    ("arguments", "quoted"),
    [
        ("frobnicate", '"frobnicate"'),
        ("info --colour", '"--colour"'),
        ("info -xy", '"-x"'),
        ("info --rows 4", '"--rows"'),
        ("info extra", '"extra"'),
        ("info --isa sparc", "sparc"),
        ("inspect", "PATH"),
        ("inspect one two", '"two"'),
        ("check --format int5", "int5"),
        ("bench --format", '"--format"'),
        ("bench --format mxfp4,int4-g20", "int4-g20"),
        ("bench --rounding up", "up"),
        ("bench --format mxfp4,nvfp4 --rounding ceil", "nvfp4"),
        ("bench --rows 1,0", '"0"'),
        ("bench --rows 1,,2", '""'),
        ("bench --rows 99999999999999999999", '"99999999999999999999"'),
        ("bench --rows " + "1," * 64 + "1", "more than 64"),
        ("bench --threads -1", '"-1"'),
        ("bench --shape 64", '"64"'),
        ("bench --shape 64x64x2", '"64x2"'),
        ("bench --shape 1x16777217", "16777217"),
        ("bench --precision exact", '"exact"'),
        ("bench --dtype f64", '"f64"'),
        ("bench --experts 2 --top-k 3", "--top-k 3"),
        ("bench model --shape 64x64", "--shape"),
    ],
    ids=lambda value: value[:45],
)
def test_bad_arguments_are_quoted(arguments, quoted):
    assert quoted in refusal(*arguments.split(), status=USAGE)


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        assert "cannot write" in run("info", stdout=full, status=TROUBLE).stderr


def test_info_agrees_with_itself_and_with_the_formats():
    info = run_json("info")
    assert run("--version").stdout == f"nibblas {info['version']}\n"
    assert info["isas"][0] == "portable"
    assert 1 <= info["threads"] <= len(os.sched_getaffinity(0))
    formats = {entry["name"]: entry for entry in info["formats"]}
    assert formats["nvfp4"] == {
        "name": "nvfp4",
        "element": "e2m1",
        "bits": 4,
        "scale": "e4m3",
        "zero": None,
        "block_rows": 1,
        "block_columns": 16,
        "global_scale": True,
    }
    text = run("info").stdout
    assert "e4m3, float scale per 128 x 128" in text
    assert all(name in text for name in [*formats, *info["isas"]])


def test_the_tier_follows_the_option_and_then_the_environment():
    environment = os.environ | {"NIBBLAS_ISA": "portable"}
    assert run_json("info", env=environment)["isa"] == "portable"
    for isa in run_json("info")["isas"]:
        assert run_json("info", "--isa", isa, env=environment)["isa"] == isa


def test_check_passes_on_every_tier_with_an_uncommon_group_and_thread_count():
    isas = run_json("info")["isas"]
    report = run_json("check", "--format", "uint4-g48", "--threads", 3, "--isa", isas[-1])
    assert report["passed"]
    assert [result["isa"] for result in report["results"]] == isas
    for result in report["results"]:
        assert result["comparisons"] > 100
        assert all(0 < share < 1 for share in result["worst_error_over_promise"].values())
