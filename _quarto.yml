# Paths are relative to nbs/. Build with `make docs`.
format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    grid:
      sidebar-width: 220px
      body-width: 1100px
      margin-width: 170px
    html-math-method: mathml
    code-overflow: wrap
    highlight-style: a11y

website:
  title: tcm
  search: true
  page-navigation: true
  navbar:
    background: primary
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: Overview
        href: index.ipynb
      - section: Guides
        contents:
          - guides/own_videos.ipynb
          - guides/study.ipynb
          - guides/subjects.ipynb
          - guides/own_clips.ipynb
          - guides/files.ipynb
          - guides/long_runs.ipynb
          - guides/learners.ipynb
          - guides/own_inputs.ipynb
          - guides/pytorch.ipynb
          - guides/benchmarks.ipynb
          - guides/contributing.ipynb
      - section: The book
        contents:
          - guides/map.ipynb
          - 00_features.ipynb
          - 01_mrca.ipynb
          - 02_ie.ipynb
          - 03_norm_location.ipynb
          - 04_mcmnet.ipynb
          - 05_losses.ipynb
          - 06_map.ipynb
          - 07_decoding.ipynb
          - 08_dmt.ipynb
          - 09_dmtnet.ipynb
          - 10_muon.ipynb
          - 11_loop.ipynb
          - 12_windows.ipynb
          - 13_train_detector.ipynb
          - 14_clips.ipynb
          - 15_train_recognizer.ipynb
          - 16_encoder.ipynb
          - 17_joined.ipynb
          - 18_flops.ipynb
          - 19_results.ipynb
          - 20_totals.ipynb
      - section: Our recipe
        contents: recipe/*.ipynb
      - section: From labels to results
        contents: analysis/*.ipynb
      - section: Front ends
        contents: frontends/*.ipynb
      - section: Results
        contents:
          - guides/departures.ipynb
          - benchmarks/sets.ipynb
          - benchmarks/accuracy.ipynb
          - benchmarks/pixels.ipynb
          - benchmarks/study.ipynb
          - benchmarks/views.ipynb
          - benchmarks/labelling.ipynb
          - benchmarks/speed.ipynb
          - benchmarks/scaling.ipynb
          - benchmarks/ablations.ipynb
          - benchmarks/rules.ipynb
      - section: Reference
        contents:
          - cli.ipynb
          - package.ipynb
          - guides/settings.ipynb
          - demo.ipynb
          - section: Core
            contents: core/*.ipynb
          - section: Inputs and outputs
            contents: io/*.ipynb
          - section: Label formats
            contents: io/labels/*.ipynb
          - section: Metrics
            contents: metrics/*.ipynb
          - section: Inference
            contents: inference/*.ipynb
          - section: Training
            contents: train/*.ipynb
          - section: Pictures
            contents: viz/*.ipynb
          - section: Measuring
            contents: bench/*.ipynb
