site_name: jax_fattn
site_description: Fused attention for JAX on NVIDIA GPUs
site_dir: build/site

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  links:
    anchors: warn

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
          paths: [.]
          options:
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - guides/installing.md
      - guides/migrating.md
      - guides/packing.md
      - guides/masks.md
      - guides/biases.md
      - guides/mods.md
      - guides/lists.md
      - guides/sharding.md
      - guides/serving.md
      - guides/float32.md
      - guides/eight-bits.md
      - guides/gradients.md
      - guides/derivatives.md
      - guides/troubleshooting.md
  - Reference:
      - reference/functions.md
      - reference/api.md
      - reference/fused.md
      - reference/benchmarks.md
  - For maintainers:
      - internals/a-call.md
      - internals/architecture.md
      - internals/changing-a-kernel.md
      - internals/measurements.md
      - internals/hopper.md
      - internals/portable.md
      - internals/cudnn.md
      - internals/xla.md
      - internals/mods.md
      - internals/lists.md
      - internals/eight-bits.md
      - internals/tangents.md
      - internals/gradients.md
      - internals/context-parallel.md
      - internals/runtime.md
      - internals/formats.md
