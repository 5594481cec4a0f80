"""Edits to the parameters cell of the committed notebooks. Nothing is trained except in the last test."""

import re
import sys

import nbformat
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from traitlets.config import Config

from rcl_core import RclError
from rcl_core.config import resolve_settings
from rcl_core.pipeline.unused_settings import find_unused_settings
from rcl_core.registry import list_method_names
from rcl_core.schema import flatten_mapping
from rcl_core.training.trainer import Trainer
from tests.helpers import CPU_CONTEXT, ROOT, TINY_SETTINGS
from tests.studies import register_external_method

NOTEBOOK_NAMES = sorted(file.stem for file in (ROOT / "notebooks").glob("[0-9]*.ipynb"))


def read_setup_cells(name):
    """Return the cell above the parameters cell, the parameters cell and the cell below it."""
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells
    index = next(index for index, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", ()))
    return cells[index - 1 : index + 2]


class NotebookSession:
    def __init__(self, shell, name):
        self.shell = shell
        self.variables = shell.user_ns
        self.imports, self.parameters, setup = (cell.source for cell in read_setup_cells(name))
        self.setup = setup.partition("\nimport rcl_core")[0]  # the rest of that cell in 10_your_photos trains
        self.run_cell(self.imports)

    def run_cell(self, source, cell_id=None):
        self.shell.run_cell(source, store_history=True, cell_id=cell_id).raise_error()

    def run_with_lines(self, lines=""):
        self.run_cell(f"{self.parameters}\n{lines}")
        self.run_cell(self.setup)

    def get_overrides(self):
        return flatten_mapping(self.variables["overrides"])


@pytest.fixture
def external_method(monkeypatch):
    return register_external_method(monkeypatch)


@pytest.fixture
def open_notebook(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    main_module = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    yield lambda name="02_pretrain": NotebookSession(shell, name)
    shell.cleanup()
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main_module


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_misspelled_name_is_rejected_until_corrected(name, open_notebook):
    notebook = open_notebook(name)
    notebook.run_cell("my_variable = 1")
    for parameter in re.findall(r"^(\w+) = ", notebook.parameters, re.M):
        misspelled = parameter + parameter[-1]
        with pytest.raises(RclError, match=f"'{misspelled}'. Did you mean '{parameter}'"):
            notebook.run_cell(notebook.parameters.replace(f"\n{parameter} = ", f"\n{misspelled} = "))
        with pytest.raises(RclError, match=f"Did you mean '{parameter}'"):
            notebook.run_cell(notebook.setup)
    notebook.run_with_lines()
    assert notebook.variables["my_variable"] == 1


@pytest.mark.parametrize(
    "name", ["02_pretrain", "03_evaluate", "05_finetune", "06_score", "07_drift", "10_your_photos"]
)
def test_dotted_setting_applies_on_any_line_until_deleted(name, open_notebook):
    notebook = open_notebook(name)
    lines = notebook.parameters.splitlines()
    for index in range(len(lines) + 1):
        notebook.run_cell("\n".join([*lines[:index], f"train.epochs = {index + 1}", *lines[index:]]))
        notebook.run_cell(notebook.setup)
        assert notebook.get_overrides() == {"train.epochs": index + 1}
    notebook.run_with_lines()
    assert notebook.get_overrides() == {}


@pytest.mark.parametrize(
    ("name", "line", "expected_message"),
    [
        ("02_pretrain", 'methd = "mocov3"', "'methd'. Did you mean 'method'"),
        ("02_pretrain", "trian.epochs = 2", "group 'trian'. Did you mean 'train'"),
        ("02_pretrain", "train.epoch = 2", "Did you mean 'train.epochs'"),
        ("02_pretrain", "lr = 0.1", "'lr'.*train.lr"),
        ("02_pretrain", "train.model.depth = 2", "'train.model.depth'. Did you mean 'model.depth'"),
        ("02_pretrain", "train = 2", "takes a dict of settings, not 2"),
        ("02_pretrain", 'train = {"epoch": 2}', "Did you mean 'train.epochs'"),
        ("05_finetune", "model.depth = 2", "model.depth: this notebook's groups are train, augment"),
        ("01_data", "train.epochs = 2", "takes only profile, outputs"),
        ("02_pretrain", 'outputs = "pipline"', "Did you mean 'pipeline'"),
        ("02_pretrain", "objective.koleo = 1", "objective.koleo has no effect with method='rcl'"),
        ("02_pretrain", "stream.phases = 3", "no effect with stream.kind='shuffled'"),
        ("02_pretrain", "memory.size = 9", "no effect with memory.replay=0"),
        ("02_pretrain", "train.epochs = 2; train.steps = 9", "train.epochs has no effect with train.steps=9"),
        ("03_evaluate", 'method = "pixels"; model.depth = 3', "model.depth has no effect with method='pixels'"),
        ("03_evaluate", 'method = "random"; train.lr = 1', "train.lr has no effect with method='random'"),
        ("05_finetune", "augment.solarise = 0", "no effect with method='finetune'"),
        ("07_drift", 'stream.kind = "gradual"', "stream.kind has no effect with the stream 'sudden'"),
    ],
)
def test_invalid_parameter_error_names_cause(name, line, expected_message, open_notebook):
    with pytest.raises(RclError, match=expected_message):
        open_notebook(name).run_with_lines(line)


def test_architecture_override_that_conflicts_with_weights_is_rejected(open_notebook, finished_run):
    notebook = open_notebook()
    notebook.run_with_lines(f"model.weights = {str(finished_run)!r}; model.depth = {TINY_SETTINGS['model.depth']}")
    with pytest.raises(RclError, match=r"model\.depth has no effect with model\.weights"):
        notebook.run_with_lines(f"model.weights = {str(finished_run)!r}; model.depth = 5")


def test_setting_read_by_one_of_several_methods_is_accepted(open_notebook):
    notebook = open_notebook("07_drift")
    notebook.run_with_lines("memory.size = 9")  # only rcl_plus replays
    assert notebook.get_overrides() == {"memory.size": 9}


def test_declared_objective_setting_is_accepted(open_notebook, external_method):
    notebook = open_notebook()
    notebook.run_with_lines(f"method = {external_method.name!r}; objective.loss_scale = 3")
    settings = notebook.variables["runner"].config.resolve_settings(notebook.variables["job"])
    assert settings.objective.loss_scale == 3


@pytest.mark.parametrize("method", ["simclr", "random"])
def test_objective_setting_of_another_method_is_rejected(method, open_notebook, external_method):
    with pytest.raises(RclError, match=f"objective.loss_scale has no effect with method='{method}'"):
        open_notebook("03_evaluate").run_with_lines(f"method = {method!r}; objective.loss_scale = 3")


def test_dict_merges_with_dotted_settings(open_notebook):
    notebook = open_notebook()
    notebook.run_with_lines('train.lr = 0.1\ntrain = {key: 8 for key in ["window"]}\ntrain.epochs = 2')
    assert notebook.get_overrides() == {"train.lr": 0.1, "train.window": 8, "train.epochs": 2}


def test_your_photos_accepts_comparison_groups(open_notebook):
    notebook = open_notebook("10_your_photos")
    notebook.run_with_lines('stream.kind = "time"; memory.replay = 0.5; data.samples = 0')
    assert notebook.get_overrides() == {"stream.kind": "time", "memory.replay": 0.5, "data.samples": 0}


def test_deleted_parameter_does_not_keep_previous_value(open_notebook):
    notebook = open_notebook()
    notebook.run_with_lines()
    notebook.run_cell(notebook.parameters.replace('method = "rcl"', ""))
    with pytest.raises(RclError, match="must assign 'method'"):
        notebook.run_cell(notebook.setup)


def test_overwritten_value_is_logged(open_notebook, capsys):
    notebook = open_notebook()
    notebook.run_cell(f'method = "mocov3"\n{notebook.parameters}')
    assert "method is assigned 2 times. The last value is used: 'rcl'." in capsys.readouterr().out


def test_deleting_marker_comment_does_not_disable_check(open_notebook):
    notebook = open_notebook()
    unmarked = notebook.parameters.partition("\n")[2] + '\nmethd = "mocov3"'
    notebook.run_cell(unmarked, "cell-2")
    with pytest.raises(RclError, match="must contain the comment"):
        notebook.run_cell(notebook.setup)
    notebook.run_cell(notebook.parameters, "cell-2")
    with pytest.raises(RclError, match="Did you mean 'method'"):
        notebook.run_cell(unmarked, "cell-2")


def test_rerunning_first_cell_replaces_hooks(open_notebook):
    notebook = open_notebook()
    notebook.run_cell(notebook.imports)
    notebook.run_with_lines("train.epochs = 2")
    assert notebook.get_overrides() == {"train.epochs": 2}


def test_real_kernel_rejects_typo_until_corrected(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    imports, parameters, setup = (cell.source for cell in read_setup_cells("02_pretrain"))
    corrected = parameters.replace("\ntrain = ", "\ntrain.epochs = 2\ntrain = ") + '\nmethod = "mocov3"'
    result = "print(job.method, runner.config.resolve_settings(job).train.epochs)"
    sources = [imports, parameters + '\nmethd = "mocov3"', setup, "my_variable = 1", corrected, setup, result]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    config = Config({"KernelManager": {"transport": "ipc", "ip": str(tmp_path / "kernel")}})
    NotebookClient(notebook, kernel_name="python3", allow_errors=True, config=config).execute(cwd=ROOT)
    expected_traceback = ["ParameterError: Unknown parameter 'methd'. Did you mean 'method'?"]
    assert notebook.cells[1].outputs[0].traceback == expected_traceback
    assert "methd" in notebook.cells[2].outputs[0].evalue
    assert notebook.cells[-1].outputs[0].text == "mocov3 2.0\n"


# A notebook's overrides do not apply to second-stage methods.
@pytest.mark.parametrize("method", list_method_names("pretraining", "finetuning", "scratch"))
def test_unused_settings_do_not_change_trained_weights(method, images):
    def train_two_steps(settings):
        trainer = Trainer(images, settings, CPU_CONTEXT)
        trainer.step()
        trainer.step()
        return trainer.method.get_export_model().state_dict()

    settings = resolve_settings(TINY_SETTINGS, {"method": method, "train.chunk": 16, "train.warmup": 0})
    values = flatten_mapping(settings.model_dump())
    changed_values = {}
    for key in find_unused_settings(settings):
        value = values[key] or 4
        changed_values[key] = value // 2 if isinstance(value, int) else value / 2
    changed_settings = resolve_settings(values | changed_values)
    torch.testing.assert_close(train_two_steps(changed_settings), train_two_steps(settings), rtol=0, atol=0)
