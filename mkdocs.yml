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
  - Tutorials:
      - tutorials/sentences.md
      - tutorials/trees.md
      - tutorials/decoder.md
      - tutorials/serving.md
  - Help:
      - choosing.md
      - slow.md
      - errors.md
      - moving.md
  - Topics:
      - guide.md
      - tracing.md
      - sizes.md
      - programs.md
      - state.md
      - serving.md
      - training.md
      - devices.md
      - blocks.md
      - graph.md
  - Reference:
      - reference/core.md
      - reference/blocks.md
      - reference/loom.md
      - reference/graph.md
  - About:
      - guarantees.md
      - performance.md
      - engine.md
