site_name: episode-stitcher
site_description: A compressed replay buffer with hindsight relabeling, for JAX
use_directory_urls: false  # So that the site also opens from a folder.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: examples/*
extra_css: [style.css]
watch: [stitcher, examples]

nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
      - migrating.md
      - sb3.md
      - pytorch.md
  - Guides:
      - Store steps:
          - rollouts.md
          - workers.md
          - datasets.md
          - packing.md
          - derive.md
      - Feed a learner:
          - drawing.md
          - sampling.md
          - mixing.md
          - world-models.md
      - Look inside:
          - inspecting.md
          - cli.md
          - memory.md
          - exporting.md
      - Run on a cluster:
          - durability.md
          - scaling.md
  - Evidence:
      - learning.md
      - benchmarks.md
  - Reference:
      - semantics.md
      - limits.md
      - API:
          - api/buffer.md
          - api/data.md
          - api/relabeling.md
          - api/drawing.md
          - api/rollouts.md
          - api/episodes.md
          - api/packing.md
          - api/tools.md
          - api/errors.md
      - format.md
  - Developing:
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false  # The site fetches nothing from elsewhere.
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      primary: teal
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - toc.follow
    - toc.integrate  # This leaves room for code of 100 columns, and for wide tables.

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., storage]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            preload_modules: [stitcher_storage]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
