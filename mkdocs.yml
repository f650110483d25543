# `make docs` builds this site. A page's path in the site is its path in the repository.
site_name: jdl
site_description: Detection layers for JAX
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files

nav:
  - Home: README.md
  - Tour: docs/tour.md
  - Lessons:
      - notebooks/README.md
      - notebooks/1-reorg.md
      - notebooks/2-yolo-blocks.md
      - notebooks/3-ssd-blocks.md
      - notebooks/4-fine-tuning.md
      - notebooks/5-kernels.md
      - notebooks/6-your-own-detector.md
      - notebooks/7-porting.md
  - Building:
      - docs/layers.md
      - docs/networks.md
      - docs/ops.md
  - Using models:
      - docs/detecting.md
      - docs/training.md
      - docs/porting.md
      - docs/darknet.md
      - docs/onnx.md
  - Speed:
      - docs/performance.md
      - docs/quantizing.md
      - docs/benchmarking.md
      - docs/compiler.md
      - docs/accelerators.md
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
      - docs/commands.md
  - Project:
      - CHANGELOG.md
      - docs/installing.md
      - CONTRIBUTING.md
      - docs/architecture.md

validation:
  anchors: warn
  unrecognized_links: warn
  omitted_files: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.indexes, navigation.footer, content.code.copy]

extra_css: [docs/site/style.css]

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 2}
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}

hooks: [docs/site/pages.py]
watch: [README.md, CONTRIBUTING.md, notebooks, jdl]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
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
