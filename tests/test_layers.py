"""The import rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "rcl_core"
LAYERS = ["base", "data", "models", "metrics", "methods", "training", "evaluation", "api", "study", "reporting"]
LAYERS += ["pipeline", "cli"]
MODULES = sorted(path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py"))


def get_layer(module_name):
    name = module_name.partition(".")[0].replace("__main__", "cli")
    return name if name in LAYERS else "base"


def list_imports(module):
    """Return what `module` imports at any depth: "torch", or "rcl_core.data.store.ImageDataset"."""
    names = []
    for node in ast.walk(ast.parse((PACKAGE / module).with_suffix(".py").read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_internal_imports(module):
    return [name.removeprefix("rcl_core.") for name in list_imports(module) if name.startswith("rcl_core.")]


def list_loaded_modules(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.split()


def test_every_package_is_a_layer():
    assert {module.parts[0] for module in MODULES if len(module.parts) > 1} <= set(LAYERS)


def test_no_module_imports_from_a_later_layer():
    violations = [
        f"{module} imports {name}"
        for module in MODULES
        for name in list_internal_imports(module)
        if LAYERS.index(get_layer(name)) > LAYERS.index(get_layer(module.parts[0]))
        and (module.as_posix(), get_layer(name)) != ("pipeline/__main__", "cli")  # a second command line
    ]
    assert violations == []


def test_reporting_imports_only_base_modules_and_the_study_configuration():
    violations = [
        f"{module} imports {name}"
        for module in MODULES
        if module.parts[0] == "reporting"
        for name in list_internal_imports(module)
        if get_layer(name) not in ("base", "reporting") and not re.match(r"study\.(spec|params|job)\.", name)
    ]
    assert violations == []


def test_reporting_does_not_load_torch():
    names = [".".join(module.parts) for module in MODULES if module.parts[0] == "reporting"]
    assert "torch" not in list_loaded_modules("\n".join(f"import rcl_core.{name}" for name in names))


def test_core_functions_load_no_study_pipeline_or_reporting():
    code = "from rcl_core import embed, evaluate, predict, pretrain\nimport rcl_core.training.loop"
    excluded = r"rcl_core\.(study|pipeline|reporting)|(dvc|papermill|nbformat|IPython|matplotlib|umap|lightly)$"
    assert [name for name in list_loaded_modules(code) if re.match(excluded, name)] == []


@pytest.mark.parametrize("layer", ["training", "evaluation", "study", "reporting", "pipeline"])
def test_layer_does_not_access_the_vit(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert not re.search(r"\.vit\b|VisionTransformer|ViTBackbone", path.read_text()), path
