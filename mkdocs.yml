site_name: treefold
site_description: Dynamic batching for PyTorch
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: ["docs/hooks.py:MadeFunctions"]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - start.md
  - Your field:
      - huggingface.md
      - geometric.md
      - simulation.md
      - moving.md
  - Topics:
      - models.md
      - serving.md
      - training.md
      - devices.md
      - state.md
      - tuning.md
      - reference/core.md
  - Help:
      - slow.md
      - errors.md
      - guarantees.md
      - performance.md
  - TensorFlow Fold:
      - fold/index.md
      - fold/blocks.md
      - fold/graph.md
      - reference/blocks.md
      - reference/loom.md
      - reference/graph.md
