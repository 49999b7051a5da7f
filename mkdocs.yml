site_name: jaxpca
site_description: Principal component analysis for JAX
theme: readthedocs
nav:
  - Start:
      - Quick start: index.md
      - migrating.md
  - Guides:
      - fitting.md
      - models.md
      - plots.md
      - input.md
      - missing.md
      - matrices.md
      - derivatives.md
      - large-data.md
      - In a sharded step: sharding.md
      - saving.md
      - accelerators.md
      - recipes.md
  - Explanations:
      - variance.md
      - accuracy.md
      - solvers.md
      - compiling.md
  - Reference:
      - api.md
      - conventions.md
      - limits.md
      - benchmarks.md
  - Contributing:
      - contributing.md
      - architecture.md
      - fused.md
markdown_extensions:
  - tables
  - fenced_code
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            show_root_heading: true
            heading_level: 3
            show_signature_annotations: true
            show_source: false
            members_order: source
            filters: ["!^_"]
