"""Configs are read as their writers mean them."""

from pathlib import Path

import pytest

import gigatrain
from gigatrain.config.files import as_yaml, load_config
from gigatrain.config.spec import portable_settings

ROOT = Path(__file__).parents[2]
LEAST = "task: classification\ndata: slides.csv\n"


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "run.yaml", overrides)


def test_the_least_config(tmp_path):
    config = load(tmp_path, LEAST + "train:\n")
    assert config.data.table == tmp_path / "slides.csv"
    assert config.output == Path.cwd() / "runs" / "run"
    assert (config.model.pretrained, config.model.batchnorm) == (True, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_scalars_and_windows_files(encoding, tmp_path):
    text = (
        "task: classification\ndata:\n  table: tables\\é.csv\n  label: no\n  patient: 0012\n"
        "model: {name: tiny, pretrained: no, args: {a: 1e-2, b: on}}\ntrain: {lr: 1e-4, epochs: 012}\n"
    )
    config = load(tmp_path, text.replace("\n", "\r\n"), encoding=encoding)
    assert (config.data.table, config.data.label, config.data.patient) == (
        tmp_path / "tables/é.csv",
        "no",
        "0012",
    )
    assert (config.train.lr, config.train.epochs) == (1e-4, 12)
    assert (config.model.args, config.model.batchnorm) == ({"a": 0.01, "b": "on"}, None)


def test_a_config_copied_from_a_web_page(tmp_path):
    text = LEAST + "train:\n  epochs: 3\n"
    assert load(tmp_path, text.replace(" ", "\xa0")) == load(tmp_path, text)


def test_code_in_an_override_is_looked_for_in_the_current_folder(tmp_path):
    config = load(tmp_path, LEAST, "model.pooling=pool.py:make", "train.loss=loss.py:make")
    assert config.model.pooling == f"{Path.cwd() / 'pool.py'}:make"
    assert config.train.loss == f"{Path.cwd() / 'loss.py'}:make"


def test_overrides(tmp_path):
    given = "data.mpp=2", "data.image={id}.svs", "memory.scratch=false", "output=here", "model=tiny"
    config = load(tmp_path, LEAST, *given)
    assert (config.data.table, config.data.mpp, config.data.image) == (
        tmp_path / "slides.csv",
        2,
        "{id}.svs",
    )
    assert (config.memory.scratch, config.output, config.model.name) == (
        False,
        Path.cwd() / "here",
        "tiny",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "train: {epoch: 3}", "unknown key 'train.epoch'. Did you mean 'train.epochs'"),
        (LEAST + "lr: 0.1", "Did you mean 'train.lr'"),
        ("task: classification\ndta: a.csv", "Did you mean 'data'"),
        (LEAST + "data: other.csv", "line 3: the key 'data' is there twice"),
        (LEAST + "train:\n\tlr: 1", "line 4.*Indent with spaces"),
        (LEAST + "train: {epochs: many}", "'train.epochs' cannot be 'many'"),
        (LEAST + "train: {lr: true}", "'train.lr' cannot be True"),
        (LEAST + "memory: {device: 24}", "Add a unit"),
        (LEAST + "memory: {device: lots}", "not a memory size"),
        (LEAST + "model: {name: tiny, pretrained: true}", "no published weights"),
        (
            LEAST.replace("classification", "regression") + "train: {class_weights: {a: 2}}",
            "class_weights would do nothing",
        ),
        (LEAST[:-11] + "{table: a.csv, augment: {rotat: 5}}", "Did you mean 'data.augment.rotate'"),
        (LEAST[:-11] + "{table: a.csv, augment: {scale: 5}}", "'data.augment.scale' cannot be 5"),
        (LEAST[:-11] + "{table: a.csv, patient_pattern: '('}", "no regular expression"),
        (
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "aliases",
        ),
        ("a: &a [*a]", "aliases"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("task: classification", "'data' is missing"),
        ("", "holds no settings"),
    ],
    ids=lambda text: text[-30:],
)
def test_mistakes_name_the_file_and_the_fix(text, message, tmp_path):
    with pytest.raises(gigatrain.Error, match=f"run.yaml.*{message}"):
        load(tmp_path, text)


def test_a_saved_config_reads_back_the_same(tmp_path):
    config = load(
        tmp_path,
        LEAST + "model: {name: 'nets/a.py:make', args: {a: '1e3'}}",
        "data.label=1e5",
        "data.spacing=[1,2]",
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    saved = load(elsewhere, as_yaml(portable_settings(config, elsewhere)))
    assert saved.model_dump() == config.model_dump()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_the_example_configs_are_valid(path):
    assert f"task: {load_config(path).task}" in path.read_text()
