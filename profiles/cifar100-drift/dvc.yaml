# Generated from the dvc.yaml in the project's root by `make profiles`. Do not edit.
stages:
  prepare:
    wdir: ${root}
    always_changed: true
    cmd: python -m rcl_core.pipeline prepare ${params_file}
    outs:
    - ${work}/stamps: {cache: false}
  data:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 01_data ${work}/notebooks/data.ipynb
    deps: ['${work}/stamps/data.json', '${work}/stamps/views.json']
    outs:
    - ${work}/notebooks/data.ipynb
    - ${reports}/results/data: {cache: false}
  pretrain:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 02_pretrain ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
      method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: &id001 ['${work}/stamps/${key}.json']
    outs:
    - ${work}/models/${key}
    - ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
    - &id002
      ${reports}/results/training/${key}/run.json: {cache: false}
    - &id003
      ${reports}/results/training/${key}/metrics.json: {cache: false}
    - ${reports}/results/training/${key}/curves.csv: {cache: false}
    matrix:
      method: ${methods}
      data: [long_tailed]
      preset: ['${preset}']
      seed: ${seeds}
  pretrain_balanced:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 02_pretrain ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
      method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id001
    outs:
    - ${work}/models/${key}
    - ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
    - *id002
    - *id003
    - ${reports}/results/training/${key}/curves.csv: {cache: false}
    matrix:
      method: ${balanced_methods}
      data: [balanced]
      preset: ['${preset}']
      seed: ${seeds}
  pretrain_streams:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 02_pretrain ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
      method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id001
    outs:
    - ${work}/models/${key}
    - ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
    - *id002
    - *id003
    - ${reports}/results/training/${key}/curves.csv: {cache: false}
    matrix:
      method: ${stream_methods}
      data: ${streams}
      preset: ['${preset}']
      seed: ${seeds}
  pretrain_sizes:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 02_pretrain ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
      method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id001
    outs:
    - ${work}/models/${key}
    - ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
    - *id002
    - *id003
    - ${reports}/results/training/${key}/curves.csv: {cache: false}
    matrix:
      method: [rcl]
      data: [long_tailed]
      preset: ${sizes}
      seed: ${seeds}
  evaluate:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb method=${item.method}
      pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: &id004 ['${work}/stamps/evaluation.json', '${work}/stamps/data.json', '${work}/models/${key}']
    outs:
    - ${work}/notebooks/evaluate-${key}.ipynb
    - &id005
      ${reports}/results/frozen/${key}: {cache: false}
    matrix:
      method: ${methods}
      data: [long_tailed]
      preset: ['${preset}']
      seed: ${seeds}
  evaluate_balanced:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb method=${item.method}
      pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id004
    outs:
    - ${work}/notebooks/evaluate-${key}.ipynb
    - *id005
    matrix:
      method: ${balanced_methods}
      data: [balanced]
      preset: ['${preset}']
      seed: ${seeds}
  evaluate_streams:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb method=${item.method}
      pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id004
    outs:
    - ${work}/notebooks/evaluate-${key}.ipynb
    - *id005
    matrix:
      method: ${stream_methods}
      data: ${streams}
      preset: ['${preset}']
      seed: ${seeds}
  evaluate_reference:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb method=${item.method}
      pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: &id006 ['${work}/stamps/evaluation.json', '${work}/stamps/data.json', '${work}/stamps/${key}.json']
    outs:
    - ${work}/notebooks/evaluate-${key}.ipynb
    - *id005
    matrix:
      method: [random]
      data: [long_tailed]
      preset: ['${preset}']
      seed: ${seeds}
  evaluate_pixels:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb method=${item.method}
      pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
    deps: *id006
    outs:
    - ${work}/notebooks/evaluate-${key}.ipynb
    - *id005
    matrix:
      method: [pixels]
      data: [long_tailed]
      preset: ['${preset}']
      seed: ['${seeds[0]}']
  feature_space:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 04_feature_space ${work}/notebooks/feature_space.ipynb
    deps: ['${work}/stamps/evaluation.json', '${work}/stamps/data.json', '${work}/stamps/projections.json', '${work}/notebooks/pretrain/${seeds[0]}']
    outs:
    - ${work}/notebooks/feature_space.ipynb
    - ${reports}/results/feature_space: {cache: false}
  finetune:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 05_finetune ${work}/notebooks/finetune-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: &id007 ['${work}/stamps/${key}.json', '${work}/models/${item.method}-long_tailed-${item.preset}-${item.seed}/model.safetensors']
    outs: ['${work}/classifiers/${key}', '${work}/notebooks/finetune-${key}.ipynb']
    matrix:
      method: ${methods}
      recipe: ${recipes}
      preset: ['${preset}']
      seed: ${seeds}
  finetune_sizes:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 05_finetune ${work}/notebooks/finetune-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: *id007
    outs: ['${work}/classifiers/${key}', '${work}/notebooks/finetune-${key}.ipynb']
    matrix:
      method: [rcl]
      recipe: [finetune]
      preset: ${sizes}
      seed: ${seeds}
  from_scratch:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 05_finetune ${work}/notebooks/finetune-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: ['${work}/stamps/${key}.json']
    outs: ['${work}/classifiers/${key}', '${work}/notebooks/finetune-${key}.ipynb']
    matrix:
      method: [random]
      recipe: ${from_scratch}
      preset: ['${preset}']
      seed: ${seeds}
  score:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 06_score ${work}/notebooks/score-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: &id008 ['${work}/stamps/evaluation.json', '${work}/stamps/data.json', '${work}/classifiers/${key}']
    outs:
    - ${work}/notebooks/score-${key}.ipynb
    - &id009
      ${reports}/results/classifiers/${key}: {cache: false}
    matrix:
      method: ${methods}
      recipe: ${recipes}
      preset: ['${preset}']
      seed: ${seeds}
  score_sizes:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 06_score ${work}/notebooks/score-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: *id008
    outs:
    - ${work}/notebooks/score-${key}.ipynb
    - *id009
    matrix:
      method: [rcl]
      recipe: [finetune]
      preset: ${sizes}
      seed: ${seeds}
  score_from_scratch:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 06_score ${work}/notebooks/score-${key}.ipynb method=${item.method}
      recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
    deps: *id008
    outs:
    - ${work}/notebooks/score-${key}.ipynb
    - *id009
    matrix:
      method: [random]
      recipe: ${from_scratch}
      preset: ['${preset}']
      seed: ${seeds}
  report:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 09_report ${work}/notebooks/report.ipynb
    deps: ['${work}/stamps/study.json', '${reports}/results', notebooks/09_report.ipynb, notebooks/11_comparison_report.ipynb,
      rcl_core/pipeline/dvc_metrics.py, rcl_core/reporting]
    outs:
    - ${work}/notebooks/report.ipynb
    - ${reports}/README.md: {cache: false}
    - ${reports}/results.csv: {cache: false}
    - ${reports}/figures: {cache: false}
    - ${reports}/tables: {cache: false}
    - ${reports}/metrics.json: {cache: false}
