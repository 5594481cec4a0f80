"""Every benchmark section runs at a tiny size and produces its table's columns. No time is recorded or asserted."""

import sys
from dataclasses import replace
from unittest import mock

import click
import pandas as pd
import pytest
import timm
import torch

from benchmarks import (
    chunks,
    commands,
    cost,
    evaluation,
    gpu,
    harness,
    methods,
    scale,
    store,
    throughput,
    training,
    views,
    windows,
)
from benchmarks.images import CIFAR_PNG
from rcl_core import cli
from rcl_core.file_io import read_json
from tests.helpers import ROOT

TINY_BENCHMARK = throughput.ThroughputBenchmark(
    "vit_micro_half", window=4, warmup_steps=1, timed_steps=1, image_count=20
)


def get_recorded_columns(section):
    return list(read_json(ROOT / f"benchmarks/results/{section}.json")["rows"][0])


def assert_rows_match_recorded_columns(rows, section):
    assert rows
    for row in rows:
        assert list(row) == get_recorded_columns(section)


@pytest.fixture(autouse=True)
def run_benchmarks_in_process(monkeypatch):
    """Avoid subprocesses, DataLoader workers and compilation, each of which takes seconds to start."""

    def call_in_process(function, *arguments):
        return function(*arguments) | {"peak_memory_gb": 1.0}

    monkeypatch.setattr(harness, "_call_in_subprocess", call_in_process)
    monkeypatch.setattr(harness, "_CPU_MATMUL_SIZE", 8)
    monkeypatch.setattr(harness, "gc", mock.Mock())
    monkeypatch.setattr(throughput, "MAX_WORKER_COUNT", 0)
    # The baseline changes this global setting; monkeypatch restores it.
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", timm.layers.config._USE_FUSED_ATTN)
    monkeypatch.chdir(ROOT)
    with torch.compiler.set_stance("force_eager"):
        yield


def test_training_section_columns():
    assert_rows_match_recorded_columns(training.measure_rows([TINY_BENCHMARK]), "training")


def test_methods_section_columns():
    benchmark = replace(TINY_BENCHMARK, preset="vit_mini_half", window=2)  # block masks need a larger patch grid
    assert_rows_match_recorded_columns(methods.measure_rows(benchmark), "methods")


def test_chunks_section_columns():
    assert_rows_match_recorded_columns(chunks.measure_rows({"4 in 2 chunks": (TINY_BENCHMARK, 2)}), "chunks")


def test_windows_section_columns():
    assert_rows_match_recorded_columns(windows.measure_rows([2]), "windows")


def test_views_section_columns():
    case = views.Case("vit_mini", CIFAR_PNG, image_count=4, chunk_size=2)
    assert_rows_match_recorded_columns(views.measure_rows({"32 px PNG": case}), "views")


def test_store_section_finds_generated_duplicates():
    (row,) = store.measure_rows([20], tile_count=100)
    assert row["near-duplicates found"] == "4 of 4"
    assert_rows_match_recorded_columns([row], "store")


def test_evaluation_section_columns(monkeypatch):
    monkeypatch.setattr(evaluation, "QUERY_COUNT", 30)
    monkeypatch.setitem(sys.modules, "umap", mock.Mock())  # importing it compiles for about a minute
    file_arguments = {
        evaluation.prepare_file_listing: (4,),
        evaluation.prepare_exif_reading: (4,),
        evaluation.prepare_embedding: ("vit_micro_half", 4, CIFAR_PNG),
    }
    feature_arguments = (60, 8, 3)
    cases = {
        case.prepare.__name__: case._replace(arguments=file_arguments.get(case.prepare, feature_arguments))
        for case in evaluation.CASES.values()
    }
    assert_rows_match_recorded_columns(evaluation.measure_rows(cases), "evaluation")


def test_scale_section_columns():
    size = scale.ProblemSize(train_count=60, test_count=30, feature_dim=8, class_count=3)
    assert_rows_match_recorded_columns(scale.measure_rows(size), "scale")


def test_cost_section_columns():
    table = cost.build_cost_table("quick", train_count=1000)
    assert list(table.columns) == list(pd.read_csv(cost.COST_FILE).columns)


def test_commands_section_columns(monkeypatch):
    monkeypatch.setattr(commands, "subprocess", mock.Mock())
    assert_rows_match_recorded_columns(commands.measure_rows(train_count=1, test_count=1), "commands")


def test_commands_section_notebooks_exist():
    for notebook in commands.NOTEBOOKS.values():
        assert (ROOT / notebook).exists()


def test_commands_section_arguments_parse():
    for program, name, *arguments in commands.STANDALONE_COMMANDS.values():
        if program == "rcl" and name != "--help":
            command = cli.main.commands[name]
            command.make_parser(click.Context(command)).parse_args(arguments)  # raises on an unknown option


def test_gpu_section_records_table_after_each_row(monkeypatch):
    record_table = mock.Mock()
    monkeypatch.setattr(gpu, "record_table", record_table)
    gpu.measure_and_record_rows([replace(case, benchmark=TINY_BENCHMARK) for case in gpu.CASES])
    tables = [call.args[1] for call in record_table.call_args_list]
    assert [len(rows) for rows in tables] == [1, 2, 3, 4, 5, 6]
    assert_rows_match_recorded_columns(tables[-1], "training")
