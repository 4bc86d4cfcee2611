"""Job configs, and their copies in the parameters cells, the flags and the Python API."""

import ast
import inspect
import re
import shlex

import papermill
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import geep_nb
from geep_nb.cli.main import main
from geep_nb.cli.parameters import list_experiments
from geep_nb.config.flags import format_command, get_flag, parse_flags
from geep_nb.config.jobs import AuditConfig, DebiasConfig, get_config_class
from geep_nb.errors import InputError


@pytest.mark.parametrize("experiment", list_experiments())
def test_papermill_lists_every_parameter_of_the_config(experiment):
    actual = {
        name: (ast.literal_eval(parameter["default"]), parameter["help"])
        for name, parameter in papermill.inspect_notebook(list_experiments()[experiment]).items()
    }
    expected = {
        name: (None if field.is_required() else field.default, re.split(r"(?<=\.)\s", field.description)[0])
        for name, field in get_config_class(experiment).model_fields.items()
    }
    assert actual == expected


@pytest.mark.parametrize("experiment", list_experiments())
def test_help_lists_every_flag(experiment, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([experiment, "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert flags == [get_flag(name) for name in get_config_class(experiment).model_fields]


@pytest.mark.parametrize("experiment", ["debias", "audit", "apply"])
def test_function_keywords_match_the_config(experiment):
    function = getattr(geep_nb, experiment)
    parameters = inspect.signature(function).parameters
    fields = get_config_class(experiment).model_fields
    assert parameters.keys() == fields.keys()
    assert re.findall(r"^    (\w+): ", inspect.getdoc(function).split("Returns:")[0], re.MULTILINE) == list(parameters)
    for name, parameter in parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY:
            default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
            assert default == fields[name].default, name


def test_config_converts_papermill_strings():
    config = DebiasConfig(neutralize="false", dropout="yes", learning_rate="1e-5", steps="0", out=2024)
    assert config == DebiasConfig(neutralize=False, dropout=True, learning_rate=1e-5, steps=0, out="2024")
    config = AuditConfig(seeds="[3, 4]", benchmarks="['probe', 'probe', 'crows']", learning_rates=1e-5)
    assert (config.seeds, config.benchmarks, config.learning_rates) == ([3, 4], ["probe", "crows"], [1e-5])


def test_config_is_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        DebiasConfig().seed = 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 1.5),
        ("steps", True),
        ("steps", 2**60),
        ("batch_size", 0),
        ("seed", None),
        ("learning_rate", "inf"),
        ("row_rate", -1),
        ("model", " "),
        ("model", ["a"]),
        ("professions", [None]),
        ("neutralize", "maybe"),
        ("device", "tpu"),
        ("label_column", "label"),
    ],
)
def test_invalid_value_is_named(name, value):
    with pytest.raises(InputError, match=re.escape(f"{name}={value!r}")):
        DebiasConfig(**{name: value})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["debais"], "Did you mean debias?"),
        (["debias", "--stepz", "3"], "Did you mean steps?"),
        (["debias", "--batch_size=3"], "Did you mean batch-size?"),
        (["debias", "--steps", "-3"], "steps='-3'"),
        (["debias", "--learning-rate", "nan"], "learning_rate='nan'"),
        (["debias", "bert"], "follows no flag"),
        (["audit", "--seeds", "1,,2"], "seeds='1,,2'"),
        (["audit", "--peer", "inlp"], "'leace'"),
        (["apply", "--model", "bert"], "embeddings is required"),
    ],
)
def test_invalid_flag_exits_with_one_line(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert expected in line


@given(
    model=st.text(min_size=1).filter(lambda text: text.strip()),
    seeds=st.lists(st.integers(0, 10**6), min_size=1, max_size=3),
    learning_rates=st.lists(st.floats(1e-9, 1), min_size=1, max_size=3),
)
def test_formatted_command_parses_to_the_same_config(model, seeds, learning_rates):
    config = AuditConfig(model=f"./{model}", seeds=seeds, learning_rates=learning_rates)
    assert parse_flags("audit", AuditConfig, shlex.split(format_command("audit", config))[2:]) == config
