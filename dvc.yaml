# The stages of the default study. `make profiles` generates the dvc.yaml of each profile from this file.
# `prepare` writes a fingerprint for every other stage, each of which executes one notebook: see docs/pipeline.md.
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
    deps:
      - ${work}/stamps/data.json
      - ${work}/stamps/views.json
    outs:
      - ${work}/notebooks/data.ipynb
      - ${reports}/results/data: {cache: false}

  pretrain:
    matrix: {method: "${methods}", data: [long_tailed], preset: ["${preset}"], seed: "${seeds}"}
    <<: &pretrain
      wdir: ${root}
      cmd: >-
        exec python -m rcl_core.pipeline notebook ${params_file} 02_pretrain
        ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
        method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
      deps:
        - ${work}/stamps/${key}.json
      outs:
        - ${work}/models/${key}
        - ${work}/notebooks/pretrain/${item.seed}/${key}.ipynb
        - ${reports}/results/training/${key}/run.json: {cache: false}
        - ${reports}/results/training/${key}/metrics.json: {cache: false}
      plots:
        - ${reports}/results/training/${key}/curves.csv: {cache: false, x: step, y: loss}

  pretrain_balanced:
    matrix: {method: "${balanced_methods}", data: [balanced], preset: ["${preset}"], seed: "${seeds}"}
    <<: *pretrain

  pretrain_streams:
    matrix: {method: "${stream_methods}", data: "${streams}", preset: ["${preset}"], seed: "${seeds}"}
    <<: *pretrain

  pretrain_sizes:
    matrix: {method: [rcl], data: [long_tailed], preset: "${sizes}", seed: "${seeds}"}
    <<: *pretrain

  evaluate:
    matrix: {method: "${methods}", data: [long_tailed], preset: ["${preset}"], seed: "${seeds}"}
    <<: &evaluate
      wdir: ${root}
      cmd: >-
        exec python -m rcl_core.pipeline notebook ${params_file} 03_evaluate ${work}/notebooks/evaluate-${key}.ipynb
        method=${item.method} pretrain_data=${item.data} preset=${item.preset} seed=${item.seed}
      deps:
        - ${work}/stamps/evaluation.json
        - ${work}/stamps/data.json
        - ${work}/models/${key}
      outs:
        - ${work}/notebooks/evaluate-${key}.ipynb
        - ${reports}/results/frozen/${key}: {cache: false}

  evaluate_balanced:
    matrix: {method: "${balanced_methods}", data: [balanced], preset: ["${preset}"], seed: "${seeds}"}
    <<: *evaluate

  evaluate_streams:
    matrix: {method: "${stream_methods}", data: "${streams}", preset: ["${preset}"], seed: "${seeds}"}
    <<: *evaluate

  evaluate_reference:
    matrix: {method: [random], data: [long_tailed], preset: ["${preset}"], seed: "${seeds}"}
    <<: *evaluate
    deps: &reference
      - ${work}/stamps/evaluation.json
      - ${work}/stamps/data.json
      - ${work}/stamps/${key}.json

  evaluate_pixels:
    matrix: {method: [pixels], data: [long_tailed], preset: ["${preset}"], seed: ["${seeds[0]}"]}
    <<: *evaluate
    deps: *reference

  feature_space:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 04_feature_space ${work}/notebooks/feature_space.ipynb
    deps:
      - ${work}/stamps/evaluation.json
      - ${work}/stamps/data.json
      - ${work}/stamps/projections.json
      - ${work}/notebooks/pretrain/${seeds[0]}  # changes with the first seed's models; other seeds may be missing
    outs:
      - ${work}/notebooks/feature_space.ipynb
      - ${reports}/results/feature_space: {cache: false}

  finetune:
    matrix: {method: "${methods}", recipe: "${recipes}", preset: ["${preset}"], seed: "${seeds}"}
    <<: &finetune
      wdir: ${root}
      cmd: >-
        exec python -m rcl_core.pipeline notebook ${params_file} 05_finetune ${work}/notebooks/finetune-${key}.ipynb
        method=${item.method} recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
      deps:
        - ${work}/stamps/${key}.json
        - ${work}/models/${item.method}-long_tailed-${item.preset}-${item.seed}/model.safetensors
      outs:
        - ${work}/classifiers/${key}
        - ${work}/notebooks/finetune-${key}.ipynb

  finetune_sizes:
    matrix: {method: [rcl], recipe: [finetune], preset: "${sizes}", seed: "${seeds}"}
    <<: *finetune

  from_scratch:
    matrix: {method: [random], recipe: "${from_scratch}", preset: ["${preset}"], seed: "${seeds}"}
    <<: *finetune
    deps:
      - ${work}/stamps/${key}.json

  score:
    matrix: {method: "${methods}", recipe: "${recipes}", preset: ["${preset}"], seed: "${seeds}"}
    <<: &score
      wdir: ${root}
      cmd: >-
        exec python -m rcl_core.pipeline notebook ${params_file} 06_score ${work}/notebooks/score-${key}.ipynb
        method=${item.method} recipe=${item.recipe} preset=${item.preset} seed=${item.seed}
      deps:
        - ${work}/stamps/evaluation.json
        - ${work}/stamps/data.json
        - ${work}/classifiers/${key}
      outs:
        - ${work}/notebooks/score-${key}.ipynb
        - ${reports}/results/classifiers/${key}: {cache: false}

  score_sizes:
    matrix: {method: [rcl], recipe: [finetune], preset: "${sizes}", seed: "${seeds}"}
    <<: *score

  score_from_scratch:
    matrix: {method: [random], recipe: "${from_scratch}", preset: ["${preset}"], seed: "${seeds}"}
    <<: *score

  report:
    wdir: ${root}
    cmd: exec python -m rcl_core.pipeline notebook ${params_file} 09_report ${work}/notebooks/report.ipynb
    deps:
      - ${work}/stamps/study.json
      - ${reports}/results
      - notebooks/09_report.ipynb
      - notebooks/11_comparison_report.ipynb
      - rcl_core/pipeline/dvc_metrics.py
      - rcl_core/reporting
    outs:
      - ${work}/notebooks/report.ipynb
      - ${reports}/report.html: {cache: false}
      - ${reports}/README.md: {cache: false}
      - ${reports}/results.csv: {cache: false}
      - ${reports}/figures: {cache: false}
      - ${reports}/tables: {cache: false}
    metrics:
      - ${reports}/metrics.json: {cache: false}
