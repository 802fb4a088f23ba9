site_name: tfprobopt
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - Methods: [line-search.md, soap.md, early-stopping.md, filters.md]
  - fine-tuning.md
  - diagnostics.md
  - statistics.md
  - keras-features.md
  - troubleshooting.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/training.md
      - benchmarks/hard.md
      - benchmarks/finetuning.md
      - benchmarks/stopping.md
      - benchmarks/filters.md
      - benchmarks/speed.md
      - thesis.md
  - reference.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
            members: false
