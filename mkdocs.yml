site_name: jaxpca
site_description: Principal component analysis for JAX
theme: readthedocs
nav:
  - index.md
  - fitting.md
  - input.md
  - models.md
  - matrices.md
  - solvers.md
  - compiling.md
  - variance.md
  - derivatives.md
  - large-data.md
  - fused.md
  - accelerators.md
  - migrating.md
  - limits.md
  - benchmarks.md
  - api.md
  - architecture.md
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
            show_signature_annotations: true
            show_source: false
            members_order: source
            filters: ["!^_"]
