site_name: hf-cbamr
site_description: Grade ordered things at a false positive rate that provably holds.
site_dir: build/site
strict: true

theme:
  name: readthedocs

validation:
  links: { anchors: warn, absolute_links: warn, unrecognized_links: warn }
  nav: { omitted_files: warn }

markdown_extensions:
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            heading_level: 3
            filters: ["!^_"]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

nav:
  - Start: index.md
  - Walk-throughs:
      - walkthroughs/screening.md
      - walkthroughs/certify.md
      - walkthroughs/stock_trainer.md
  - Make a ranker:
      - choosing.md
      - labels.md
      - data.md
      - auto.md
      - training.md
      - calibration.md
      - audit.md
      - compare.md
      - scaling.md
  - Use a ranker:
      - hub.md
      - explain.md
      - onnx.md
      - serving.md
      - gate.md
      - monitoring.md
  - Why it holds:
      - guarantee.md
      - method.md
      - results.md
      - performance.md
      - datasets.md
  - Groups, pairs and label orders:
      - fairness.md
      - pairs.md
      - similarity.md
      - partitions.md
      - label_ranking.md
  - Reference:
      - glossary.md
      - api.md
      - reference.md
      - architecture.md
