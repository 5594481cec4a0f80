"""Notebook parameters, checked in JupyterLab and under papermill, which only warns about a misspelled name.

The cell above the parameters cell calls `declare_parameters`, and the cell below it `check_parameters`. A kernel
is not sent a cell's tags, so the parameters cell is recognized by the comment `CELL_MARKER`.
"""

import ast
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from IPython.core.error import InputRejected
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from rcl_core.config import Settings, check_setting_key
from rcl_core.console import logger
from rcl_core.errors import RclError, format_unknown_name_error
from rcl_core.schema import get_schema_fields

# Every notebook imports this module first. The warning, from timm's hub client, concerns unused progress widgets.
warnings.filterwarnings("ignore", "IProgress not found")

CELL_MARKER = "# Parameters cell"
_PAPERMILL_HEADER = "# Parameters\n"
_COMPARISON_KEYS = ("data.samples", "data.near_duplicates", "classifier.prior")
_SETTING_KEYS = (*get_schema_fields(Settings), *_COMPARISON_KEYS)


class ParameterError(RclError, InputRejected):
    """An invalid parameter. IPython does not execute a cell whose AST transformer raises an `InputRejected`."""


class Overrides(dict[str, Any]):
    """A group of settings. `train.window = 128`, which `-p train.window 128` injects, sets an item."""

    __setattr__ = dict.__setitem__

    def __ior__(self, settings: Any) -> Self:  # type: ignore[override, misc]
        if not isinstance(settings, Mapping):
            raise ParameterError(f"A parameter group takes a dict of settings, not {settings!r}.")
        self.update(settings)
        return self


def declare_parameters(names: Sequence[str], groups: Sequence[str] = ()) -> None:
    """Declare what the notebook's parameters cell may assign, and check that cell whenever it is executed.

    Args:
        names: The variables that it must assign, such as "method".
        groups: The groups whose settings it may assign, such as "train" for `train.window = 128`.
    """
    shell = _get_shell()
    if previous := _find_checker(shell):
        previous.unregister_hooks()
    _ParameterChecker(shell, names, groups).register_hooks()


def check_parameters() -> dict[str, dict[str, Any]]:
    """Return the settings of each declared group. Raises unless the parameters cell's last execution succeeded."""
    checker = _find_checker(_get_shell())
    if checker is None:
        raise ParameterError("No parameters are declared. Run the notebook from its first cell.")
    return checker.collect_overrides()


def _get_shell() -> InteractiveShell:
    shell = get_ipython()
    if shell is None:
        raise ParameterError("Notebook parameters need IPython. Run the notebook in Jupyter or with papermill.")
    return shell


def _find_checker(shell: InteractiveShell) -> "_ParameterChecker | None":
    checkers = (transformer for transformer in shell.ast_transformers if isinstance(transformer, _ParameterChecker))
    return next(checkers, None)


class _ParameterChecker(ast.NodeTransformer):
    """IPython hooks for the parameters cell and for the cell that papermill injects after it."""

    def __init__(self, shell: InteractiveShell, names: Sequence[str], groups: Sequence[str]) -> None:
        self.shell = shell
        self.names = names
        self.groups = groups
        self.cell_id: str | None = None  # from JupyterLab; identifies the cell even if its marker is deleted
        self.running_cell: Literal["parameters", "injected"] | None = None
        self.errors = {"parameters": f"Run the parameters cell first. It must contain the comment {CELL_MARKER!r}."}

    def register_hooks(self) -> None:
        self.shell.events.register("pre_run_cell", self.begin_cell)
        self.shell.events.register("post_run_cell", self.end_cell)
        self.shell.ast_transformers.append(self)

    def unregister_hooks(self) -> None:
        self.shell.events.unregister("pre_run_cell", self.begin_cell)
        self.shell.events.unregister("post_run_cell", self.end_cell)
        self.shell.ast_transformers.remove(self)

    def begin_cell(self, info: ExecutionInfo) -> None:
        """Before the parameters cell, discard the values of its previous execution."""
        source = info.raw_cell or ""
        has_marker = any(line.startswith(CELL_MARKER) for line in source.splitlines())
        has_same_id = bool(info.cell_id) and info.cell_id == self.cell_id
        if has_marker or has_same_id:
            self.running_cell = "parameters"
            self.cell_id = info.cell_id
            self.errors.clear()
            for name in self.names:
                self.shell.user_ns.pop(name, None)
            for group in self.groups:
                self.shell.user_ns[group] = Overrides()
        elif source.startswith(_PAPERMILL_HEADER):
            self.running_cell = "injected"
            self.errors.pop("injected", None)

    def end_cell(self, result: ExecutionResult | None) -> None:
        if self.running_cell and result and not result.success:
            cause = result.error_before_exec or result.error_in_exec
            self.errors[self.running_cell] = f"The parameters cell failed. Correct it and run it again: {cause}"
        self.running_cell = None

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        """IPython's AST transformer interface. Validates the assignments before any of them is executed."""
        if self.running_cell:
            for target in _list_targets(cell):
                self._validate_target(target)
            self._report_duplicates(cell)
            cell.body = [self._rewrite_group_assignment(statement) for statement in cell.body]
        return cell

    def collect_overrides(self) -> dict[str, dict[str, Any]]:
        if self.errors:
            raise ParameterError("\n".join(self.errors.values()))
        namespace = self.shell.user_ns
        for name in self.names:
            if name not in namespace:
                raise ParameterError(f"The parameters cell must assign {name!r}.")
        for group in self.groups:
            if not isinstance(namespace.get(group), Mapping):
                raise ParameterError(f"The parameter group {group!r} was overwritten. Run the parameters cell again.")
        return {group: dict(namespace[group]) for group in self.groups}

    def _validate_target(self, target: str) -> None:
        if "." in target:
            self._validate_setting_key(target)
        elif target not in self.names and target not in self.groups:
            setting_keys = [key for key in _SETTING_KEYS if key.partition(".")[0] in self.groups]
            keys_with_same_name = [key for key in setting_keys if key.endswith(f".{target}")]
            suggestions = keys_with_same_name or [*self.names, *self.groups, *setting_keys]
            raise ParameterError(format_unknown_name_error("parameter", target, suggestions))

    def _validate_setting_key(self, key: str) -> None:
        if not self.groups:
            raise ParameterError(f"Cannot set {key}: this notebook takes only {', '.join(self.names)}.")
        group = key.partition(".")[0]
        if group not in self.groups:
            if any(valid_key.startswith(f"{group}.") for valid_key in _SETTING_KEYS):
                raise ParameterError(f"Cannot set {key}: this notebook's groups are {', '.join(self.groups)}.")
            raise ParameterError(format_unknown_name_error("parameter group", group, self.groups))
        try:
            check_setting_key(key, _COMPARISON_KEYS)
        except RclError as error:
            raise ParameterError(str(error)) from None

    def _report_duplicates(self, cell: ast.Module) -> None:
        """Log each repeated assignment, because a line added above the default's line has no effect."""
        assignments = [statement for statement in cell.body if isinstance(statement, ast.Assign)]
        counts = Counter(ast.unparse(assignment.targets[0]) for assignment in assignments)
        last_values = {ast.unparse(assignment.targets[0]): assignment.value for assignment in assignments}
        for target, count in counts.items():
            if count > 1 and target not in self.groups:
                logger.info(
                    f"{target} is assigned {count} times. The last value is used: {ast.unparse(last_values[target])}."
                )

    def _rewrite_group_assignment(self, statement: ast.stmt) -> ast.stmt:
        """`train = {...}` becomes `train |= {...}`, which keeps the dotted settings above and below it."""
        match statement:
            case ast.Assign(targets=[ast.Name() as target]) if target.id in self.groups:
                return ast.copy_location(ast.AugAssign(target, ast.BitOr(), statement.value), statement)
        return statement


def _list_targets(node: ast.AST) -> list[str]:
    """Return the variables and dotted names that `node` assigns in the notebook's global scope."""
    if isinstance(node, ast.comprehension | ast.FunctionDef | ast.ClassDef):
        return []
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return [ast.unparse(node)]
    return [target for child in ast.iter_child_nodes(node) for target in _list_targets(child)]
