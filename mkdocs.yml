# Zensical's settings. `make docs` gathers the pages in build/pages, at their paths in the repository, and builds the site.
site_name: jdl
site_description: Detection layers for JAX
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files

nav:
  - Home: README.md
  - docs/installing.md
  - The layers:
      - docs/layers.md
      - docs/ops.md
  - Your own detector:
      - docs/networks.md
      - docs/own-loop.md
  - Opening a model:
      - docs/porting.md
      - docs/detecting.md
      - docs/onnx.md
      - docs/darknet.md
  - Training:
      - docs/training.md
      - docs/tasks.md
  - Speed and deployment:
      - docs/deploying.md
      - docs/quantizing.md
      - docs/performance.md
      - docs/compiler.md
      - docs/benchmarking.md
      - docs/accelerators.md
  - Lessons:
      - notebooks/README.md
      - notebooks/1-reorg.md
      - notebooks/2-yolo-blocks.md
      - notebooks/3-ssd-blocks.md
      - notebooks/4-fine-tuning.md
      - notebooks/5-kernels.md
      - notebooks/6-your-own-detector.md
      - notebooks/7-porting.md
      - notebooks/8-a-small-detr.md
      - notebooks/9-three-heads.md
  - Reference:
      - docs/api/README.md
      - jdl: docs/api/jdl.md
      - jdl.ops: docs/api/ops.md
      - jdl.nn: docs/api/nn.md
      - jdl.yolo: docs/api/yolo.md
      - jdl.ssd: docs/api/ssd.md
      - jdl.darknet: docs/api/darknet.md
      - jdl.data: docs/api/data.md
      - jdl.training: docs/api/training.md
      - jdl.demo: docs/api/demo.md
      - Every signature: API.md
      - docs/commands.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md

theme:
  font: false
  features: [navigation.sections, navigation.indexes, navigation.footer, content.code.copy]

extra_css: [docs/site/style.css]

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 2}
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # One entry may describe several arguments. tests/docs/test_reference.py checks their names.
              warn_unknown_params: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            group_by_category: false
            heading_level: 1
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
