site_name: sumout
site_dir: build/site
use_directory_urls: false  # so that the site opens from disk
exclude_docs: |
  rerun.py
  __pycache__/

theme:
  name: material
  font: false  # nothing is fetched from another host
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Learn: [getting-started.md, tutorial.md, gallery.md, migrating.md]
  - Front ends: [pymc.md, numpyro.md, jax.md]
  - Models: [models.md, unbounded.md, predicting.md, debugging.md]
  - Other tools: [pytensor.md, algebra.md, checking.md]
  - API:
      - reference.md
      - sumout: api/sumout.md
      - sumout.pymc: api/pymc.md
      - sumout.numpyro: api/numpyro.md
      - sumout.pytensor: api/pytensor.md
      - sumout.algebra: api/algebra.md
      - sumout.testing, sumout.dtypes: api/checking.md
  - Inside: [architecture.md, executors.md, benchmarks.md]
